/*
 * The parts of an entry that only some options need. They follow its values, at offsets that the
 * map keeps, so other maps have no room for them.
 */
#pragma once

#include "map/map.h"

/* The bits of an entry's @queues. */
enum entry_queue {
	IN_EXPIRIES = 1 << 0, /* a live key leaves that queue if its ttl passes during a lease */
	IN_VICTIMS = 1 << 1,
};

/* A key that an overflow may drop. */
struct victim {
	struct rank_node by_rank;
	uint64_t bytes; /* as counted in the map's @victim_bytes */
};

/* What one group sees of a key. */
struct offer {
	union map_place place;
	struct list readers; /* valid only while the group is among the entry's @awaited */
	uint32_t deliveries;
	uint8_t state;
};

/* Apart from each offer's @readers, this is valid only while the key is not absent. */
struct offers {
	uint64_t copying; /* the fields whose copies are in flight */
	/* The groups to which the key is yet to be offered, has been leased, and is not taken. */
	uint32_t unoffered, leased, untaken;
	struct offer of[];
};

/* Visits the numbers of the map's groups, or of those in @mask, declaring @id. */
/* NOLINTNEXTLINE(bugprone-macro-parentheses): @id is being declared. */
#define for_each_group(id, map)	    for (unsigned int id = 1; id <= (map)->config.nr_groups; id++)
#define for_each_group_in(id, mask) for_each_bit(id, (uint64_t)(mask) << 1)

static inline uint32_t group_bit(unsigned int group)
{
	return UINT32_C(1) << (group - 1);
}

/* The group of a read or a lease, within the map that holds its keys: never MAP_DEAD. */
#define group_of(map, item) (unlikely((map)->groups) ? (item)->group : MAP_PLAIN)

static inline void *entry_part(const struct map_entry *entry, size_t offset)
{
	return (char *)entry + offset;
}

static inline struct map_entry *entry_around(const void *part, size_t offset)
{
	return (struct map_entry *)(void *)((char *)part - offset);
}

static inline struct offers *offers_of(const struct map *map, const struct map_entry *entry)
{
	return entry_part(entry, map->offers_at);
}

static inline struct offer *offer_of(const struct map *map, unsigned int group,
				     const struct map_entry *entry)
{
	return &offers_of(map, entry)->of[group - 1];
}

/*
 * The following give the same for MAP_PLAIN as for a group, so that one code serves both.
 */

static inline enum entry_state state_for(const struct map *map, unsigned int group,
					 const struct map_entry *entry)
{
	return group && entry->state ? offer_of(map, group, entry)->state : entry->state;
}

static inline size_t place_at(const struct map *map, unsigned int group)
{
	return group ? map->offers_at + offsetof(struct offers, of) +
			       (group - 1) * sizeof(struct offer) :
		       offsetof(struct map_entry, place);
}

static inline union map_place *place_for(const struct map *map, unsigned int group,
					 const struct map_entry *entry)
{
	return entry_part(entry, place_at(map, group));
}

/* The entry of a node in a queue of ready keys. @node may be NULL. */
static inline struct map_entry *entry_at(const struct map *map, unsigned int group,
					 const struct rank_node *node)
{
	return node ? entry_around(node, place_at(map, group)) : NULL;
}

static inline uint32_t *deliveries_for(const struct map *map, unsigned int group,
				       const struct map_entry *entry)
{
	return group ? &offer_of(map, group, entry)->deliveries : (uint32_t *)&entry->deliveries;
}

static inline uint64_t fields_for(const struct map *map, unsigned int group)
{
	return group ? map_group(map, group)->fields : map->all_fields;
}

/* The receipt for a pop of fields of which none is missing. */
static inline struct map_receipt whole_receipt(const struct map *map, unsigned int group,
					       const struct map_entry *entry)
{
	return (struct map_receipt){ place_for(map, group, entry)->by_rank.rank, entry->born,
				     .deliveries = *deliveries_for(map, group, entry),
				     .group = group };
}
