/* The heap is a complete binary tree of linked nodes, so it has no array that must grow. */
#include "core/containers/rank_queue.h"

/* Longer chains make the heap smaller, and an addition slower. */
#define CHAIN_NODES 32

enum {
	LEFT,
	RIGHT
};

static int side_of(const struct rank_node *node)
{
	return node == node->parent->child[RIGHT];
}

static struct rank_node **link_to(struct rank_queue *queue, const struct rank_node *node)
{
	return node->parent ? &node->parent->child[side_of(node)] : &queue->heap;
}

static void adopt(struct rank_node *parent, int side, struct rank_node *child)
{
	parent->child[side] = child;
	if (child)
		child->parent = parent;
}

static void swap_with_parent(struct rank_queue *queue, struct rank_node *node)
{
	struct rank_node *parent = node->parent;
	int side = side_of(node);
	struct rank_node *sibling = parent->child[!side];

	*link_to(queue, parent) = node;
	node->parent = parent->parent;
	adopt(parent, LEFT, node->child[LEFT]);
	adopt(parent, RIGHT, node->child[RIGHT]);
	adopt(node, side, parent);
	adopt(node, !side, sibling);
	if (queue->heap_last == node)
		queue->heap_last = parent;
}

static void sift_up(struct rank_queue *queue, struct rank_node *node)
{
	while (node->parent && node->rank < node->parent->rank)
		swap_with_parent(queue, node);
}

static void sift_down(struct rank_queue *queue, struct rank_node *node)
{
	struct rank_node *child;

	while ((child = rank_lower(node->child[LEFT], node->child[RIGHT])) &&
	       child->rank < node->rank)
		swap_with_parent(queue, child);
}

/* The nearest leaf on @side of the leaf @node. Past the tree's edge, that at the other edge. */
static struct rank_node *leaf_beside(struct rank_node *node, int side)
{
	while (node->parent && side_of(node) == side)
		node = node->parent;
	if (node->parent)
		node = node->parent->child[side];
	while (node->child[!side])
		node = node->child[!side];
	return node;
}

/* Gives @node's place in the heap to @heir, and moves that to where its rank belongs. */
static void replace(struct rank_queue *queue, struct rank_node *node, struct rank_node *heir)
{
	*link_to(queue, node) = heir;
	heir->parent = node->parent;
	adopt(heir, LEFT, node->child[LEFT]);
	adopt(heir, RIGHT, node->child[RIGHT]);
	if (queue->heap_last == node)
		queue->heap_last = heir;
	if (heir->rank < node->rank)
		sift_up(queue, heir);
	else
		sift_down(queue, heir);
}

static void begin_chain(struct rank_queue *queue, struct rank_node *node)
{
	struct rank_node *last = queue->heap_last;

	if (!queue->heap)
		queue->heap = node;
	else if (last->parent && side_of(last) == LEFT)
		adopt(last->parent, RIGHT, node);
	else
		adopt(leaf_beside(last, RIGHT), LEFT, node);
	queue->heap_last = node;
	sift_up(queue, node);
	queue->chain = node;
	queue->chain_room = CHAIN_NODES - 1;
}

static void link_after(struct rank_node *prev, struct rank_node *node, struct rank_node *next)
{
	prev->next = node;
	node->parent = node;
	node->prev = prev;
	node->next = next;
	if (next)
		next->prev = node;
}

void rank_heap_add(struct rank_queue *queue, struct rank_node *node, int64_t rank)
{
	struct rank_node *at = queue->chain;

	*node = (struct rank_node){ .rank = rank };
	if (!at || !queue->chain_room) {
		begin_chain(queue, node);
		return;
	}
	queue->chain_room--;
	if (rank < at->rank) {
		replace(queue, at, node);
		link_after(node, at, at->next);
		queue->chain = node;
		return;
	}
	while (at->next && at->next->rank <= rank)
		at = at->next;
	link_after(at, node, at->next);
}

/* The next node of its chain takes the place of @node, or else the heap's last. */
void rank_heap_del(struct rank_queue *queue, struct rank_node *node)
{
	struct rank_node *heir = node->next;

	if (queue->chain == node)
		queue->chain = heir;
	if (!heir) {
		heir = queue->heap_last;
		queue->heap_last = leaf_beside(heir, LEFT);
		*link_to(queue, heir) = NULL;
	}
	if (heir != node)
		replace(queue, node, heir);
}
