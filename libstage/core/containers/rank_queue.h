/*
 * An intrusive priority queue, lowest rank first.
 *
 * Keys, arrival numbers and deadlines mostly come in rising order. Those nodes join a sorted run,
 * where every operation is O(1). The others are sorted into short chains as they come, while their
 * neighbours are still in the cache. The first node of each chain is in a binary heap, where no
 * operation is over O(log n). Any other leaves its chain in O(1).
 */
#pragma once

#include "core/util.h"

struct rank_node {
	struct rank_node *next; /* in the run, or in its chain */
	union {
		struct rank_node *prev;
		struct rank_node *child[2]; /* in the heap */
	};
	struct rank_node *parent; /* the node itself unless it is in the heap */
	int64_t rank;
};

/* All zeros is an empty queue. */
struct rank_queue {
	struct rank_node *run_first, *run_last;
	struct rank_node *heap, *heap_last;
	struct rank_node *chain; /* the first node of the one that is being filled, or NULL */
	unsigned int chain_room;
};

void rank_heap_add(struct rank_queue *queue, struct rank_node *node, int64_t rank);
void rank_heap_del(struct rank_queue *queue, struct rank_node *node);

static inline void rank_queue_add(struct rank_queue *queue, struct rank_node *node, int64_t rank)
{
	struct rank_node *last = queue->run_last;

	if (last && rank < last->rank) {
		rank_heap_add(queue, node, rank);
		return;
	}
	*node = (struct rank_node){ .prev = last, .parent = node, .rank = rank };
	*(last ? &last->next : &queue->run_first) = node;
	queue->run_last = node;
}

static inline void rank_queue_del(struct rank_queue *queue, struct rank_node *node)
{
	if (node->parent != node) {
		rank_heap_del(queue, node);
		return;
	}
	*(node->prev ? &node->prev->next : &queue->run_first) = node->next;
	if (node->next)
		node->next->prev = node->prev;
	else if (node == queue->run_last)
		queue->run_last = node->prev;
}

/* Either may be NULL. */
static inline struct rank_node *rank_lower(struct rank_node *a, struct rank_node *b)
{
	return !a || (b && b->rank < a->rank) ? b : a;
}

static inline struct rank_node *rank_queue_first(const struct rank_queue *queue)
{
	return rank_lower(queue->run_first, queue->heap);
}
