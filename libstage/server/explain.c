/* Putting the engine's refusals into words. The map is still as it was when it refused. */
#include <inttypes.h>
#include <stdio.h>

#include "server/maps.h"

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

static const char *why_read_waits(char *reason, const struct named_map *named,
				  const struct map_request *read, const struct map_entry *entry)
{
	if (read->any_key)
		return "timed out: no key was ready";
	if (!entry || entry->state == ENTRY_ABSENT)
		return "timed out: the key is absent";
	if (entry->state == ENTRY_LEASED)
		return "timed out: the key is leased";
	if (entry->state == ENTRY_ARRIVING)
		return "timed out: the key is still being copied";
	say_of_field(reason, named, named->map.all_fields & ~entry->fields, "was not put in time");
	return reason;
}

static const char *why_put_waits(char *reason, const struct map *map)
{
	snprintf(reason, REASON_SIZE,
		 "timed out: the map is full, with %" PRIu64 " keys (capacity %" PRIu64
		 ") and %" PRIu64 " bytes (limit %" PRIu64 ")",
		 map->counts.slots, map->config.capacity, map->counts.bytes,
		 map->config.memory_limit);
	return reason;
}

/* NULL if the message has been set already. */
static const char *find_reason(char *reason, struct request *req, int res)
{
	const struct named_map *named = req->handle->named;
	const struct map_request *map_req = &req->map;
	const struct map_entry *entry =
		map_req->any_key ? NULL : map_find(&named->map, map_req->key);
	uint64_t held = entry ? entry->fields : 0;
	bool put = map_req->op == MAP_PUT;

	switch (res) {
	case -EEXIST:
		if (!entry || entry->state != ENTRY_INCOMPLETE)
			return "the key is already complete";
		say_of_field(reason, named, map_req->fields & held, "was already put");
		return reason;
	case -ENODATA:
		say_of_field(reason, named, map_req->fields & ~held, "was already popped");
		return reason;
	case -E2BIG:
		snprintf(reason, REASON_SIZE,
			 "%" PRIu64 " bytes are past the memory limit of %" PRIu64,
			 map_req->bytes + (entry ? entry->bytes : 0),
			 named->map.config.memory_limit);
		return put ? reason : NULL;
	case -ETIMEDOUT:
		return put ? why_put_waits(reason, &named->map) :
			     why_read_waits(reason, named, map_req, entry);
	case -EOWNERDEAD:
		req->cqe.value = handle_take_death(req->handle);
		snprintf(reason, REASON_SIZE, "a watched writer, process %d, died",
			 (int)req->cqe.value);
		return reason;
	case -EPIPE:
		return "the map is finished";
	case -ENOMEM:
		return "the server is out of memory";
	default:
		return NULL;
	}
}

void explain_failure(struct request *req, int res)
{
	static const char *const verbs[] = { "put", "get", "pop", "lease" };
	const struct named_map *named = req->handle->named;
	const char *verb = verbs[req->map.op], *name = named->desc->map.name, *why;
	char reason[REASON_SIZE];

	if (res == -EIDRM) {
		explain_removed(named);
		return;
	}
	if (res == -ECONNABORTED) {
		error_set("%s", named->abort_message ?: "the map was aborted");
		return;
	}
	why = find_reason(reason, req, res);
	if (why && req->map.any_key)
		error_set("%s of the next key in map \"%s\": %s", verb, name, why);
	else if (why)
		error_set("%s of key %" PRId64 " in map \"%s\": %s", verb, req->map.key, name, why);
}
