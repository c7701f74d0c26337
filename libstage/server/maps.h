/* The server's named maps. */
#pragma once

#include "core/description.h"
#include "server/conn/conn.h"
#include "server/sched/chore.h"

struct request;

/* How many deaths of watched writers a handle can fall behind by. */
#define REMEMBERED_DEATHS 1024

struct death {
	struct peer writer;
	uint64_t conn; /* its serial, or 0 if the writer only abandoned one handle */
};

/* The waits of a map's puts, or of its reads. */
struct waits {
	uint64_t nr_parked;
	uint64_t since; /* while any is parked, @stalled leaves out the time from here on */
	uint64_t deferred_at;
	struct stage_wait_times times;
};

/* A clear's or a removal's completion, held back until the memory of its maps is free. */
struct late_reply {
	struct request *req; /* NULL once its ring has ended */
	int res;
	unsigned int nr_maps;
};

struct named_map {
	struct map map;
	struct server *server;
	struct description *desc;
	struct gpu *gpu;      /* NULL on the CPU */
	uint64_t held_until;  /* the server's undo_rounds has reached this */
	bool fastpath;	      /* its device and its options allow the fast path */
	uint8_t quota;	      /* see quota_of_map() */
	bool may_miss;	      /* its options can leave a field of a complete key missing */
	uint32_t nr_holds;    /* batches that are partly put or returned, and can go on */
	uint32_t id;	      /* 0 once removed */
	uint32_t epoch;	      /* unique in the server, and new whenever all keys are dropped */
	uint32_t refs;	      /* one for its name, and one for each handle, copy, chore and wait */
	uint32_t entry_share; /* the size of a key's entry, over the number of fields */
	struct hash_node by_name;
	struct list handles;
	struct waits put_waits, read_waits;
	uint64_t copy_waits, copy_wait_time;
	uint64_t created;
	uint64_t cleared_at; /* the engine's clock at the last clear or reset */
	uint32_t nr_handles;
	uint32_t nr_returning; /* tuples and batches; see returns.c */
	struct list put_batches;
	struct timer timer; /* the engine's; due at 0 if it is not set */
	char *abort_message;
	struct death
		*dead_writers; /* a circular log, there once a watched handle has been opened */
	uint64_t nr_deaths;
	struct chore telling; /* its handles of those deaths */
	uint32_t nr_untold; /* that chore has yet to visit this many, from the front of @handles */
	struct chore chore;
	struct late_reply *cleared, *removed;
};

struct named_map *maps_find(struct server *server, const char *name);
/* Takes over @desc if it succeeds. */
int maps_create(struct server *server, struct description *desc, struct gpu *gpu,
		struct named_map **namedp);
/* Adds the map to *@replyp as maps_await() does, unless @replyp is NULL. */
void maps_remove(struct named_map *named, struct late_reply **replyp);
/* Removes those whose names start with @prefix, and counts them. Returns as an opcode's handler. */
int maps_remove_container(struct request *req, const char *prefix);
/* Whether @name is in a container that is partly removed. */
bool maps_removing(const struct server *server, const char *name);
void named_map_unref(struct named_map *named);

/* Turns the group of an SQE into the engine's. */
int check_group(const struct named_map *named, unsigned int given, uint8_t *group);

/* The callbacks of struct map_env. */
void maps_postpone(struct map *map);
uint64_t maps_now(struct map *map);
void maps_set_timer(struct map *map, uint64_t due);
/* Runs a map's timer. */
void maps_expire(struct timer *timer);
/* If the map has work left, makes *@replyp wait for it, in *@slot. *@replyp starts as NULL. */
void maps_await(struct named_map *named, struct late_reply **slot, struct late_reply **replyp);
/* What an opcode's handler returns for the result @res. @reply may be NULL. */
int late_reply_result(struct late_reply *reply, struct request *req, int res);

static inline struct named_map *to_named(struct map *map)
{
	return container_of(map->owner, struct named_map, map);
}

/*
 * Whether the map is part of a removal, an undoing or a batch that takes several slices. New
 * requests for it wait as for a busy map, so that they see all of that change or none.
 */
static inline bool named_map_is_held(const struct named_map *named)
{
	const struct server *server = named->server;

	return unlikely(named->held_until > server->undo_rounds || named->nr_holds) ||
	       (unlikely(server->removal) && maps_removing(server, named->desc->map.name));
}
