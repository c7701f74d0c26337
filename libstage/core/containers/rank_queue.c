/* The heap is a complete binary tree of linked nodes, so it needs no array that would have to grow.
 */
#include "core/containers/rank_queue.h"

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

void rank_heap_add(struct rank_queue *queue, struct rank_node *node, int64_t rank)
{
	struct rank_node *last = queue->heap_last;

	*node = (struct rank_node){ .rank = rank };
	if (!queue->heap)
		queue->heap = node;
	else if (last->parent && side_of(last) == LEFT)
		adopt(last->parent, RIGHT, node);
	else
		adopt(leaf_beside(last, RIGHT), LEFT, node);
	queue->heap_last = node;
	sift_up(queue, node);
}

/* The last node takes the place of @node. */
void rank_heap_del(struct rank_queue *queue, struct rank_node *node)
{
	struct rank_node *last = queue->heap_last;

	queue->heap_last = leaf_beside(last, LEFT);
	*link_to(queue, last) = NULL;
	if (last == node)
		return;
	*link_to(queue, node) = last;
	last->parent = node->parent;
	adopt(last, LEFT, node->child[LEFT]);
	adopt(last, RIGHT, node->child[RIGHT]);
	if (queue->heap_last == node)
		queue->heap_last = last;
	if (last->rank < node->rank)
		sift_up(queue, last);
	else
		sift_down(queue, last);
}
