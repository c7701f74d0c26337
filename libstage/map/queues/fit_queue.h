/*
 * Finds the oldest parked put that fits in some room, without visiting those that do not.
 *
 * Usually all have one size. So a node joins a list if it is newer and no smaller than the last
 * there, and only the first of that list need be looked at. The others go to a treap, ordered by
 * age, in which each node knows the smallest size below it.
 */
#pragma once

#include "core/containers/list.h"

struct fit_node {
	uint64_t arrival, size;
	uint64_t least; /* the smallest size in this node's subtree */
	bool in_tree;
	union {
		struct list link;
		struct fit_node *child[2];
	};
};

struct fit_queue {
	struct list rising;
	struct fit_node *tree;
};

static inline void fit_queue_init(struct fit_queue *queue)
{
	list_init(&queue->rising);
	queue->tree = NULL;
}

static inline bool fit_queue_empty(const struct fit_queue *queue)
{
	return list_empty(&queue->rising) && !queue->tree;
}

/* Either may be NULL. */
static inline struct fit_node *fit_older(struct fit_node *a, struct fit_node *b)
{
	return !a || (b && b->arrival < a->arrival) ? b : a;
}

/* No two nodes have the same @arrival. */
void fit_queue_add(struct fit_queue *queue, struct fit_node *node, uint64_t arrival, uint64_t size);
void fit_queue_del(struct fit_queue *queue, struct fit_node *node);
struct fit_node *fit_queue_find(const struct fit_queue *queue, uint64_t room);
