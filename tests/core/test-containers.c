/* The containers against plain arrays. */
#include <string.h>

#include "core/containers/hash.h"
#include "core/containers/id_table.h"
#include "core/containers/rank_queue.h"
#include "core/containers/timers.h"
#include "io/ring_mem.h"
#include "support/dice.h"

#define NODES 200
#define STEPS (dice_rounds(100) * 1000)

TEST(rank_queue_gives_the_lowest_rank)
{
	static struct rank_node nodes[NODES];
	bool queued[NODES] = { false };
	struct rank_queue queue = { 0 };
	struct dice dice = dice_new();
	int64_t ranks[NODES] = { 0 };

	for (int64_t step = 0, steps = STEPS; step < steps; step++) {
		struct rank_node *first = rank_queue_first(&queue);
		uint32_t i = first && one_in(&dice, 4) ? first - nodes : roll(&dice, NODES);

		ASSERT_TRUE(!first || queued[first - nodes]);
		for (int j = 0; j < NODES; j++)
			ASSERT_TRUE(!queued[j] || (first && ranks[first - nodes] <= ranks[j]));
		if (queued[i]) {
			rank_queue_del(&queue, &nodes[i]);
		} else {
			int64_t late = step - roll(&dice, 500);

			ranks[i] = one_in(&dice, 200) ? PICK(&dice, INT64_MIN, INT64_MAX) :
							PICK(&dice, step, late);
			rank_queue_add(&queue, &nodes[i], ranks[i]);
		}
		queued[i] = !queued[i];
	}
}

static void remove_node(struct hash_node *node, void *hash)
{
	hash_del(hash, node);
}

TEST(hash_finds_every_node_of_a_key_as_it_grows_and_shrinks)
{
	enum {
		MANY = 20000,
		KEYS = MANY / 2
	};
	static struct hash_node nodes[MANY];
	static bool added[MANY];
	struct dice dice = dice_new();
	unsigned int shrinks = 0;
	struct hash hash;
	size_t count = 0;

	hash_init(&hash);
	for (uint64_t step = 0, steps = 4 * STEPS; step < steps; step++) {
		/* Nodes i and i + KEYS share a key. The table fills and drains by turns. */
		bool wanted = step / (5 * MANY) % 2 ? one_in(&dice, 100) : !one_in(&dice, 10);
		uint32_t i = roll(&dice, MANY), bits = hash.table.bits, found = 0;
		uint64_t key = (uint64_t)(i % KEYS) << 40;
		struct hash_node *node;

		if (wanted && !added[i])
			hash_add(&hash, &nodes[i], key);
		else if (!wanted && added[i])
			hash_del(&hash, &nodes[i]);
		count += wanted - added[i];
		added[i] = wanted;
		shrinks += hash.table.bits < bits;
		hash_for_each_match(node, &hash, key) {
			ASSERT_TRUE(added[node - nodes] && (node - nodes) % KEYS == i % KEYS);
			found++;
		}
		ASSERT_EQ(added[i % KEYS] + added[i % KEYS + KEYS], found);
		ASSERT_EQ(count, hash.count);
	}
	EXPECT_LT(0, shrinks);
	hash_walk(&hash, remove_node, &hash);
	EXPECT_EQ(0, hash.count);
	hash_destroy(&hash);
}

#define MANY_NODES 100000

TEST(rank_queue_changes_few_nodes_in_one_call)
{
	static struct rank_node nodes[MANY_NODES], before[MANY_NODES];
	struct rank_queue queue = { 0 };
	struct dice dice = dice_new();

	for (int i = 0; i < MANY_NODES; i++)
		rank_queue_add(&queue, &nodes[i], roll(&dice, INT32_MAX));
	for (int round = 0; round < 20; round++) {
		unsigned int changed = 0;

		memcpy(before, nodes, sizeof(nodes));
		rank_queue_del(&queue, rank_queue_first(&queue));
		for (int i = 0; i < MANY_NODES; i++)
			changed += before[i].next != nodes[i].next ||
				   before[i].parent != nodes[i].parent ||
				   before[i].child[0] != nodes[i].child[0] ||
				   before[i].child[1] != nodes[i].child[1];
		ASSERT_GE(3 * log2_u64(MANY_NODES), changed);
	}
}

TEST(rank_queue_drains_in_order_after_any_nodes_have_left)
{
	static struct rank_node nodes[MANY_NODES];
	struct rank_queue queue = { 0 };
	struct dice dice = dice_new();
	int64_t rank = INT64_MIN;
	int left = MANY_NODES;

	for (int i = 0; i < MANY_NODES; i++)
		rank_queue_add(&queue, &nodes[i], roll(&dice, MANY_NODES));
	for (int i = 0; i < MANY_NODES; i++) {
		if (one_in(&dice, 4))
			continue;
		rank_queue_del(&queue, &nodes[i]);
		if (one_in(&dice, 2))
			rank_queue_add(&queue, &nodes[i], roll(&dice, MANY_NODES));
		else
			left--;
	}
	for (struct rank_node *first; (first = rank_queue_first(&queue)); left--) {
		ASSERT_LE(rank, first->rank);
		rank = first->rank;
		rank_queue_del(&queue, first);
	}
	EXPECT_EQ(0, left);
}

static void count_node(struct hash_node *node, void *count)
{
	*(size_t *)count += *node->pprev == node;
}

/* The keys are consecutive, so each bucket that moves is one node. */
TEST(hash_grows_in_small_steps_and_is_whole_after_each)
{
	static struct hash_node nodes[MANY_NODES];
	struct hash hash, moved;
	unsigned int walks = 0;

	hash_init(&hash);
	for (size_t i = 0; i < MANY_NODES; i++) {
		size_t unmoved = hash.table.mask + 1 - hash.moved, seen = 0;
		unsigned int bits = hash.table.bits;

		hash_add(&hash, &nodes[i], i);
		ASSERT_GE(8, unmoved - (hash.table.bits == bits ? hash.table.mask + 1 - hash.moved :
								  0));
		ASSERT_GE(2 * hash.table.mask, hash.count);
		ASSERT_EQ(&nodes[i / 2], hash_find(&hash, i / 2));
		if (i > 20 && i % 997)
			continue;
		walks += !!hash.moved;
		hash_move(&moved, &hash);
		hash_walk(&moved, count_node, &seen);
		ASSERT_EQ(i + 1, seen);
		ASSERT_EQ(0, hash.count);
		hash_move(&hash, &moved);
	}
	EXPECT_LT(5, walks);
	for (size_t left = (hash.table.mask + 1) / HASH_SEGMENT; left; left--)
		ASSERT_TRUE(hash_shed(&hash));
	EXPECT_FALSE(hash_shed(&hash));
}

/* Random keys would pass 1.5 nodes on average to find one, at this load. */
TEST(hash_spreads_keys_of_any_stride)
{
	static const uint64_t strides[] = { 1,		2,	 7,	 10,	  1000,
					    4096,	65537,	 100000, 1000000, 33333333,
					    1000000000, BIT(32), BIT(48) };
	static uint16_t chains[1 << 16];

	for (unsigned int bits = 10; bits <= 16; bits++) {
		const struct hash_table table = { NULL, low_bits(bits), bits, 64 - bits };

		for (size_t i = 0; i < ARRAY_SIZE(strides); i++) {
			uint64_t passed = 0;

			memset(chains, 0, sizeof(chains));
			for (uint64_t n = 0; n < BIT(bits); n++)
				passed += ++chains[hash_table_index(&table, n * strides[i])];
			EXPECT_LT(passed, 2 * BIT(bits));
		}
	}
}

TEST(id_table_gives_small_unique_ids)
{
	static char objects[NODES];
	void *items[NODES + 2] = { NULL };
	struct id_table table = { 0 };
	struct dice dice = dice_new();
	uint32_t count = 0, most = 0;

	EXPECT_NULL(id_table_get(&table, 1));
	ASSERT_EQ(0, id_table_reserve(&table, 1));
	for (uint64_t left = STEPS / 4; left; left--) {
		uint32_t id = roll(&dice, NODES + 2);
		uint64_t cursor = 0;

		ASSERT_EQ(items[id], id_table_get(&table, id));
		if (items[id]) {
			id_table_del(&table, id);
			items[id] = NULL;
			count--;
		} else if (count < NODES) {
			void *item = &objects[roll(&dice, NODES)];

			ASSERT_EQ(0, id_table_reserve(&table, 1));
			most = max_u64(most, ++count);
			id = id_table_add(&table, item);
			ASSERT_TRUE(id && id <= most && !items[id]);
			items[id] = item;
		}
		for (id = 1; id <= most; id++) {
			if (!items[id])
				continue;
			ASSERT_EQ(items[id], id_table_next(&table, &cursor));
			ASSERT_EQ(id, cursor);
		}
		ASSERT_NULL(id_table_next(&table, &cursor));
	}
	EXPECT_NULL(id_table_get(&table, UINT32_MAX));
	id_table_destroy(&table);
}

TEST(arg_fifo_never_overlaps_and_refuses_only_when_nearly_full)
{
	enum {
		SLOTS = 16,
		SIZE = 1024,
		LONGEST = SIZE / 4
	};
	/* The indices wrap soon after the start. */
	uint32_t produced = -100, consumed = produced, refusals = 0;
	uint32_t offs[SLOTS] = { 0 }, lens[SLOTS] = { 0 };
	struct dice dice = dice_new();
	struct arg_fifo fifo;

	ASSERT_EQ(0,
		  arg_fifo_init(&fifo, &(struct ring_mem){ .mask = SLOTS - 1, .arg_size = SIZE }));
	for (uint64_t left = STEPS; left; left--) {
		uint32_t len = one_in(&dice, 4) ? 0 : roll(&dice, LONGEST + 1), off, used = 0;

		if (produced - consumed == SLOTS || one_in(&dice, 5)) {
			consumed += roll(&dice, produced - consumed + 1);
			arg_fifo_reclaim(&fifo, consumed, produced);
			continue;
		}
		off = len ? arg_fifo_find(&fifo, len) : 0;
		for (uint32_t i = consumed; i != produced; i++) {
			uint32_t start = offs[i % SLOTS], end = start + lens[i % SLOTS];

			used += align_up(end - start, STAGE_ARG_ALIGN);
			ASSERT_TRUE(off == ARG_FIFO_FULL || off >= end || off + len <= start);
		}
		if (off == ARG_FIFO_FULL) {
			/* At worst, one gap is left at the area's end and one before the head. */
			ASSERT_LE(SIZE - 2 * LONGEST, used);
			refusals++;
			continue;
		}
		ASSERT_EQ(0, off % STAGE_ARG_ALIGN);
		ASSERT_GE(SIZE, off + len);
		offs[produced % SLOTS] = off;
		lens[produced % SLOTS] = len;
		arg_fifo_commit(&fifo, produced++, off, len);
	}
	EXPECT_LT(0, refusals);
	arg_fifo_destroy(&fifo);
}

TEST(timers_come_due_in_order_and_in_time)
{
	struct timer nodes[NODES] = { 0 };
	struct dice dice = dice_new();
	uint64_t now = 1;
	struct timers timers;

	timers_init(&timers, now);
	for (uint64_t step = 0; step < STEPS; step++) {
		struct timer *node = &nodes[roll(&dice, NODES)], *first;
		uint64_t earliest = UINT64_MAX;

		if (node->due)
			timer_del(&timers, node);
		/* From the past to several turns of the wheel ahead. */
		node->due = now - min_u64(now - 1, 1000) +
			    ((uint64_t)roll(&dice, 1 << 20) << roll(&dice, 20));
		timer_add(&timers, node);
		now += roll(&dice, TIMERS_PERIOD / 8);
		while (!timers_sort(&timers, now, &(struct slice){ 2 }))
			;
		while ((first = timers_first(&timers)) && first->due <= now) {
			timer_del(&timers, first);
			first->due = 0;
		}
		for (int i = 0; i < NODES; i++)
			earliest = min_u64(earliest, nodes[i].due ?: UINT64_MAX);
		ASSERT_LT(now, earliest);
		if (first || earliest < now + TIMERS_PERIOD)
			ASSERT_EQ(earliest, first ? first->due : 0);
	}
}

TEST(timers_are_sorted_a_slice_at_a_time_and_can_be_withdrawn_meanwhile)
{
	const uint64_t due = 10 * TIMERS_PERIOD;
	struct timer nodes[NODES];
	struct timers timers;

	timers_init(&timers, 1);
	for (int i = 0; i < NODES; i++) {
		nodes[i].due = due + NODES - i;
		timer_add(&timers, &nodes[i]);
	}
	ASSERT_FALSE(timers_sort(&timers, due, &(struct slice){ 10 }));
	EXPECT_EQ(&nodes[9], timers_first(&timers));
	timer_del(&timers, &nodes[9]);
	timer_del(&timers, &nodes[NODES - 1]);
	EXPECT_EQ(&nodes[8], timers_first(&timers));
	ASSERT_TRUE(timers_sort(&timers, due, &(struct slice){ NODES }));
	EXPECT_EQ(&nodes[NODES - 2], timers_first(&timers));
}

TEST_HARNESS_MAIN
