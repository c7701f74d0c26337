/*
 * Priority queues, one for each set of fields that is in use.
 *
 * A popitem needs the first key that holds its fields, and a key the first popitem that it can
 * serve. Keeping both by their fields finds either by looking at a few heads, however many keys or
 * readers do not match.
 */
#pragma once

#include "core/containers/hash.h"
#include "core/containers/list.h"
#include "core/containers/rank_queue.h"
#include "core/containers/recycler.h"

struct mask_group {
	struct hash_node by_mask;
	struct list link;
	struct rank_queue queue;
	size_t users;  /* nodes that are in @queue, or will be again */
	size_t hidden; /* how many of them are not in it now, if the owner counts those */
};

struct mask_queue {
	struct mask_group whole; /* for all fields; always there, so joining it cannot fail */
	struct hash others;
	struct list groups;
	struct recycler *records;
};

void mask_queue_init(struct mask_queue *queue, uint64_t all_fields, struct recycler *records);
void mask_queue_destroy(struct mask_queue *queue);
/* Forgets all nodes and users, without visiting them. */
void mask_queue_clear(struct mask_queue *queue);

/* The group of a mask that has users. */
static inline struct mask_group *mask_group_of(struct mask_queue *queue, uint64_t mask)
{
	if (likely(mask == queue->whole.by_mask.key))
		return &queue->whole;
	return container_of(hash_find(&queue->others, mask), struct mask_group, by_mask);
}

/* NULL without memory. */
struct mask_group *mask_group_join(struct mask_queue *queue, uint64_t mask);
void mask_group_free(struct mask_queue *queue, struct mask_group *group);

static inline void mask_group_leave(struct mask_queue *queue, struct mask_group *group)
{
	if (!--group->users && group != &queue->whole)
		mask_group_free(queue, group);
}

/* The lowest node among groups whose fields include @mask, or (the second) lie within it. */
struct rank_node *mask_queue_first_covering(const struct mask_queue *queue, uint64_t mask);
struct rank_node *mask_queue_first_within(const struct mask_queue *queue, uint64_t mask);
/* How many nodes are queued in the groups whose fields include @mask. It relies on @hidden. */
size_t mask_queue_count_covering(const struct mask_queue *queue, uint64_t mask);
/* Whether a group that has all of @mask has users, queued or not. */
bool mask_queue_covers(const struct mask_queue *queue, uint64_t mask);

static inline uint64_t group_mask(const struct mask_group *group)
{
	return group->by_mask.key;
}
