/* Putting the engine's refusals into words. The map is still as it was when it refused. */
#include "server/op/explain.h"
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "server/op/tuple.h"

#define REASON_SIZE 256

int explain_removed(const struct named_map *named)
{
	return fail(-EIDRM, "map \"%s\" was removed", named->desc->map.name);
}

static void say_of_field(char *reason, const struct named_map *named, uint64_t fields,
			 const char *verdict)
{
	char text[FIELD_TEXT_SIZE];

	snprintf(reason, REASON_SIZE, "%s %s",
		 field_format(text, named->desc, __builtin_ctzll(fields)), verdict);
}

static int why_put_waits(const struct map *map, const struct map_request *put,
			 const struct map_entry *entry)
{
	if (map_put_lacks_slot(map, put, entry))
		return STAGE_WAIT_CAPACITY;
	return put->bytes > map_room(map) ? STAGE_WAIT_MEMORY_LIMIT : STAGE_WAIT_QUEUED;
}

static uint64_t fields_wanted(const struct map *map, unsigned int group)
{
	return group == MAP_PLAIN || group == MAP_DEAD ? map->all_fields :
							 map_group(map, group)->fields;
}

static const struct map_entry *entry_of(const struct request *req)
{
	const struct map *map = map_seen_by(&req->handle->named->map, req->map.group);

	return req->map.any_key ? NULL : map_find(map, req->map.key);
}

int explain_wait(const struct request *req, uint64_t *missing)
{
	const struct map *map = &req->handle->named->map;
	const struct map_entry *entry = entry_of(req);
	struct map_key_info key;

	*missing = 0;
	if (req->map.op == MAP_PUT)
		return why_put_waits(map, &req->map, entry);
	if (req->map.any_key)
		return map->counts.arriving ? STAGE_WAIT_COPYING : STAGE_WAIT_EMPTY;
	if (!entry || entry->state == ENTRY_ABSENT)
		return STAGE_WAIT_ABSENT;
	map_describe(map, req->map.group, entry, &key);
	*missing = fields_wanted(map, req->map.group) & ~entry->fields;
	if (*missing && entry->state == ENTRY_INCOMPLETE)
		return STAGE_WAIT_INCOMPLETE;
	*missing = 0;
	return key.lease && !entry->nr_copies ? STAGE_WAIT_LEASED : STAGE_WAIT_COPYING;
}

static const char *why_timed_out(char *reason, const struct request *req)
{
	const struct named_map *named = req->handle->named;
	const struct map *map = &named->map;
	uint64_t missing;

	switch (explain_wait(req, &missing)) {
	case STAGE_WAIT_EMPTY:
		if (req->map.op == MAP_LATEST)
			return "timed out: no key that new was ready";
		if (!is_batch_read(&req->map) || req->map.batch->min_count == 1)
			return "timed out: no key was ready";
		snprintf(reason, REASON_SIZE, "timed out: fewer than %u keys were ready",
			 req->map.batch->min_count);
		return reason;
	case STAGE_WAIT_ABSENT:
		return "timed out: the key is absent";
	case STAGE_WAIT_LEASED:
		return "timed out: the key is leased";
	case STAGE_WAIT_COPYING:
		return "timed out: the key is still being copied";
	case STAGE_WAIT_QUEUED:
		return "timed out: it was queued behind an older put";
	case STAGE_WAIT_INCOMPLETE:
		say_of_field(reason, named, missing, "was not put in time");
		return reason;
	default:
		snprintf(reason, REASON_SIZE,
			 "timed out: the map is full, with %" PRIu64 " keys (capacity %" PRIu64
			 ") and %" PRIu64 " bytes (limit %" PRIu64 ")",
			 map->counts.slots, map->config.capacity, map->counts.bytes,
			 map->config.memory_limit);
		return reason;
	}
}

/* NULL if the message has been set already. */
static const char *find_reason(char *reason, const struct request *req, int res,
			       const struct peer *dead)
{
	const struct named_map *named = req->handle->named;
	const struct map_request *map_req = &req->map;
	const struct map_entry *entry = entry_of(req);
	uint64_t held = entry ? entry->fields : 0;
	bool put = map_req->op == MAP_PUT;

	switch (res) {
	case -EEXIST:
		if (!entry || entry->state != ENTRY_INCOMPLETE)
			return "the key is already complete";
		say_of_field(reason, named, map_req->fields & held, "was already put");
		return reason;
	case MAP_STALE:
		snprintf(reason, REASON_SIZE,
			 "the key is stale: all below %" PRId64 " were dropped",
			 map_seen_by(&named->map, map_req->group)->floor);
		return reason;
	case -ENODATA:
		if (map_req->group != MAP_PLAIN && map_req->group != MAP_DEAD)
			return "the group has already taken the key";
		if (!entry)
			return "a field of the key was already popped";
		say_of_field(reason, named, map_req->fields & ~held, "was already popped");
		return reason;
	case -E2BIG:
		snprintf(reason, REASON_SIZE,
			 "%" PRIu64 " bytes are past the memory limit of %" PRIu64,
			 map_req->bytes + (entry ? entry->bytes : 0),
			 named->map.config.memory_limit);
		return put ? reason : NULL;
	case -ETIMEDOUT:
		return why_timed_out(reason, req);
	case -EOWNERDEAD:
		snprintf(reason, REASON_SIZE, "a watched writer, process %d%s%s, died", dead->pid,
			 dead->host[0] ? " on " : "", dead->host);
		return reason;
	case -EPIPE:
		return "the map is finished";
	case -ENOMEM:
		return "the server is out of memory";
	case -EAGAIN:
	case -ECANCELED:
		return NULL;
	default:
		/* A read's other errors come from its delivery, which has worded them. */
		return put ? strerror(-res) : NULL;
	}
}

static const char *which_keys(const struct map_request *req)
{
	if (is_batch_read(req))
		return "a batch";
	return req->op == MAP_LATEST ? "the latest key" : "the next key";
}

void explain_failure(const struct request *req, int res, const struct peer *dead)
{
	static const char *const verbs[NR_MAP_OPS] = { "put", "get", "pop",  "lease",
						       "get", "pop", "lease" };
	const struct named_map *named = req->handle->named;
	const char *verb = req->cqe.opcode == STAGE_OP_ACK ? "ack" : verbs[req->map.op];
	const char *name = named->desc->map.name, *why;
	char reason[REASON_SIZE];

	if (res == -EIDRM) {
		explain_removed(named);
		return;
	}
	if (res == -ECONNABORTED) {
		error_set("%s", named->abort_message ?: "the map was aborted");
		return;
	}
	why = find_reason(reason, req, res, dead);
	if (why && req->map.any_key)
		error_set("%s of %s in map \"%s\": %s", verb, which_keys(&req->map), name, why);
	else if (why)
		error_set("%s of key %" PRId64 " in map \"%s\": %s", verb, req->map.key, name, why);
}
