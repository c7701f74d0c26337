/*
 * Taking maps as they are at one instant. All are frozen first, and each is thawed as soon as its
 * keys have been noted. No payload in a buffer is copied: a reference keeps it as it is.
 */
#include "server/snapshot/capture.h"

#include <stdio.h>
#include <string.h>

#include "core/map_options.h"
#include "map/image/image.h"
#include "server/sched/lock.h"
#include "server/value.h"

/* The maps to save, each with a reference. */
struct choice {
	struct named_map **maps;
	size_t nr;
};

/* One map's part of the index. */
struct notes {
	struct map_walk walk;
	struct capture *capture;
	struct named_map *named;
	uint64_t instant;
	uint64_t nr_keys;
	bool failed;
};

void *growing_add(struct growing *growing, size_t len)
{
	len = align_up(len, INDEX_ALIGN);
	if (!growing->bytes || len > growing->size - growing->len) {
		/* The allocator moves a large block's pages, and copies none. */
		size_t size = max_u64(2 * (growing->len + len), 1 << 16);
		char *bytes = realloc(growing->bytes, size);

		if (!bytes)
			return NULL;
		growing->bytes = bytes;
		growing->size = size;
	}
	growing->len += len;
	return memset(growing->bytes + growing->len - len, 0, len);
}

void capture_release(struct capture *capture, size_t end)
{
	struct server *server = capture->job->server;

	while (capture->nr_released < end) {
		server_lock(server);
		while (capture->nr_released < end && slice_step(&server->slice))
			buffer_unref(capture_payloads(capture)[capture->nr_released++].buffer);
		server_unlock(server);
	}
}

void capture_free(struct capture *capture)
{
	if (!capture)
		return;
	capture_release(capture, capture_nr_payloads(capture));
	free(capture->index.bytes);
	free(capture->payloads.bytes);
	free(capture);
}

static bool note_tensor(struct notes *notes, struct value *value)
{
	const struct stage_tensor_record *live = &value->record;
	struct capture *capture = notes->capture;
	struct stage_tensor_record *record;
	size_t at = capture->index.len;
	struct payload *payload;

	record = growing_add(&capture->index,
			     record_head_size(live->ndim) + (value->buffer ? 0 : live->nbytes));
	if (!record)
		return false;
	*record = (struct stage_tensor_record){ live->dtype, live->ndim, live->field,
						.nbytes = live->nbytes };
	memcpy(record_shape(record), record_shape(live), live->ndim * sizeof(int64_t));
	if (!value->buffer) {
		memcpy(record_payload(record), record_payload(live), live->nbytes);
		return true;
	}
	payload = growing_add(&capture->payloads, sizeof(*payload));
	if (!payload)
		return false;
	*payload = (struct payload){ value->buffer,
				     live->segment ? notes->named->gpu : NULL,
				     live->offset,
				     live->nbytes,
				     at,
				     capture->nr_maps };
	buffer_ref(value->buffer);
	/* As after a get, whoever pops it meanwhile is told not to write to it. */
	value->unseen = false;
	return true;
}

static void note_key(struct map_walk *walk, const struct key_image *image)
{
	static const uint8_t states[] = { [ENTRY_INCOMPLETE] = PLACE_WAITING,
					  [ENTRY_READY] = PLACE_READY,
					  [ENTRY_TAKEN] = PLACE_TAKEN };
	struct notes *notes = container_of(walk, struct notes, walk);
	struct file_key *key =
		growing_add(&notes->capture->index,
			    sizeof(*key) + image->nr_places * sizeof(struct file_place));

	notes->failed |= !key;
	if (notes->failed)
		return;
	*key = (struct file_key){
		.key = image->key,
		.age = image->born ? notes->instant - min_u64(notes->instant, image->born) : 0,
		.fields = image->fields,
		.missing = image->missing,
		.flags = (image->dead ? FILE_KEY_DEAD : 0) |
			 (image->displaced ? FILE_KEY_DISPLACED : 0),
		.group = image->group,
		.nr_places = image->nr_places,
	};
	for (unsigned int i = 0; i < image->nr_places; i++)
		key_places(key)[i] =
			(struct file_place){ image->places[i].rank, image->places[i].deliveries,
					     states[image->places[i].state] };
	for_each_bit(field, image->fields)
		notes->failed |= !note_tensor(notes, to_value(image->values[field]));
	slice_spend(&notes->named->server->slice, count_bits(image->fields) / 2);
	notes->nr_keys++;
}

/* Of its device it keeps the type and the number, since another job or card may restore it. */
static bool note_description(struct growing *index, const struct description *live)
{
	const char *device = strstr(live->map.device, "/device:");
	struct description *desc = growing_add(index, description_len(live));

	if (!desc)
		return false;
	memcpy(desc, live, description_len(live));
	memset(desc->map.uuid, 0, sizeof(desc->map.uuid));
	memset(desc->map.device, 0, sizeof(desc->map.device));
	snprintf(desc->map.device, sizeof(desc->map.device), "%s", device ?: "");
	return true;
}

static bool note_head(struct growing *index, const struct named_map *named)
{
	const struct stream_image stream = map_stream_image(&named->map);
	const char *message = named->abort_message ?: "";
	struct file_map *head = growing_add(index, sizeof(*head));
	size_t message_size = strlen(message);
	char *text;

	if (!head)
		return false;
	*head = (struct file_map){
		.next_rank = { stream.next_rank[0], stream.next_rank[1] },
		.floor = { stream.floor[0], stream.floor[1] },
		.auto_key = stream.auto_key,
		.finished_writers = stream.finished_writers,
		.flags = stream.aborted ? FILE_MAP_ABORTED : 0,
		.desc_size = description_len(named->desc),
		.message_size = message_size,
	};
	text = note_description(index, named->desc) ? growing_add(index, message_size) : NULL;
	if (!text)
		return false;
	/* NOLINTNEXTLINE(bugprone-not-null-terminated-result): the file has its size instead. */
	memcpy(text, message, message_size);
	return true;
}

/* Returns WALK_DONE, WALK_SPOILT or an error. */
static int walk_keys(struct notes *notes)
{
	for (;;) {
		int ret = map_walk_slice(&notes->named->map, &notes->walk);

		if (notes->failed)
			return fail_nomem();
		if (ret != WALK_GOES_ON)
			return ret;
		ret = job_step(notes->capture->job);
		if (ret)
			return ret;
	}
}

static int forget_payloads(struct capture *capture, size_t len)
{
	int ret = 0;

	while (!ret && capture->payloads.len > len) {
		capture->payloads.len -= sizeof(struct payload);
		buffer_unref(capture_payloads(capture)[capture_nr_payloads(capture)].buffer);
		ret = job_step(capture->job);
	}
	return ret;
}

static int note_map(struct capture *capture, struct named_map *named, uint64_t instant)
{
	size_t head_at = capture->index.len, payloads_len = capture->payloads.len;
	struct notes notes;
	int ret;

	capture->nr_maps++;
	do {
		notes = (struct notes){ { note_key }, capture, named, instant };
		capture->index.len = head_at;
		ret = forget_payloads(capture, payloads_len);
		if (!ret)
			ret = note_head(&capture->index, named) ? walk_keys(&notes) : fail_nomem();
	} while (ret == WALK_SPOILT);
	if (ret < 0)
		return ret;
	((struct file_map *)(void *)(capture->index.bytes + head_at))->nr_keys = notes.nr_keys;
	capture->job->status.maps++;
	capture->job->status.keys += notes.nr_keys;
	return 0;
}

static void choose(struct choice *choice, struct named_map *named)
{
	named->refs++;
	choice->maps[choice->nr++] = named;
}

static int choose_maps(struct job *job, struct choice *choice, const char *names, size_t len)
{
	struct named_map *named;
	int ret = 0;

	for (uint64_t id = 0; !len && (named = id_table_next(&job->server->maps, &id));)
		choose(choice, named);
	for (const char *name = names; !ret && name < names + len; name += strlen(name) + 1) {
		named = maps_find(job->server, name);
		if (!named)
			return fail(-ENOENT, "there is no map \"%s\"", name);
		if (choice->nr == STAGE_MAX_MAPS)
			return fail(-E2BIG, "too many maps are named");
		choose(choice, named);
		ret = job_step(job);
	}
	return ret;
}

/* Leaves out a map that has been removed meanwhile, or is named twice. */
static int freeze(struct job *job, struct named_map **namedp)
{
	struct named_map *named = *namedp;
	int ret = job_step(job);

	if (!ret)
		ret = job_await_calm(job, named);
	if (ret)
		return ret;
	if (named->id && !named->map.frozen) {
		map_freeze(&named->map);
	} else {
		named_map_unref(named);
		*namedp = NULL;
	}
	return 0;
}

/* Small maps go first, so that they need not wait for the large ones. */
static int note_maps(struct capture *capture, struct choice *choice, uint64_t instant)
{
	int ret = 0;

	for (uint64_t most = 1 << 10; most && !ret; most <<= 6) {
		for (size_t i = 0; !ret && i < choice->nr; i++) {
			struct named_map *named = choice->maps[i];

			if (!named || named->map.entries.count > most)
				continue;
			ret = note_map(capture, named, instant);
			job_let_go(named);
			choice->maps[i] = NULL;
		}
	}
	return ret;
}

/* It is only a guess, so a failure is no error. */
static void warm_up(struct growing *growing, size_t len)
{
	growing_add(growing, len);
	growing->len = 0;
}

/* Faults in most of the notes' pages beforehand, which would otherwise keep the maps waiting. */
static void make_room(struct capture *capture, const struct choice *choice)
{
	struct server *server = capture->job->server;
	size_t index = 0, payloads = 0;

	for (size_t i = 0; i < choice->nr; i++) {
		const struct map *map = &choice->maps[i]->map;
		size_t keys = map->entries.count, tensors = keys * map->config.nr_fields;

		index += tensors * record_head_size(1) +
			 keys * (sizeof(struct file_key) +
				 (map->config.nr_groups ?: 1) * sizeof(struct file_place));
		if (map->counts.bytes <= tensors * STAGE_MAX_INLINE)
			index += map->counts.bytes;
		else
			payloads += tensors * sizeof(struct payload);
	}
	server_unlock(server);
	warm_up(&capture->index, index);
	warm_up(&capture->payloads, payloads);
	server_lock(server);
}

static int take(struct capture *capture, struct choice *choice, const char *names, size_t len)
{
	struct job *job = capture->job;
	struct server *server = job->server;
	int ret = choose_maps(job, choice, names, len);

	if (!ret)
		make_room(capture, choice);
	for (size_t i = 0; !ret && i < choice->nr; i++)
		ret = freeze(job, &choice->maps[i]);
	map_env_tick(&server->env, server_now(server));
	if (!ret)
		ret = note_maps(capture, choice, server->env.recently);
	for (size_t i = 0; i < choice->nr; i++)
		if (choice->maps[i])
			job_let_go(choice->maps[i]);
	return ret;
}

int capture_maps(struct job *job, const char *names, size_t len, struct capture **capturep)
{
	struct choice choice = { reallocarray(NULL, STAGE_MAX_MAPS, sizeof(struct named_map *)) };
	struct capture *capture = calloc(1, sizeof(*capture));
	int ret;

	if (capture && choice.maps) {
		capture->job = job;
		server_lock(job->server);
		ret = job_note(job, take(capture, &choice, names, len));
		server_unlock(job->server);
		if (ret)
			capture_free(capture);
	} else {
		free(capture);
		ret = fail_nomem();
	}
	free(choice.maps);
	*capturep = ret ? NULL : capture;
	return ret;
}
