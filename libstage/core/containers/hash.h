/*
 * An intrusive hash table on 64-bit keys, which may repeat. Adding to it cannot fail.
 *
 * No call takes long, however large the table. Its buckets are allocated and freed in segments, and
 * it is resized a step with each addition: first the next table is allocated, then the buckets
 * move.
 */
#pragma once

#include "core/util.h"

struct hash_node {
	struct hash_node *next, **pprev;
	uint64_t key;
};

#define HASH_MULTIPLIER UINT64_C(0x9e3779b97f4a7c15) /* 2^64 over the golden ratio */
#define HASH_MIN_BITS	3
#define HASH_SEGMENT	4096 /* buckets */

struct hash_table {
	struct hash_node ***segments;
	size_t mask;		       /* the number of buckets, less one */
	unsigned int bits, other_bits; /* of the mask, and the rest of 64 */
	/* Of the last key added, which spares a stream the multiplications. Block 0 turns by 0. */
	uint64_t last_block, last_turn;
};

struct hash {
	struct hash_table table;
	size_t moved; /* the nodes of the buckets below this are in @next */
	size_t count;
	size_t calm_from, calm_span; /* the counts at which an addition takes no resizing step */
	struct hash_table next;	     /* has segments only during a resize */
	size_t prepared;	     /* how many of its buckets have been paid for */
	struct hash_node **first_segment, *first_buckets[1 << HASH_MIN_BITS];
};

/* It may remove that node, but no other, and may add none. */
typedef void hash_visitor(struct hash_node *node, void *arg);

void hash_init(struct hash *hash);
/* Frees the buckets, and not the nodes. */
void hash_destroy(struct hash *hash);
/* Does that for one segment. False once none is left. */
bool hash_shed(struct hash *hash);
/* Leaves @from empty. @to must hold no segments. */
void hash_move(struct hash *to, struct hash *from);
void hash_resize_step(struct hash *hash);
void hash_walk(struct hash *hash, hash_visitor *visit, void *arg);
/* Walks a few buckets from *@cursor, which starts at 0. False at the end. Add no node till then. */
bool hash_walk_some(struct hash *hash, size_t *cursor, hash_visitor *visit, void *arg);
uint64_t hash_string(const char *text);

/*
 * Consecutive keys get consecutive buckets, and so neither collide nor miss the cache. Each block
 * of as many keys as there are buckets is turned by a random amount. One multiplication alone would
 * give regular amounts, which undo each other for keys of some strides.
 */
static inline uint64_t hash_turn_of(const struct hash_table *table, uint64_t block)
{
	uint64_t mixed = block * HASH_MULTIPLIER;

	return (mixed ^ mixed >> 32) * HASH_MULTIPLIER >> table->other_bits;
}

static inline size_t hash_table_index(const struct hash_table *table, uint64_t key)
{
	uint64_t block = key >> table->bits;

	if (block == table->last_block)
		return (key + table->last_turn) & table->mask;
	return (key + hash_turn_of(table, block)) & table->mask;
}

static inline struct hash_node **hash_table_at(const struct hash_table *table, size_t index)
{
	return &table->segments[index / HASH_SEGMENT][index % HASH_SEGMENT];
}

static __hot_inline struct hash_node **hash_bucket(const struct hash *hash, uint64_t key)
{
	size_t index = hash_table_index(&hash->table, key);

	if (unlikely(index < hash->moved))
		return hash_table_at(&hash->next, hash_table_index(&hash->next, key));
	return hash_table_at(&hash->table, index);
}

static inline struct hash_node *hash_match(struct hash_node *node, uint64_t key)
{
	while (node && node->key != key)
		node = node->next;
	return node;
}

static __hot_inline struct hash_node *hash_find(const struct hash *hash, uint64_t key)
{
	return hash_match(*hash_bucket(hash, key), key);
}

#define hash_for_each_match(node, hash, wanted)        \
	for ((node) = hash_find(hash, wanted); (node); \
	     (node) = hash_match((node)->next, (node)->key))

static inline void hash_link(struct hash_node **bucket, struct hash_node *node)
{
	node->next = *bucket;
	node->pprev = bucket;
	if (node->next)
		node->next->pprev = &node->next;
	*bucket = node;
}

/* @bucket is what hash_bucket() has given for @key since the last addition. */
static inline void hash_add_to(struct hash *hash, struct hash_node **bucket, struct hash_node *node,
			       uint64_t key)
{
	struct hash_table *table = &hash->table;

	if (key >> table->bits != table->last_block) {
		table->last_block = key >> table->bits;
		table->last_turn = hash_turn_of(table, table->last_block);
	}
	node->key = key;
	hash_link(bucket, node);
	if (unlikely(hash->count++ - hash->calm_from >= hash->calm_span))
		hash_resize_step(hash);
}

static inline void hash_add(struct hash *hash, struct hash_node *node, uint64_t key)
{
	hash_add_to(hash, hash_bucket(hash, key), node, key);
}

static inline void hash_del(struct hash *hash, struct hash_node *node)
{
	*node->pprev = node->next;
	if (node->next)
		node->next->pprev = node->pprev;
	hash->count--;
}
