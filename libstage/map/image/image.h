/*
 * Images of a map's state, for snapshots: taking them from one map, and loading them into another.
 *
 * Both happen while the map is frozen. It then counts as busy, and does none of its work until it
 * is thawed, so the caller may take as many slices as it needs.
 */
#pragma once

#include "map/map.h"

/* What one group, or the only taker, sees of a key. */
struct place_image {
	int64_t rank;
	uint32_t deliveries;
	enum entry_state state; /* ENTRY_INCOMPLETE, ENTRY_READY or ENTRY_TAKEN */
};

/* A key without its leases, and without the fields whose copies are in flight. */
struct key_image {
	int64_t key;
	uint64_t born;
	uint64_t fields; /* that have values */
	uint64_t missing;
	bool dead;
	bool displaced;
	uint8_t group; /* whose pop it was, if it is displaced */
	unsigned int nr_places;
	struct place_image places[STAGE_MAX_GROUPS];
	struct map_value *values[STAGE_MAX_FIELDS]; /* by field */
};

/* The rest of a map. Of each pair, the second is for the keys that were set aside. */
struct stream_image {
	uint64_t next_rank[2];
	int64_t floor[2];
	int64_t auto_key;
	uint32_t finished_writers;
	bool aborted;
};

/* Set @visit, and leave the rest zero. */
struct map_walk {
	void (*visit)(struct map_walk *walk, const struct key_image *image);
	struct map *half;
	size_t cursor;
	struct list *displaced; /* the last that was visited, once the table is done */
	uint64_t set_aside;
};

enum walk_result {
	WALK_GOES_ON,
	WALK_DONE,
	WALK_SPOILT, /* a key has been set aside, so begin again with a new walk */
};

/* The map is not busy. */
void map_freeze(struct map *map);
void map_thaw(struct map *map);

/* Ends a lease as its image would: it counts as a delivery, and the key is ready even so. */
void map_release_lease(struct map_lease *lease);

/* Visits keys until the slice is over. */
enum walk_result map_walk_slice(struct map *map, struct map_walk *walk);
struct stream_image map_stream_image(const struct map *map);

/* Whether it has no key, no parked put, no floor and a stream that no writer has ended. */
bool map_is_blank(const struct map *map);
/* On a blank map: first this, then the keys with the displaced ones last, then the stream. */
void map_load_ranks(struct map *map, const struct stream_image *image);
/* The caller has checked @image. Takes over its values, unless it gives -EEXIST or -ENOMEM. */
int map_load_key(struct map *map, const struct key_image *image);
void map_load_stream(struct map *map, const struct stream_image *image);
