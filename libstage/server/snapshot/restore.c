/*
 * Restoring a snapshot. The whole file is read and checked before any map is touched. Then the maps
 * are filled while they are frozen, so that nobody sees a part of it.
 */
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/map_options.h"
#include "map/image/image.h"
#include "server/conn/memory.h"
#include "server/devices.h"
#include "server/gpu/cards.h"
#include "server/gpu/memory.h"
#include "server/op/opdef.h"
#include "server/sched/lock.h"
#include "server/snapshot/job.h"
#include "server/snapshot/parse.h"
#include "server/value.h"

/* More than a map's record, description and message, none of which count against the pool. */
#define MAX_MAP_HEAD (UINT64_C(32) << 10)

struct target {
	struct gpu *gpu;
	struct named_map *named; /* frozen, and with a reference */
	bool created;
	/* The live map may list its groups in another order. */
	uint8_t index_of_group[STAGE_MAX_GROUPS];
};

struct restore {
	struct job *job;
	struct server *server;
	struct file_header header;
	struct stream *stream;
	struct filler filler;
	char *index;
	struct parsed_index parsed;
	struct target *targets;
	struct buffer **buffers; /* one for each blob, as far as they are allocated */
	uint64_t now;
};

static int on_progress(void *arg, uint64_t done)
{
	struct job *job = arg;

	job->status.done = done;
	return job_report(job);
}

/* A server whose pool was full, or overdrawn by posted puts, has to get its state back. */
static uint64_t grace_of(const struct pool *pool)
{
	return pool->limit / 8;
}

/* Tuples that went back may have taken a server's records further, and its state is all it has. */
static uint64_t records_grace(const struct restore *restore)
{
	const struct pool *pool = &restore->server->pool;

	return restore->job->channel < 0 ? pool->limit : grace_of(pool);
}

static int read_header(struct restore *restore)
{
	struct file_header *header = &restore->header;
	uint64_t limit = restore->server->pool.limit;
	struct job *job = restore->job;
	struct stat file;
	int ret;

	if (fstat(job->file, &file) ||
	    (S_ISREG(file.st_mode) && pread(job->file, header, sizeof(*header), 0) < 0))
		return fail_errno("cannot read the file");
	if (!S_ISREG(file.st_mode))
		return fail(-EINVAL, "it is not a regular file");
	job->status.total = file.st_size;
	ret = parse_header(header, file.st_size);
	if (!ret && header->index_size > 2 * limit + header->nr_maps * MAX_MAP_HEAD)
		return fail(-ENOMEM,
			    "its index has %" PRIu64 " bytes, too many for a pool of %" PRIu64,
			    header->index_size, limit);
	return ret;
}

static int end_part(struct restore *restore, uint32_t expected, const char *part)
{
	if (stream_end_part(restore->stream) != expected)
		return fail_damaged("the checksum of its %s is wrong", part);
	return 0;
}

static int read_index(struct restore *restore)
{
	const struct file_header *header = &restore->header;
	const struct stream_config config = {
		.fd = restore->job->file,
		.io = restore->server->snapshots->io,
		.offset = sizeof(*header),
		.size = restore->job->status.total,
		.progress = on_progress,
		.arg = restore->job,
		.filler = &restore->filler,
	};
	int ret = stream_open(&config, &restore->stream);

	restore->index = malloc(header->index_size + 1);
	restore->targets = calloc(header->nr_maps + 1, sizeof(*restore->targets));
	restore->buffers = calloc(header->nr_blobs + (size_t)1, sizeof(struct buffer *));
	if (!restore->index || !restore->targets || !restore->buffers)
		return fail_nomem();
	if (!ret)
		ret = stream_add(restore->stream, restore->index, header->index_size);
	if (!ret)
		ret = end_part(restore, header->index_crc, "index");
	return ret ?: parse_index(&restore->parsed, header, restore->index);
}

static int open_card(struct job *job, struct gpu *gpu)
{
	int ret = gpu_open(gpu);

	if (ret != -EINPROGRESS)
		return ret;
	for (ret = 0; !ret && gpu->state == GPU_PENDING;)
		ret = job_pause(job);
	return ret || gpu->state == GPU_READY ? ret : fail(-ENODEV, "cannot open GPU:%d", gpu->id);
}

static int place(struct job *job, struct description *desc, struct gpu **gpup)
{
	int ret;

	while ((ret = devices_place(job->server->owner, &desc->map, gpup)) == -EINPROGRESS)
		if ((ret = job_pause(job)))
			return ret;
	if (!ret && *gpup)
		ret = open_card(job, *gpup);
	return ret ? fail(ret, "map \"%s\": %s", desc->map.name, stage_last_error()) : 0;
}

/* @live may be NULL. */
static int check_live(const struct named_map *live, const struct description *desc)
{
	if (!live)
		return 0;
	if (live->map.frozen)
		return fail_damaged("it has map \"%s\" twice", desc->map.name);
	if (!map_is_blank(&live->map))
		return fail(-EEXIST, "map \"%s\" is in use: reset or remove it first",
			    desc->map.name);
	return description_compare(live->desc, desc);
}

/* NULL for the host's memory. */
static struct gpu *gpu_of(const struct restore *restore, const struct file_blob *blob)
{
	return blob->map ? restore->targets[blob->map - 1].gpu : NULL;
}

static int allocate(struct restore *restore, const struct file_blob *blob, struct buffer **bufferp)
{
	struct gpu *gpu = gpu_of(restore, blob);
	uint64_t size = max_u64(blob->lead + blob->size, 1);
	struct server *server = restore->server;
	int ret;

	if (gpu) {
		server_unlock(server);
		ret = gpu_alloc(gpu, size, bufferp);
		server_lock(server);
		return ret;
	}
	server->pool.grace = grace_of(&server->pool);
	ret = memory_alloc(server, size, bufferp);
	server->pool.grace = 0;
	return ret;
}

/* Finds what can go wrong before the long read. */
static int make_room(struct restore *restore)
{
	const struct parsed_index *parsed = &restore->parsed;
	int ret = 0;

	for (uint32_t i = 0; !ret && i < parsed->nr_maps; i++) {
		struct description *desc = parsed->maps[i].desc;

		slice_spend(&restore->server->slice, 8);
		ret = place(restore->job, desc, &restore->targets[i].gpu);
		if (!ret)
			ret = check_live(maps_find(restore->server, desc->map.name), desc);
		if (!ret)
			ret = job_step(restore->job);
	}
	for (uint32_t i = 0; !ret && i < parsed->nr_blobs; i++) {
		ret = allocate(restore, &parsed->blobs[i], &restore->buffers[i]);
		if (ret)
			restore->buffers[i] = NULL;
		else
			ret = job_step(restore->job);
	}
	return ret;
}

/* Begins a run at the host's blob @first, and returns the number of the first blob after it. */
static uint32_t begin_run(struct restore *restore, uint32_t first)
{
	struct buffer **buffers = restore->buffers;
	uint64_t end = buffers[first]->offset;
	uint32_t i = first;

	while (i < restore->parsed.nr_blobs && !gpu_of(restore, &restore->parsed.blobs[i]) &&
	       buffers[i]->offset == end)
		end += buffers[i++]->size;
	filler_begin_run(&restore->filler, buffers[first]->offset, end);
	return i;
}

static int read_blobs(struct restore *restore)
{
	int ret = 0;

	for (uint32_t i = 0, after_run = 0; !ret && i < restore->parsed.nr_blobs; i++) {
		const struct file_blob *blob = &restore->parsed.blobs[i];
		uint64_t at = restore->buffers[i]->offset + blob->lead;
		struct gpu *gpu = gpu_of(restore, blob);

		if (!gpu && i >= after_run)
			after_run = begin_run(restore, i);
		ret = gpu ? stream_add_on_card(restore->stream, gpu->card, at, blob->size) :
			    stream_add_to_pool(restore->stream, at, blob->size);
	}
	return ret ?: end_part(restore, restore->header.blobs_crc, "tensors");
}

static int64_t first_rank(const struct file_key *key)
{
	int64_t rank = INT64_MAX;

	for (const struct file_place *at = key_places(key); at < key_places(key) + key->nr_places;
	     at++)
		if (at->state == PLACE_READY && at->rank < rank)
			rank = at->rank;
	return rank;
}

/* Parked readers get the keys in this order. Displaced tuples come last, and keep their line. */
static int by_turn(const void *left, const void *right)
{
	const struct file_key *a = *(const struct file_key *const *)left;
	const struct file_key *b = *(const struct file_key *const *)right;

	if ((a->flags ^ b->flags) & FILE_KEY_DISPLACED)
		return a->flags & FILE_KEY_DISPLACED ? 1 : -1;
	if (!(a->flags & FILE_KEY_DISPLACED) && first_rank(a) != first_rank(b))
		return first_rank(a) < first_rank(b) ? -1 : 1;
	return (a > b) - (a < b);
}

/* Gives NULL if there is no such map. */
static int find_calm(struct job *job, const char *name, struct named_map **namedp)
{
	for (;;) {
		struct named_map *named = maps_find(job->server, name);
		bool found;
		int ret;

		*namedp = named;
		if (maps_removing(job->server, name)) {
			ret = job_pause(job);
			found = false;
		} else if (named) {
			named->refs++;
			ret = job_await_calm(job, named);
			found = named->id;
			named_map_unref(named);
		} else {
			return 0;
		}
		if (ret || found)
			return ret;
	}
}

/* Finds or creates the map, and freezes it. */
static int claim(struct restore *restore, struct parsed_map *map, struct target *target)
{
	const struct stage_map_desc config = options_decode(map->desc);
	struct server *server = restore->server;
	struct named_map *named = NULL;
	int ret = job_step(restore->job);

	if (!ret)
		ret = find_calm(restore->job, map->desc->map.name, &named);
	if (!ret)
		ret = check_live(named, map->desc);
	target->created = !named;
	if (!ret && !named)
		ret = maps_create(server, map->desc, target->gpu, &named);
	if (ret)
		return ret;
	if (target->created)
		map->desc = NULL;
	for (uint64_t i = 0; i < config.nr_groups; i++)
		target->index_of_group[i] = group_find(named->map.config.groups, config.nr_groups,
						       config.groups[i].name);
	named->refs++;
	map_freeze(&named->map);
	target->named = named;
	return 0;
}

static int make_value(struct restore *restore, struct named_map *named,
		      const struct stage_tensor_record *record, struct map_value **valuep)
{
	struct value *value = value_new(restore->server, record_size(record), record->nbytes);
	struct pool *pool = &restore->server->pool;
	int ret;

	if (!value)
		return fail_nomem();
	memcpy(&value->record, record, record_size(record));
	value->record.flags = 0;
	if (record->ref) {
		value->buffer = restore->buffers[record->ref - 1];
		buffer_ref(value->buffer);
		value->unseen = record->flags & STAGE_TENSOR_COPY;
		value->record.offset += value->buffer->offset;
	}
	if (value->buffer && buffer_segment(value->buffer)) {
		value->record.segment = buffer_segment(value->buffer)->id;
		value->record.cuda_ordinal = named->gpu->ordinal;
	}
	pool->grace = records_grace(restore);
	ret = value_charge(named, value);
	pool->grace = 0;
	if (ret)
		value_free(restore->server, value);
	else
		*valuep = &value->head;
	return ret;
}

/* All but its fields and their values. */
static void describe_key(const struct restore *restore, const struct target *target,
			 const struct file_key *key, struct key_image *image)
{
	static const enum entry_state states[] = { [PLACE_WAITING] = ENTRY_INCOMPLETE,
						   [PLACE_READY] = ENTRY_READY,
						   [PLACE_TAKEN] = ENTRY_TAKEN };

	image->key = key->key;
	/* No key can be older than the clock, which starts when the machine does. */
	image->born = restore->now - min_u64(key->age, restore->now - 1);
	image->missing = key->missing;
	image->dead = key->flags & FILE_KEY_DEAD;
	image->displaced = key->flags & FILE_KEY_DISPLACED;
	image->group = key->group ? target->index_of_group[key->group - 1] + 1 : MAP_PLAIN;
	image->nr_places = key->nr_places;
	for (unsigned int i = 0; i < key->nr_places; i++) {
		const struct file_place *place = &key_places(key)[i];

		image->places[key->nr_places > 1 ? target->index_of_group[i] : 0] =
			(struct place_image){ place->rank, place->deliveries,
					      states[place->state] };
	}
}

static int load_key(struct restore *restore, const struct target *target,
		    const struct file_key *key)
{
	const struct stage_tensor_record *record = key_tensors(key);
	struct named_map *named = target->named;
	struct key_image image;
	int ret = 0;

	describe_key(restore, target, key, &image);
	image.fields = 0;
	for_each_bit(field, key->fields) {
		ret = make_value(restore, named, record, &image.values[field]);
		if (ret)
			break;
		image.fields |= BIT(field);
		record = record_next(record);
		slice_spend(&restore->server->slice, 1);
	}
	if (!ret && (ret = map_load_key(&named->map, &image)))
		ret = ret == -EEXIST ? fail_damaged("it has key %" PRId64 " twice", key->key) :
				       fail_nomem();
	if (ret)
		for_each_bit(field, image.fields)
			value_free(restore->server, to_value(image.values[field]));
	return ret;
}

static struct stream_image stream_of(const struct file_map *head)
{
	return (struct stream_image){
		.next_rank = { head->next_rank[0], head->next_rank[1] },
		.floor = { head->floor[0], head->floor[1] },
		.auto_key = head->auto_key,
		.finished_writers = head->finished_writers,
		.aborted = head->flags & FILE_MAP_ABORTED,
	};
}

static int load_keys(struct restore *restore, const struct parsed_map *map,
		     const struct target *target)
{
	const struct stream_image stream = stream_of(map->head);
	int ret = 0;

	restore->now = server_now(restore->server);
	map_env_tick(target->named->map.env, restore->now);
	map_load_ranks(&target->named->map, &stream);
	for (uint64_t i = 0; !ret && i < map->head->nr_keys; i++) {
		ret = load_key(restore, target, map->keys[i]);
		if (!ret)
			ret = job_step(restore->job);
	}
	return ret;
}

static void publish(const struct parsed_map *map, struct named_map *named)
{
	const struct stream_image stream = stream_of(map->head);

	map_load_stream(&named->map, &stream);
	/* Without memory, only that text is lost. */
	if (stream.aborted && map->head->message_size)
		named->abort_message = strndup(map->message, map->head->message_size);
	if (named->id)
		opens_wake(named);
}

static void take_back(const struct target *target)
{
	struct named_map *named = target->named;

	/* While the map is frozen this only begins, so its readers get none of the keys. */
	map_clear(&named->map);
	if (target->created && named->id)
		maps_remove(named, NULL);
}

static int fill_maps(struct restore *restore)
{
	struct parsed_index *parsed = &restore->parsed;
	struct target *targets = restore->targets;
	int ret = 0;

	for (uint32_t i = 0; !ret && i < parsed->nr_maps; i++)
		ret = claim(restore, &parsed->maps[i], &targets[i]);
	for (uint32_t i = 0; !ret && i < parsed->nr_maps; i++)
		ret = load_keys(restore, &parsed->maps[i], &targets[i]);
	return ret;
}

/* Nothing stops it from here on. */
static void finish(struct restore *restore, int ret)
{
	job_note(restore->job, ret);
	server_lock(restore->server);
	for (uint32_t i = 0; i < restore->parsed.nr_blobs && restore->buffers[i]; i++) {
		buffer_unref(restore->buffers[i]);
		job_step(restore->job);
	}
	for (uint32_t i = 0; i < restore->parsed.nr_maps && restore->targets[i].named; i++) {
		if (ret)
			take_back(&restore->targets[i]);
		else
			publish(&restore->parsed.maps[i], restore->targets[i].named);
		job_let_go(restore->targets[i].named);
		job_step(restore->job);
	}
	server_unlock(restore->server);
}

static int run_locked(struct restore *restore, int (*step)(struct restore *restore))
{
	int ret;

	server_lock(restore->server);
	ret = job_note(restore->job, step(restore));
	server_unlock(restore->server);
	return ret;
}

int restore_maps(struct job *job)
{
	struct restore restore = { job, job->server, .filler.pool = &job->server->pool };
	const struct parsed_index *parsed = &restore.parsed;
	int ret = read_header(&restore);

	if (!ret)
		ret = read_index(&restore);
	if (!ret)
		ret = run_locked(&restore, make_room);
	if (!ret)
		ret = read_blobs(&restore);
	stream_close(restore.stream);
	for (uint32_t i = 0; !ret && i < parsed->nr_maps; i++)
		qsort(parsed->maps[i].keys, parsed->maps[i].head->nr_keys,
		      sizeof(const struct file_key *), by_turn);
	if (!ret)
		ret = job_report(job);
	if (!ret)
		ret = run_locked(&restore, fill_maps);
	finish(&restore, ret);
	job->status.maps = parsed->nr_maps;
	job->status.keys = parsed->nr_keys;
	job->status.done = job->status.total;
	parsed_free(&restore.parsed);
	free(restore.buffers);
	free(restore.targets);
	free(restore.index);
	return ret;
}
