/* The queue of parked puts against a linear search. */
#include "map/queues/fit_queue.h"
#include "support/dice.h"

#define NODES 200

TEST(finds_the_oldest_that_fits)
{
	static struct fit_node nodes[NODES];
	uint64_t arrivals[NODES] = { 0 }, sizes[NODES] = { 0 }, clock = 0;
	bool queued[NODES] = { false };
	struct dice dice = dice_new();
	struct fit_queue queue;

	fit_queue_init(&queue);
	for (uint64_t left = dice_rounds(100) * 1000; left; left--) {
		uint32_t i = roll(&dice, NODES), room = roll(&dice, PICK(&dice, 5, 110));
		int oldest = -1, nr = 0;

		if (queued[i]) {
			fit_queue_del(&queue, &nodes[i]);
		} else {
			/* A put that changes queues keeps its age. */
			arrivals[i] = arrivals[i] && one_in(&dice, 3) ? arrivals[i] : ++clock;
			sizes[i] = roll(&dice, 100);
			fit_queue_add(&queue, &nodes[i], arrivals[i], sizes[i]);
		}
		queued[i] = !queued[i];
		for (int j = 0; j < NODES; j++) {
			nr += queued[j];
			if (queued[j] && sizes[j] <= room &&
			    (oldest < 0 || arrivals[j] < arrivals[oldest]))
				oldest = j;
		}
		ASSERT_EQ(!nr, fit_queue_empty(&queue));
		ASSERT_EQ(oldest < 0 ? NULL : &nodes[oldest], fit_queue_find(&queue, room));
	}
}

TEST_HARNESS_MAIN
