/* The server's named maps. */
#pragma once

#include "core/description.h"
#include "server/conn/conn.h"

/* How many deaths of watched writers a handle can fall behind by. */
#define REMEMBERED_DEATHS 1024

/* The waits of a map's puts, or of its reads. */
struct waits {
	uint64_t nr_parked;
	uint64_t since; /* while any is parked, @stalled leaves out the time from here on */
	uint64_t deferred_at;
	struct stage_wait_times times;
};

struct named_map {
	struct map map;
	struct server *server;
	struct description *desc;
	struct gpu *gpu;      /* NULL on the CPU */
	bool fastpath;	      /* its device and its options allow the fast path */
	uint32_t id;	      /* 0 once removed */
	uint32_t refs;	      /* one for its name, and one for each handle and copy */
	uint32_t entry_share; /* the size of a key's entry, over the number of fields */
	struct hash_node by_name;
	struct list handles;
	struct waits put_waits, read_waits;
	uint64_t created;
	uint32_t nr_handles;
	char *abort_message;
	struct peer *dead_writers; /* a circular log, there once a watched handle has been opened */
	uint64_t nr_deaths;
	const struct conn *last_dead; /* during conn_close(), so that a process dies only once */
};

struct named_map *maps_find(struct server *server, const char *name);
/* Takes over @desc if it succeeds. */
int maps_create(struct server *server, struct description *desc, struct gpu *gpu,
		struct named_map **namedp);
void maps_remove(struct named_map *named);
/* Removes those whose names start with @prefix, and returns how many. */
int maps_remove_all(struct server *server, const char *prefix);
void named_map_unref(struct named_map *named);

static inline struct named_map *to_named(struct map *map)
{
	return container_of(map, struct named_map, map);
}
