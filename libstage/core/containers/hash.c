#include "core/containers/hash.h"

#include <stdlib.h>

void hash_init(struct hash *hash)
{
	*hash = (struct hash){ .buckets = hash->first_buckets,
			       .mask = low_bits(HASH_MIN_BITS),
			       .bits = HASH_MIN_BITS };
}

void hash_destroy(struct hash *hash)
{
	if (hash->buckets != hash->first_buckets)
		free(hash->buckets);
}

static void walk_buckets(struct hash_node **buckets, unsigned int bits,
			 void (*visit)(struct hash_node *node, void *arg), void *arg)
{
	for (size_t i = 0; i < BIT(bits); i++) {
		for (struct hash_node *node = buckets[i], *next; node; node = next) {
			next = node->next;
			visit(node, arg);
		}
	}
}

static void relink(struct hash_node *node, void *hash)
{
	hash_link(hash, node);
}

void hash_resize(struct hash *hash, unsigned int bits)
{
	struct hash_node **old = hash->buckets, **buckets = calloc(BIT(bits), sizeof(void *));
	unsigned int old_bits = hash->bits;

	/* Keep the old buckets if there is no memory. Longer chains are only slower. */
	if (!buckets)
		return;
	hash->buckets = buckets;
	hash->bits = bits;
	hash->mask = low_bits(bits);
	walk_buckets(old, old_bits, relink, hash);
	if (old != hash->first_buckets)
		free(old);
}

void hash_walk(struct hash *hash, void (*visit)(struct hash_node *node, void *arg), void *arg)
{
	if (hash->count)
		walk_buckets(hash->buckets, hash->bits, visit, arg);
}

/* FNV-1a. */
uint64_t hash_string(const char *text)
{
	uint64_t sum = UINT64_C(0xcbf29ce484222325);

	for (; *text; text++)
		sum = (sum ^ (unsigned char)*text) * UINT64_C(0x100000001b3);
	return sum;
}
