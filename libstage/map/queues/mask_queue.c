#include "map/queues/mask_queue.h"

void mask_queue_init(struct mask_queue *queue, uint64_t all_fields, struct recycler *records)
{
	*queue = (struct mask_queue){ .whole.by_mask.key = all_fields, .records = records };
	hash_init(&queue->others);
	list_init(&queue->groups);
	list_add_tail(&queue->groups, &queue->whole.link);
}

void mask_queue_destroy(struct mask_queue *queue)
{
	hash_destroy(&queue->others);
}

static struct mask_group *find_or_add(struct mask_queue *queue, uint64_t mask)
{
	struct hash_node *node = hash_find(&queue->others, mask);
	struct mask_group *group;

	if (node)
		return container_of(node, struct mask_group, by_mask);
	group = recycler_alloc(queue->records, sizeof(*group));
	if (!group)
		return NULL;
	*group = (struct mask_group){ 0 };
	hash_add(&queue->others, &group->by_mask, mask);
	list_add_tail(&queue->groups, &group->link);
	return group;
}

struct mask_group *mask_group_join(struct mask_queue *queue, uint64_t mask)
{
	struct mask_group *group = &queue->whole;

	if (mask != group_mask(group))
		group = find_or_add(queue, mask);
	if (group)
		group->users++;
	return group;
}

void mask_group_free(struct mask_queue *queue, struct mask_group *group)
{
	hash_del(&queue->others, &group->by_mask);
	list_del(&group->link);
	recycler_free(queue->records, group, sizeof(*group));
}

void mask_queue_clear(struct mask_queue *queue)
{
	struct mask_group *group, *next;

	list_for_each_safe(group, next, &queue->groups, link) {
		group->queue = (struct rank_queue){ 0 };
		group->users = 1;
		group->hidden = 0;
		mask_group_leave(queue, group);
	}
}

struct rank_node *mask_queue_first_covering(const struct mask_queue *queue, uint64_t mask)
{
	struct rank_node *first = NULL;
	struct mask_group *group;

	list_for_each(group, &queue->groups, link)
		if (!(mask & ~group_mask(group)))
			first = rank_lower(first, rank_queue_first(&group->queue));
	return first;
}

struct rank_node *mask_queue_first_within(const struct mask_queue *queue, uint64_t mask)
{
	struct rank_node *first = NULL;
	struct mask_group *group;

	list_for_each(group, &queue->groups, link)
		if (!(group_mask(group) & ~mask))
			first = rank_lower(first, rank_queue_first(&group->queue));
	return first;
}

size_t mask_queue_count_covering(const struct mask_queue *queue, uint64_t mask)
{
	struct mask_group *group;
	size_t nr = 0;

	list_for_each(group, &queue->groups, link)
		nr += mask & ~group_mask(group) ? 0 : group->users - group->hidden;
	return nr;
}

bool mask_queue_covers(const struct mask_queue *queue, uint64_t mask)
{
	struct mask_group *group;

	list_for_each(group, &queue->groups, link)
		if (group->users && !(mask & ~group_mask(group)))
			return true;
	return false;
}
