/*
 * A context's buffers by address, so that a put recognises pool memory whichever library's view it
 * arrives in. The parts of one allocation may nest and overlap, so each node knows how far its
 * subtree reaches. The tree is a treap: a hash of each node's address keeps it balanced.
 */
#include "core.h"

static uintptr_t end_of(const struct buffer *buffer)
{
	return buffer->start + buffer->size;
}

/* Which child of @tree leads to @buffer. */
static bool side_of(const struct buffer *buffer, const struct buffer *tree)
{
	if (buffer->start != tree->start)
		return buffer->start > tree->start;
	return (uintptr_t)buffer > (uintptr_t)tree;
}

/* No node ranks above its parent. */
static uint64_t rank_of(const struct buffer *buffer)
{
	const uint64_t odd = UINT64_C(0x9e3779b97f4a7c15), mixed = (uintptr_t)buffer * odd;

	return (mixed ^ mixed >> 32) * odd;
}

static struct buffer *with_child(struct buffer *tree, bool side, struct buffer *child)
{
	tree->children[side] = child;
	tree->reach = end_of(tree);
	for (int i = 0; i < 2; i++)
		if (tree->children[i] && tree->children[i]->reach > tree->reach)
			tree->reach = tree->children[i]->reach;
	return tree;
}

/* NOLINTBEGIN(misc-no-recursion): the depth is logarithmic. */
struct buffer *buffer_tree_add(struct buffer *tree, struct buffer *buffer)
{
	struct buffer *child;
	bool side;

	if (!tree)
		return with_child(buffer, 0, NULL);
	side = side_of(buffer, tree);
	child = buffer_tree_add(tree->children[side], buffer);
	if (rank_of(child) < rank_of(tree))
		return with_child(tree, side, child);
	return with_child(child, !side, with_child(tree, side, child->children[!side]));
}

static struct buffer *join(struct buffer *low, struct buffer *high)
{
	if (!low || !high)
		return low ?: high;
	if (rank_of(low) > rank_of(high))
		return with_child(low, 1, join(low->children[1], high));
	return with_child(high, 0, join(low, high->children[0]));
}

struct buffer *buffer_tree_remove(struct buffer *tree, const struct buffer *buffer)
{
	bool side = side_of(buffer, tree);

	if (tree == buffer)
		return join(tree->children[0], tree->children[1]);
	return with_child(tree, side, buffer_tree_remove(tree->children[side], buffer));
}
/* NOLINTEND(misc-no-recursion) */

struct stage_buf *buffer_around(struct context *context, const void *data, size_t size)
{
	const uintptr_t start = (uintptr_t)data, end = start + size;

	for (const struct buffer *tree = context->buffers; tree && tree->reach >= end;) {
		const struct buffer *low = tree->children[0];

		if (tree->start <= start && end_of(tree) >= end)
			return tree->buf;
		/* If this one starts early enough, then so do all the lower ones. */
		tree = tree->start > start || (low && low->reach >= end) ? low : tree->children[1];
	}
	return NULL;
}
