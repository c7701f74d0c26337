/* An intrusive hash table on 64-bit keys, which may repeat. Adding to it cannot fail. */
#pragma once

#include "core/util.h"

struct hash_node {
	struct hash_node *next, **pprev;
	uint64_t key;
};

#define HASH_MIN_BITS 3

struct hash {
	struct hash_node **buckets;
	size_t count;
	size_t mask; /* the number of buckets, less one */
	unsigned int bits;
	struct hash_node *first_buckets[1 << HASH_MIN_BITS];
};

void hash_init(struct hash *hash);
/* Frees the buckets, and not the nodes. */
void hash_destroy(struct hash *hash);
void hash_resize(struct hash *hash, unsigned int bits);
/* Calls @visit on every node. It may remove that node, but no other, and may add none. */
void hash_walk(struct hash *hash, void (*visit)(struct hash_node *node, void *arg), void *arg);
uint64_t hash_string(const char *text);

static inline struct hash_node **hash_bucket(const struct hash *hash, uint64_t key)
{
	/*
	 * Consecutive keys get consecutive buckets, and so neither collide nor miss the cache. The
	 * high bits, multiplied by 2^64 over the golden ratio, spread keys of any other stride.
	 */
	uint64_t turn = (key >> hash->bits) * UINT64_C(0x9e3779b97f4a7c15) >> (64 - hash->bits);

	return &hash->buckets[(key + turn) & hash->mask];
}

static inline struct hash_node *hash_match(struct hash_node *node, uint64_t key)
{
	while (node && node->key != key)
		node = node->next;
	return node;
}

static inline struct hash_node *hash_find(const struct hash *hash, uint64_t key)
{
	return hash_match(*hash_bucket(hash, key), key);
}

#define hash_for_each_match(node, hash, wanted)        \
	for ((node) = hash_find(hash, wanted); (node); \
	     (node) = hash_match((node)->next, (node)->key))

static inline void hash_link(struct hash *hash, struct hash_node *node)
{
	struct hash_node **bucket = hash_bucket(hash, node->key);

	node->next = *bucket;
	node->pprev = bucket;
	if (node->next)
		node->next->pprev = &node->next;
	*bucket = node;
}

static inline void hash_add(struct hash *hash, struct hash_node *node, uint64_t key)
{
	/* The table shrinks here and never on removal, so that a walk may remove nodes. */
	if (unlikely(hash->count > hash->mask))
		hash_resize(hash, hash->bits + 1);
	else if (unlikely(hash->bits > 12 && hash->count < BIT(hash->bits - 4)))
		hash_resize(hash, hash->bits - 2);
	node->key = key;
	hash_link(hash, node);
	hash->count++;
}

static inline void hash_del(struct hash *hash, struct hash_node *node)
{
	*node->pprev = node->next;
	if (node->next)
		node->next->pprev = node->pprev;
	hash->count--;
}
