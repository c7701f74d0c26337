#include "core/containers/hash.h"

#include <stdlib.h>

/* What one addition does for a resize: it pays for this many new buckets, or empties old ones. */
#define STEP_BUCKETS 128
#define STEP_NODES   4
/* How many buckets lie between the stages of a resize's prefetching. */
#define AHEAD 6

#define WALK_BUCKETS 16

static size_t nr_buckets(const struct hash_table *table)
{
	return table->segments ? table->mask + 1 : 0;
}

static struct hash_table table_of(struct hash_node ***segments, unsigned int bits)
{
	return (struct hash_table){ segments, low_bits(bits), bits, 64 - bits };
}

/* Sets the counts between which the table keeps its size. One segment is never worth shrinking. */
static void set_calm_range(struct hash *hash)
{
	size_t size = nr_buckets(&hash->table);

	hash->calm_from = size > HASH_SEGMENT ? size / 16 : 0;
	hash->calm_span = size - hash->calm_from;
}

void hash_init(struct hash *hash)
{
	*hash = (struct hash){ .table = table_of(&hash->first_segment, HASH_MIN_BITS),
			       .first_segment = hash->first_buckets };
	set_calm_range(hash);
}

static bool has_first_buckets(const struct hash *hash)
{
	return hash->table.segments == &hash->first_segment;
}

void hash_move(struct hash *to, struct hash *from)
{
	*to = *from;
	to->first_segment = to->first_buckets;
	if (has_first_buckets(from)) {
		to->table.segments = &to->first_segment;
		for (size_t i = to->moved; i < ARRAY_SIZE(to->first_buckets); i++)
			if (to->first_buckets[i])
				to->first_buckets[i]->pprev = &to->first_buckets[i];
	}
	hash_init(from);
}

/* Frees the last segment, and with the first of them the table. */
static void shed_segment(struct hash_table *table)
{
	free(table->segments[table->mask / HASH_SEGMENT]);
	if (table->mask >= HASH_SEGMENT) {
		table->mask -= HASH_SEGMENT;
		return;
	}
	free(table->segments);
	table->segments = NULL;
}

bool hash_shed(struct hash *hash)
{
	if (hash->next.segments)
		shed_segment(&hash->next);
	else if (hash->table.segments && !has_first_buckets(hash))
		shed_segment(&hash->table);
	else
		return false;
	return true;
}

void hash_destroy(struct hash *hash)
{
	while (hash_shed(hash))
		;
}

static void begin_resize(struct hash *hash)
{
	unsigned int bits = hash->table.bits + (hash->count > hash->table.mask ? 1 : -2);
	struct hash_node ***segments = calloc(low_bits(bits) / HASH_SEGMENT + 1, sizeof(*segments));

	if (!segments)
		return;
	hash->next = table_of(segments, bits);
	hash->prepared = 0;
	hash->calm_span = 0;
}

static void prepare_buckets(struct hash *hash)
{
	struct hash_node ***segment = &hash->next.segments[hash->prepared / HASH_SEGMENT];

	if (!*segment)
		*segment = calloc(min_u64(nr_buckets(&hash->next), HASH_SEGMENT), sizeof(void *));
	if (*segment)
		hash->prepared += STEP_BUCKETS;
}

/*
 * Moving a node of a large table misses the cache for the node, and then for its new bucket. Each
 * stage here reads only what the stage before it has fetched.
 */
static void prefetch_moves(const struct hash *hash)
{
	const struct hash_table *table = &hash->table, *next = &hash->next;
	const struct hash_node *node;

	if (table->mask < HASH_SEGMENT || hash->moved + 3UL * AHEAD > table->mask)
		return;
	__builtin_prefetch(*hash_table_at(table, hash->moved + 3UL * AHEAD), 1);
	node = *hash_table_at(table, hash->moved + 2UL * AHEAD);
	if (node)
		__builtin_prefetch(node->next, 1);
	for (node = *hash_table_at(table, hash->moved + AHEAD); node; node = node->next)
		__builtin_prefetch(hash_table_at(next, hash_table_index(next, node->key)), 1);
}

/* Returns how many nodes the bucket had. */
static unsigned int move_bucket(struct hash *hash)
{
	struct hash_node ***segment = &hash->table.segments[hash->moved / HASH_SEGMENT];
	struct hash_node *node = (*segment)[hash->moved++ % HASH_SEGMENT];
	unsigned int nr = 0;

	for (struct hash_node *next; node; node = next, nr++) {
		next = node->next;
		hash_link(hash_bucket(hash, node->key), node);
	}
	if (hash->moved % HASH_SEGMENT == 0) {
		free(*segment);
		*segment = NULL;
	}
	return nr;
}

static void end_resize(struct hash *hash)
{
	/* Only a segment of less than the full size is still there. */
	if (!has_first_buckets(hash)) {
		free(hash->table.segments[0]);
		free(hash->table.segments);
	}
	hash->table = hash->next;
	hash->next.segments = NULL;
	hash->moved = 0;
	set_calm_range(hash);
}

static void move_buckets(struct hash *hash)
{
	for (unsigned int buckets = 0, nodes = 0; buckets < STEP_BUCKETS && nodes < STEP_NODES;
	     buckets++) {
		prefetch_moves(hash);
		nodes += move_bucket(hash);
		if (hash->moved > hash->table.mask) {
			end_resize(hash);
			return;
		}
	}
}

/* Without memory a step does nothing, and the next tries again. Longer chains are only slower. */
void hash_resize_step(struct hash *hash)
{
	if (!hash->next.segments)
		begin_resize(hash);
	else if (hash->prepared < nr_buckets(&hash->next))
		prepare_buckets(hash);
	else
		move_buckets(hash);
}

/* The cursor runs through the buckets of the table that have not moved, and on through the next. */
bool hash_walk_some(struct hash *hash, size_t *cursor, hash_visitor *visit, void *arg)
{
	size_t size = nr_buckets(&hash->table);
	size_t end = size + (hash->moved ? nr_buckets(&hash->next) : 0);

	*cursor = max_u64(*cursor, hash->moved);
	for (size_t stop = min_u64(*cursor + WALK_BUCKETS, end); *cursor < stop; ++*cursor) {
		struct hash_node *node = *cursor < size ?
						 *hash_table_at(&hash->table, *cursor) :
						 *hash_table_at(&hash->next, *cursor - size);

		for (struct hash_node *next; node; node = next) {
			next = node->next;
			visit(node, arg);
		}
	}
	return *cursor < end;
}

void hash_walk(struct hash *hash, hash_visitor *visit, void *arg)
{
	for (size_t cursor = 0; hash->count && hash_walk_some(hash, &cursor, visit, arg);)
		;
}

/* FNV-1a. */
uint64_t hash_string(const char *text)
{
	uint64_t sum = UINT64_C(0xcbf29ce484222325);

	for (; *text; text++)
		sum = (sum ^ (unsigned char)*text) * UINT64_C(0x100000001b3);
	return sum;
}
