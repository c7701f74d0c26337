#include "map/queues/fit_queue.h"

enum {
	OLDER,
	NEWER
};

/* A hash of the arrival number serves as the treap's random priority. */
static uint64_t priority(const struct fit_node *node)
{
	uint64_t mixed = node->arrival * UINT64_C(0x9e3779b97f4a7c15);

	return (mixed ^ (mixed >> 32)) * UINT64_C(0xd6e8feb86659fd93);
}

static struct fit_node *refresh(struct fit_node *node)
{
	node->least = node->size;
	for (int side = OLDER; side <= NEWER; side++)
		if (node->child[side])
			node->least = min_u64(node->least, node->child[side]->least);
	return node;
}

/* NOLINTBEGIN(misc-no-recursion): a treap's depth is logarithmic. */
static struct fit_node *tree_add(struct fit_node *root, struct fit_node *node)
{
	struct fit_node *child;
	int side;

	if (!root)
		return refresh(node);
	side = node->arrival > root->arrival;
	child = tree_add(root->child[side], node);
	if (priority(child) <= priority(root)) {
		root->child[side] = child;
		return refresh(root);
	}
	root->child[side] = child->child[!side];
	child->child[!side] = refresh(root);
	return refresh(child);
}

static struct fit_node *tree_join(struct fit_node *older, struct fit_node *newer)
{
	if (!older || !newer)
		return older ?: newer;
	if (priority(older) > priority(newer)) {
		older->child[NEWER] = tree_join(older->child[NEWER], newer);
		return refresh(older);
	}
	newer->child[OLDER] = tree_join(older, newer->child[OLDER]);
	return refresh(newer);
}

static struct fit_node *tree_del(struct fit_node *root, struct fit_node *node)
{
	int side = node->arrival > root->arrival;

	if (root == node)
		return tree_join(node->child[OLDER], node->child[NEWER]);
	root->child[side] = tree_del(root->child[side], node);
	return refresh(root);
}
/* NOLINTEND(misc-no-recursion) */

static struct fit_node *tree_find(struct fit_node *node, uint64_t room)
{
	while (node && node->least <= room) {
		if (node->child[OLDER] && node->child[OLDER]->least <= room)
			node = node->child[OLDER];
		else if (node->size <= room)
			return node;
		else
			node = node->child[NEWER];
	}
	return NULL;
}

static void add_to_tree(struct fit_queue *queue, struct fit_node *node)
{
	node->in_tree = true;
	node->child[OLDER] = NULL;
	node->child[NEWER] = NULL;
	queue->tree = tree_add(queue->tree, node);
}

void fit_queue_add(struct fit_queue *queue, struct fit_node *node, uint64_t arrival, uint64_t size)
{
	const struct fit_node *last = container_of(queue->rising.prev, struct fit_node, link);

	node->arrival = arrival;
	node->size = size;
	node->in_tree = false;
	if (!list_empty(&queue->rising) && (last->arrival > arrival || last->size > size))
		add_to_tree(queue, node);
	else
		list_add_tail(&queue->rising, &node->link);
}

void fit_queue_del(struct fit_queue *queue, struct fit_node *node)
{
	if (node->in_tree)
		queue->tree = tree_del(queue->tree, node);
	else
		list_del(&node->link);
}

struct fit_node *fit_queue_find(const struct fit_queue *queue, uint64_t room)
{
	struct fit_node *first = list_first(&queue->rising, struct fit_node, link);

	return fit_older(tree_find(queue->tree, room), first && first->size <= room ? first : NULL);
}
