#include "core/containers/rank_queue.h"

/* Joins two heaps, either of which may be NULL. A root's sibling links mean nothing. */
static struct rank_node *meld(struct rank_node *a, struct rank_node *b)
{
	struct rank_node *root = rank_lower(a, b), *other = root == a ? b : a;

	if (!other)
		return root;
	other->prev = root;
	other->next = root->child;
	if (root->child)
		root->child->prev = other;
	root->child = other;
	return root;
}

/* Melds pairs from left to right, then the results from right to left, for amortized O(log n). */
static struct rank_node *meld_siblings(struct rank_node *first)
{
	struct rank_node *pairs = NULL, *root = NULL;

	while (first) {
		struct rank_node *second = first->next, *rest = second ? second->next : NULL;
		struct rank_node *pair = meld(first, second);

		pair->next = pairs;
		pairs = pair;
		first = rest;
	}
	while (pairs) {
		struct rank_node *rest = pairs->next;

		root = meld(root, pairs);
		pairs = rest;
	}
	return root;
}

void rank_heap_del(struct rank_queue *queue, struct rank_node *node)
{
	struct rank_node *orphans = meld_siblings(node->child);

	if (node == queue->heap) {
		queue->heap = orphans;
		return;
	}
	if (node->prev->child == node)
		node->prev->child = node->next;
	else
		node->prev->next = node->next;
	if (node->next)
		node->next->prev = node->prev;
	queue->heap = meld(queue->heap, orphans);
}

void rank_heap_add(struct rank_queue *queue, struct rank_node *node, int64_t rank)
{
	*node = (struct rank_node){ .rank = rank };
	queue->heap = meld(queue->heap, node);
}
