#include "map/queues/key_index.h"

enum {
	LOWER,
	HIGHER
};

struct key_node {
	struct key_node *child[2];
	int64_t key;
	uint64_t marks;
	/* Of this node and all below it: their marks, and how many have KEY_COUNTED. */
	uint64_t all_marks, count;
};

/* A hash of the node's address serves as its random priority, since clients choose the keys. */
static uint64_t weight(const struct key_node *node)
{
	uint64_t mixed = (uintptr_t)node * UINT64_C(0xbf58476d1ce4e5b9);

	return (mixed ^ (mixed >> 29)) * UINT64_C(0x94d049bb133111eb);
}

static bool has_mark(const struct key_node *tree, uint64_t mark)
{
	return tree && tree->all_marks & mark;
}

static uint64_t count_of(const struct key_node *tree)
{
	return tree ? tree->count : 0;
}

static struct key_node *sum_up(struct key_node *node)
{
	const struct key_node *lower = node->child[LOWER], *higher = node->child[HIGHER];

	node->all_marks =
		node->marks | (lower ? lower->all_marks : 0) | (higher ? higher->all_marks : 0);
	node->count = !!(node->marks & KEY_COUNTED) + count_of(lower) + count_of(higher);
	return node;
}

/* NOLINTBEGIN(misc-no-recursion): a treap's depth is logarithmic. */

/* Parts @tree into the keys below @key and those above. */
static void split(struct key_node *tree, int64_t key, struct key_node **lower,
		  struct key_node **higher)
{
	if (!tree) {
		*lower = NULL;
		*higher = NULL;
	} else if (tree->key < key) {
		split(tree->child[HIGHER], key, &tree->child[HIGHER], higher);
		*lower = sum_up(tree);
	} else {
		split(tree->child[LOWER], key, lower, &tree->child[LOWER]);
		*higher = sum_up(tree);
	}
}

static struct key_node *merge(struct key_node *lower, struct key_node *higher)
{
	struct key_node *top;

	if (!lower || !higher)
		return lower ?: higher;
	top = weight(lower) > weight(higher) ? lower : higher;
	if (top == lower)
		top->child[HIGHER] = merge(top->child[HIGHER], higher);
	else
		top->child[LOWER] = merge(lower, top->child[LOWER]);
	return sum_up(top);
}

/* Brings the sums on the way to @key up to date. It stops once one of them has not changed. */
static bool sum_up_to(struct key_node *tree, int64_t key)
{
	uint64_t marks = tree->all_marks, count = tree->count;

	if (tree->key != key && !sum_up_to(tree->child[key > tree->key], key))
		return false;
	sum_up(tree);
	return tree->all_marks != marks || tree->count != count;
}

static struct key_node *without(struct key_node *tree, const struct key_node *node)
{
	int side = node->key > tree->key;

	if (tree == node)
		return merge(tree->child[LOWER], tree->child[HIGHER]);
	tree->child[side] = without(tree->child[side], node);
	return sum_up(tree);
}

static const struct key_node *lowest_from(const struct key_node *tree, uint64_t mark, int64_t key)
{
	for (; has_mark(tree, mark); tree = tree->child[HIGHER]) {
		const struct key_node *lower;

		if (tree->key < key)
			continue;
		lower = lowest_from(tree->child[LOWER], mark, key);
		if (lower || tree->marks & mark)
			return lower ?: tree;
	}
	return NULL;
}
/* NOLINTEND(misc-no-recursion) */

static struct key_node *find(const struct key_index *index, int64_t key)
{
	struct key_node *node = index->root;

	while (node && node->key != key)
		node = node->child[key > node->key];
	return node;
}

static void insert(struct key_node **link, struct key_node *node)
{
	for (; *link && weight(*link) > weight(node);
	     link = &(*link)->child[node->key > (*link)->key]) {
		(*link)->all_marks |= node->marks;
		(*link)->count += !!(node->marks & KEY_COUNTED);
	}
	split(*link, node->key, &node->child[LOWER], &node->child[HIGHER]);
	*link = sum_up(node);
}

bool key_index_set(struct key_index *index, struct recycler *records, int64_t key, uint64_t marks)
{
	struct key_node *node = find(index, key);

	marks |= KEY_PRESENT;
	if (node && node->marks != marks) {
		node->marks = marks;
		sum_up_to(index->root, key);
	} else if (!node && (node = recycler_alloc(records, sizeof(*node)))) {
		*node = (struct key_node){ .key = key, .marks = marks };
		insert(&index->root, node);
	}
	return node;
}

void key_index_del(struct key_index *index, struct recycler *records, int64_t key)
{
	struct key_node *node = find(index, key);

	if (!node)
		return;
	index->root = without(index->root, node);
	recycler_free(records, node, sizeof(*node));
}

void key_index_clear(struct key_index *index)
{
	struct key_node **link = &index->root;

	while (*link)
		link = &(*link)->child[HIGHER];
	*link = index->trash;
	index->trash = index->root;
	index->root = NULL;
}

/* It turns the tree into a list as it goes, so it needs no stack. */
bool key_index_sweep(struct key_index *index, struct recycler *records, struct slice *slice)
{
	while (index->trash && slice_step(slice)) {
		struct key_node *top = index->trash, *lower = top->child[LOWER];

		if (lower) {
			top->child[LOWER] = lower->child[HIGHER];
			lower->child[HIGHER] = top;
			index->trash = lower;
		} else {
			index->trash = top->child[HIGHER];
			recycler_free(records, top, sizeof(*top));
		}
	}
	return !index->trash;
}

bool key_index_next(const struct key_index *index, uint64_t mark, int64_t *key)
{
	const struct key_node *node = lowest_from(index->root, mark, *key);

	if (node)
		*key = node->key;
	return node;
}

bool key_index_last(const struct key_index *index, uint64_t mark, int64_t *key)
{
	const struct key_node *node = index->root;

	if (!has_mark(node, mark))
		return false;
	while (has_mark(node->child[HIGHER], mark) || !(node->marks & mark))
		node = node->child[has_mark(node->child[HIGHER], mark)];
	*key = node->key;
	return true;
}

uint64_t key_index_count_below(const struct key_index *index, int64_t key)
{
	uint64_t count = 0;

	for (const struct key_node *node = index->root; node; node = node->child[key > node->key])
		if (key > node->key)
			count += node->count - count_of(node->child[HIGHER]);
	return count;
}
