/* The server's named maps, and its clients' handles on them. */
#ifndef SERVER_MAPS_H
#define SERVER_MAPS_H

#include "core/description.h"
#include "server/ring/ring.h"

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

struct handle {
	uint32_t id;
	bool watched;
	struct named_map *named;
	struct conn *conn;
	uint64_t deaths_reported;
	struct list link;
	struct list requests; /* parked */
};

/* maps.c */
struct named_map *maps_find(struct server *server, const char *name);
/* Takes over @desc if it succeeds. */
int maps_create(struct server *server, struct description *desc, struct gpu *gpu,
		struct named_map **namedp);
void maps_remove(struct named_map *named);
/* Removes those whose names start with @prefix, and returns how many. */
int maps_remove_all(struct server *server, const char *prefix);
void named_map_unref(struct named_map *named);

/* handle.c */
int handle_open(struct conn *conn, struct named_map *named, bool watched, struct handle **handlep);
void handle_close(struct handle *handle);
void handles_close_all(struct conn *conn, bool orderly);
/* Counts one unreported death as reported, and returns the process. */
const struct peer *handle_take_death(struct handle *handle);

/* An id's high bits are a serial number, so that a stale one does not reach another map. */
#define HANDLE_INDEX_BITS 19

static inline struct handle *handle_find(const struct conn *conn, uint32_t id)
{
	struct handle *handle = id_table_get(&conn->handles, id & low_bits(HANDLE_INDEX_BITS));

	return handle && handle->id == id ? handle : NULL;
}

static inline bool handle_has_unreported_deaths(const struct handle *handle)
{
	return handle->deaths_reported != handle->named->nr_deaths;
}

/* explain.c */
/* Why a put or a read waits, as an enum stage_wait_reason, and the fields that its key lacks. */
int explain_wait(const struct request *req, uint64_t *missing);
/* Sets the message for the engine's verdict on a put or a read. */
void explain_failure(struct request *req, int res);
int explain_removed(const struct named_map *named);

static inline struct request *to_request(struct map_request *map_req)
{
	return container_of(map_req, struct request, map);
}

static inline struct named_map *to_named(struct map *map)
{
	return container_of(map, struct named_map, map);
}

#endif
