/* Freezing a map, and taking images of it. */
#include "map/image/image.h"
#include "map/internal.h"

void map_freeze(struct map *map)
{
	map->frozen = true;
	for_map_and_dead(each, map)
		each->busy = true;
}

void map_thaw(struct map *map)
{
	map->frozen = false;
	map->env->postpone(map);
}

void map_release_lease(struct map_lease *lease)
{
	/* The lease terms do not apply to a pop. */
	lease->as_pop = true;
	map_nack(lease);
}

static void take_place(const struct map *map, unsigned int group, const struct map_entry *entry,
		       struct place_image *place)
{
	enum entry_state state = state_for(map, group, entry);

	*place = (struct place_image){ .state = ENTRY_INCOMPLETE };
	if (state >= ENTRY_READY)
		*place = (struct place_image){ place_for(map, group, entry)->by_rank.rank,
					       *deliveries_for(map, group, entry),
					       state == ENTRY_TAKEN ? ENTRY_TAKEN : ENTRY_READY };
}

/* Nobody has been told that those puts are done. This is what their failure would leave. */
static void leave_out_copies(const struct map *map, struct key_image *image)
{
	struct hash_node *node;

	hash_for_each_match(node, &map->copies, (uint64_t)image->key) {
		const struct map_copy *copy = container_of(node, struct map_copy, by_key);

		image->fields &= ~copy->fields;
		image->missing |= image->missing ? copy->fields : 0;
		if (copy->acked_by && image->places[copy->acked_by - 1].state == ENTRY_TAKEN)
			image->places[copy->acked_by - 1].state = ENTRY_READY;
	}
}

static void visit_entry(struct hash_node *node, void *arg)
{
	const struct map_entry *entry = container_of(node, struct map_entry, by_key);
	struct map_walk *walk = arg;
	const struct map *map = walk->half;
	struct key_image image;

	slice_spend(map->env->slice, 1);
	if (entry->state == ENTRY_ABSENT)
		return;
	image.key = entry_key(entry);
	image.born = entry->born;
	image.missing = map_missing(entry, entry->fields);
	image.fields = entry->fields & ~image.missing;
	image.dead = map != map->owner;
	image.displaced = false;
	image.group = MAP_PLAIN;
	image.nr_places = map->config.nr_groups ?: 1;
	for (unsigned int i = 0; i < image.nr_places; i++)
		take_place(map, map->groups ? i + 1 : MAP_PLAIN, entry, &image.places[i]);
	if (entry->nr_copies) {
		leave_out_copies(map, &image);
		if (!image.fields)
			return;
	}
	for_each_bit(field, image.fields)
		image.values[field] = entry->values[field];
	walk->visit(walk, &image);
}

static void visit_displaced(struct map_walk *walk)
{
	const struct returning *tuple = container_of(walk->displaced, struct returning, link);
	const struct map_receipt *receipt = &tuple->receipt;
	struct map_value *value = tuple->values;
	struct key_image image = {
		.key = tuple->key,
		.born = receipt->born,
		.fields = tuple->fields,
		.missing = receipt->missing,
		.dead = walk->half != walk->half->owner,
		.displaced = true,
		.group = group_of(walk->half, receipt),
		.nr_places = 1,
		.places = { { receipt->rank, receipt->deliveries, ENTRY_READY } },
	};

	for_each_bit(field, tuple->fields) {
		image.values[field] = value;
		value = value->next;
	}
	walk->visit(walk, &image);
}

/* False once this half is done. */
static bool walk_step(struct map_walk *walk)
{
	struct map *half = walk->half;

	if (!walk->displaced) {
		if (!hash_walk_some(&half->entries, &walk->cursor, visit_entry, walk))
			walk->displaced = &half->all_displaced;
		return true;
	}
	walk->displaced = walk->displaced->next;
	if (walk->displaced == &half->all_displaced)
		return false;
	visit_displaced(walk);
	return true;
}

enum walk_result map_walk_slice(struct map *map, struct map_walk *walk)
{
	if (!walk->half) {
		walk->half = map;
		walk->set_aside = map->counts.left[MAP_SET_ASIDE];
	}
	/* A lease may end even now. Only this outcome moves a key, or adds one to a table. */
	if (walk->set_aside != map->counts.left[MAP_SET_ASIDE])
		return WALK_SPOILT;
	while (slice_step(map->env->slice)) {
		if (walk_step(walk))
			continue;
		if (!walk->half->dead)
			return WALK_DONE;
		walk->half = walk->half->dead;
		walk->cursor = 0;
		walk->displaced = NULL;
	}
	return WALK_GOES_ON;
}

struct stream_image map_stream_image(const struct map *map)
{
	return (struct stream_image){
		.next_rank = { map->clock, map->dead ? map->dead->clock : 0 },
		.floor = { map->floor, map->dead ? map->dead->floor : INT64_MIN },
		.auto_key = map->auto_key,
		.finished_writers = map->finished_writers,
		.aborted = map->failure,
	};
}
