/*
 * The server's state, and the one lock that guards it.
 *
 * Whichever thread holds the lock runs the engine (see docs/internals.md). Completions are written
 * as they happen, and published and announced once, when the lock is given up.
 */
#pragma once

#include <assert.h>
#include <pthread.h>
#include <stage/device.h>

#include "core/clock.h"
#include "core/containers/id_table.h"
#include "core/containers/timers.h"
#include "core/error.h"
#include "io/wait/loop.h"
#include "io/wait/mutex.h"
#include "io/wait/spin.h"
#include "map/map.h"
#include "mem/pool.h"
#include "server/conn/turn.h"
#include "server/server.h"

struct conn;
struct gpu;
struct removal;

/* A hosting thread's batch of pops, while the other rings are served for it. See pairing.h. */
struct pairing {
	struct server_ring *reader;
	struct named_map *named; /* NULL at all other times */
	uint64_t lead;		 /* of the first pop */
	bool any_key;
};

/* Who looks at the other processes' rings. See poll.c. */
struct polling {
	struct list rings;     /* those with recent work; the others are always armed */
	unsigned int nr_rings; /* also read without the lock */
	struct server_ring *spinning_poller; /* also read without the lock */
	struct server_ring *sleeping_poller; /* its thread sleeps on poller_bell */
	bool embedded_awake;		     /* also read without the lock */
	bool standing_by;
	bool wanted;		 /* the server's thread must poll */
	bool woke_embedded;	 /* since the server's thread last polled */
	uint32_t calls_unpolled; /* since the rings were last served */
	uint64_t calls, calls_since;
	struct pairing pairing;
	uint32_t last_feeder; /* the id of the last ring that had puts for a pairing */
};

/* The most steps in a slice of work under the lock: a millisecond or so. */
#define SLICE_STEPS 2048

/* Where a popped key stood, in case the pop has to be undone. */
struct receipt {
	int64_t key, rank;
	uint32_t map, epoch; /* those of its struct named_map */
	/* As in struct map_receipt. */
	uint64_t born;
	uint32_t deliveries;
	uint8_t group;
};

struct server {
	/* Alone in their cache line, which moves with every change of holder. */
	_Alignas(64) struct mutex lock;
	uint64_t now;		 /* read at most once for each hold of the lock; 0 until then */
	struct list unpublished; /* rings */

	_Alignas(64) uint32_t embedded_calls; /* read without the lock, by those who wait for it */
	/* See offer.c. Also read without the lock. */
	_Alignas(64) struct server_ring *offered;
	pthread_t last_runner;
	uint64_t last_runner_seen;
	/* See lock.c. The flag is also read without the lock. */
	_Alignas(64) bool lock_promised;
	pthread_mutex_t gate;
	_Alignas(64) struct polling polling;
	_Alignas(64) struct slice slice;
	struct list chores, urgent_chores;
	/* See named_map_is_held(). */
	struct removal *removal; /* of a container, until its last map has gone */
	unsigned int nr_undoing; /* rings whose results a chore is undoing */
	uint64_t undo_rounds;	 /* how often that number has fallen to 0 */
	_Alignas(64) struct recycler records;
	struct map_env env;
	uint64_t wake_at; /* when the server's thread will next check the deadlines */
	bool wake_thread; /* wake the server's thread once the lock is given up */
	bool stopping;
	bool now_is_stale; /* requests have been taken off a ring since @now was read */
	pthread_t holder;  /* of the lock, if CHECK_LOCKING */

	struct list conns, broken;
	unsigned int nr_conns; /* also read without the lock */
	uint64_t last_conn_serial;
	struct list heirs;   /* of clients, past and present */
	bool left_buffers;   /* see server_left_buffers() */
	struct list adopted; /* sockets for the server's thread to take in */
	struct conn *owner;  /* of the context that started the server */
	struct id_table rings, maps;
	struct hash maps_by_name;
	struct hash open_waiters; /* by the name's hash */
	struct list memory_waiters;
	uint32_t first_epoch, last_epoch;
	bool map_has_changed; /* so the put for which one of them waits may be doomed */
	struct turn turn;
	uint64_t freed_when_served; /* pool.freed when those waiters were last tried */
	uint64_t refused, evicted, memory_refusals, sleeps;
	struct pool pool;
	struct quota *quotas;
	unsigned int nr_quotas;
	struct timers deadlines, map_timers;
	struct stage_device_name own_name;
	struct stage_device_set *devices;
	struct gpus *gpus;
	struct snapshots *snapshots;
	struct cluster_task *tasks;
	size_t nr_tasks;

	/* Constant, or used by the server's thread alone. */
	const struct op_def *op_defs; /* for the files that the opcodes' handlers call */
	struct endpoint endpoint;
	uint64_t started;
	pthread_t thread;
	bool has_thread;
	struct loop *loop;
	struct watch wakeup;
	int poller_bell[2]; /* the sleeping poller's end, and the one that all clients share */
	struct spin spin;
	uint64_t next_tick, ticks;
	uint32_t entries_unmapped; /* of the rings that this turn of the loop has closed */
	struct listener listener;
	struct watch arrivals;
	int spare_fd;
};

#define CHECK_LOCKING (HAVE_ADDRESS_SANITIZER || HAVE_THREAD_SANITIZER)

static inline void server_assert_locked(const struct server *server)
{
	assert(!CHECK_LOCKING || pthread_equal(load_relaxed(&server->holder), pthread_self()));
}

static inline uint64_t server_now(struct server *server)
{
	server_assert_locked(server);
	if (!server->now) {
		server->now = clock_now();
		map_env_tick(&server->env, server->now);
	}
	return server->now;
}

static inline void server_add_timer(struct server *server, struct timers *timers,
				    struct timer *timer)
{
	timer_add(timers, timer);
	if (timer->due < server->wake_at) {
		server->wake_at = timer->due;
		server->wake_thread = true;
	}
}
