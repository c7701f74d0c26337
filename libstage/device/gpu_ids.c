/* The map from logical GPU ids to CUDA ordinals. */
#include <pthread.h>
#include <stage/device.h>
#include <stdlib.h>
#include <string.h>

#include "device/scan.h"

struct gpu_id {
	int id;
	int ordinal;
};

struct stage_gpu_ids {
	pthread_mutex_t lock;
	struct gpu_id *pairs;
	size_t count;
};

int stage_gpu_ids_new(struct stage_gpu_ids **idsp)
{
	struct stage_gpu_ids *ids = calloc(1, sizeof(*ids));

	if (!ids)
		return fail_nomem();
	pthread_mutex_init(&ids->lock, NULL);
	*idsp = ids;
	return 0;
}

void stage_gpu_ids_free(struct stage_gpu_ids *ids)
{
	if (!ids)
		return;
	pthread_mutex_destroy(&ids->lock);
	free(ids->pairs);
	free(ids);
}

static int find_locked(const struct stage_gpu_ids *ids, int id)
{
	for (size_t i = 0; i < ids->count; i++)
		if (ids->pairs[i].id == id)
			return ids->pairs[i].ordinal;
	return -ENOENT;
}

static int insert_locked(struct stage_gpu_ids *ids, int id, int ordinal)
{
	int known = find_locked(ids, id);
	struct gpu_id *pairs;

	if (known == ordinal)
		return 0;
	if (known >= 0)
		return fail(-EEXIST, "GPU:%d is CUDA ordinal %d, so it cannot be ordinal %d", id,
			    known, ordinal);
	pairs = reallocarray(ids->pairs, ids->count + 1, sizeof(*pairs));
	if (!pairs)
		return fail_nomem();
	pairs[ids->count++] = (struct gpu_id){ .id = id, .ordinal = ordinal };
	ids->pairs = pairs;
	return 0;
}

/* Gives the ids from @first up their @ordinals: all of them, or none. */
static int insert_all(struct stage_gpu_ids *ids, int first, const int *ordinals, int count)
{
	size_t before;
	int ret = 0;

	pthread_mutex_lock(&ids->lock);
	before = ids->count;
	for (int i = 0; i < count && !ret; i++)
		ret = insert_locked(ids, first + i, ordinals[i]);
	if (ret)
		ids->count = before;
	pthread_mutex_unlock(&ids->lock);
	return ret;
}

int stage_gpu_ids_insert(struct stage_gpu_ids *ids, int id, int ordinal)
{
	if (id < 0 || ordinal < 0)
		return fail(-EINVAL, "GPU:%d cannot be CUDA ordinal %d: neither may be negative",
			    id, ordinal);
	return insert_all(ids, id, &ordinal, 1);
}

/* Reads the entry that follows the @count in @ordinals. */
static int scan_entry(struct scanner *scan, int nr_cards, int *ordinals, int count)
{
	struct scanner start;
	int ordinal;

	scan_part(scan, strcspn(scan->at, ","));
	scan->at += strspn(scan->at, " ");
	start = *scan;
	if (scan_number(scan, "CUDA ordinal", &ordinal))
		return -EINVAL;
	scan->at += strspn(scan->at, " ");
	if (scan_part_end(scan))
		return -EINVAL;
	if (ordinal >= nr_cards)
		return scan_fail(&start, -ENODEV, "there is no card %d among the %d present",
				 ordinal, nr_cards);
	for (int i = 0; i < count; i++)
		if (ordinals[i] == ordinal)
			return scan_fail(&start, -EINVAL, "card %d is listed twice", ordinal);
	ordinals[count] = ordinal;
	return 0;
}

/* Returns the list's length. Its entries are distinct cards, so there are at most @nr_cards. */
static int parse_visible(const char *visible, int nr_cards, int *ordinals)
{
	struct scanner scan;
	int count = 0;

	if (!visible) {
		for (int i = 0; i < nr_cards; i++)
			ordinals[i] = i;
		return nr_cards;
	}
	if (!*visible)
		return 0;
	scan = scan_start("visible-device list", visible);
	do {
		int ret = scan_entry(&scan, nr_cards, ordinals, count++);

		if (ret)
			return ret;
	} while (scan_literal(&scan, ","));
	return count;
}

int stage_gpu_ids_fill(struct stage_gpu_ids *ids, const char *visible, int nr_cards)
{
	int *ordinals, ret;

	if (nr_cards < 0)
		return fail(-EINVAL, "there cannot be %d cards", nr_cards);
	ordinals = calloc(nr_cards ?: 1, sizeof(*ordinals));
	if (!ordinals)
		return fail_nomem();
	ret = parse_visible(visible, nr_cards, ordinals);
	if (ret > 0)
		ret = insert_all(ids, 0, ordinals, ret) ?: ret;
	free(ordinals);
	return ret;
}

int stage_gpu_ids_lookup(struct stage_gpu_ids *ids, int id)
{
	int ordinal;

	pthread_mutex_lock(&ids->lock);
	ordinal = find_locked(ids, id);
	pthread_mutex_unlock(&ids->lock);
	return ordinal >= 0 ? ordinal : fail(-ENOENT, "GPU:%d has no CUDA ordinal", id);
}

int stage_gpu_ids_reset(struct stage_gpu_ids *ids)
{
	pthread_mutex_lock(&ids->lock);
	ids->count = 0;
	pthread_mutex_unlock(&ids->lock);
	return 0;
}
