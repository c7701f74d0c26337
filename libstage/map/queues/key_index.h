/*
 * A map's entries in the order of their keys.
 *
 * It is a treap beside the hash table, so a map that never needs an order has no room for one in
 * its entries. Each key carries marks, and each node knows the marks below it. That lets a search
 * skip any number of keys that lack a mark.
 */
#pragma once

#include "core/containers/recycler.h"
#include "core/containers/slice.h"

/* Every key has this mark. The others are the caller's, and KEY_COUNTED is also counted. */
#define KEY_PRESENT BIT(63)
#define KEY_COUNTED BIT(62)

struct key_node;

/* All zeros is empty. */
struct key_index {
	struct key_node *root;
	struct key_node *trash; /* nodes that have yet to be freed */
};

/* Adds @key or changes its marks. False without memory. */
bool key_index_set(struct key_index *index, struct recycler *records, int64_t key, uint64_t marks);
/* @key need not be there. */
void key_index_del(struct key_index *index, struct recycler *records, int64_t key);
/* Empties the index at once. key_index_sweep() frees the nodes, and is true once it is done. */
void key_index_clear(struct key_index *index);
bool key_index_sweep(struct key_index *index, struct recycler *records, struct slice *slice);

/* These set *@key to a key that has @mark: the lowest from *@key on, or the largest of all. */
bool key_index_next(const struct key_index *index, uint64_t mark, int64_t *key);
bool key_index_last(const struct key_index *index, uint64_t mark, int64_t *key);
uint64_t key_index_count_below(const struct key_index *index, int64_t key);
