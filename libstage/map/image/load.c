/* Loading images into a frozen map. Its parked readers are served once it is thawed. */
#include "map/image/image.h"
#include "map/internal.h"

bool map_is_blank(const struct map *map)
{
	if (map->finished_writers || map->failure)
		return false;
	for (const struct map *each = map; each; each = each->dead)
		if (each->counts.slots || each->counts.incomplete || each->counts.displaced ||
		    each->counts.parked_puts || each->floor != INT64_MIN)
			return false;
	return true;
}

void map_load_ranks(struct map *map, const struct stream_image *image)
{
	/* No map counts that far, and from there no count overflows. */
	for_map_and_dead(each, map)
		each->clock = max_u64(each->clock, min_u64(image->next_rank[each != map], BIT(62)));
}

/* Links the values as a put has them. */
static struct map_request put_of(const struct key_image *image)
{
	struct map_request put = { .fields = image->fields };
	struct map_value **link = &put.values;

	for_each_bit(field, image->fields) {
		*link = image->values[field];
		put.bytes += (*link)->nbytes;
		link = &(*link)->next;
	}
	*link = NULL;
	return put;
}

static int load_displaced(struct map *map, const struct key_image *image)
{
	struct returning tuple = {
		.key = image->key,
		.fields = image->fields,
		.values = put_of(image).values,
		.receipt = { image->places[0].rank, image->born, image->missing,
			     image->places[0].deliveries, image->group },
	};

	return returning_take_in(map, &tuple) ? 0 : -ENOMEM;
}

static void load_place(struct map *map, unsigned int group, struct map_entry *entry,
		       const struct place_image *place)
{
	if (place->state == ENTRY_INCOMPLETE)
		return;
	place_for(map, group, entry)->by_rank.rank =
		map->config.flags & STAGE_MAP_ORDERED ? entry_key(entry) : place->rank;
	*deliveries_for(map, group, entry) = place->deliveries;
	if (group)
		offer_set_state(map, group, entry, place->state);
	else
		entry_requeue(map, MAP_PLAIN, entry);
}

static int load_entry(struct map *map, struct map_entry *entry, const struct key_image *image)
{
	bool ready = !map->groups && image->places[0].state == ENTRY_READY;
	struct map_request put = put_of(image);

	if (entry->state != ENTRY_ABSENT)
		return -EEXIST;
	if (ready && !mask_group_join(&map->ready, image->fields | image->missing))
		return -ENOMEM;
	entry_begin(map, entry, image->born);
	entry_store(map, entry, &put);
	entry_add_missing(entry, image->missing);
	for (unsigned int i = 0; i < image->nr_places; i++)
		load_place(map, map->groups ? i + 1 : MAP_PLAIN, entry, &image->places[i]);
	if (!ready)
		entry_update(map, entry);
	map->counts.done[MAP_PUT]++;
	if (map->counts.parked_reads)
		leave_unfinished(map, entry);
	return 0;
}

int map_load_key(struct map *map, const struct key_image *image)
{
	struct map_entry *entry;
	int ret;

	map = image->dead ? map->dead : map;
	if (image->displaced)
		return load_displaced(map, image);
	entry = map_find(map, image->key) ?: entry_new(map, image->key);
	if (!entry)
		return -ENOMEM;
	ret = load_entry(map, entry, image);
	entry_settle(map, entry);
	return ret;
}

/* No key lies below it, so only readers have to go, and the keys need not be put in order. */
static void load_floor(struct map *map, int64_t floor)
{
	struct map_request *read, *next;

	if (floor == INT64_MIN)
		return;
	map->floor = floor;
	map->extras |= EXTRA_ORDER;
	map->index_until = 0;
	list_for_each_safe(read, next, &map->reads, by_age)
		if (read->entry && entry_key(read->entry) < floor)
			end_parked(map, read, MAP_STALE);
}

void map_load_stream(struct map *map, const struct stream_image *image)
{
	for_map_and_dead(each, map) {
		load_floor(each, image->floor[each != map]);
		each->failure = image->aborted ? -ECONNABORTED : 0;
	}
	if (map->auto_key < image->auto_key)
		map->auto_key = image->auto_key;
	map->auto_skip = map->auto_key;
	map->finished_writers = image->finished_writers;
	if (map_finished(map))
		map->phase = PHASE_ADMIT;
}
