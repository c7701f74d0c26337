/*
 * What the network gateway asks of the server directly, for one of its proxies. Each function takes
 * the server's lock.
 */
#pragma once

#include <stage/uapi.h>

#include "core/containers/list.h"

struct conn;

/* Stands in for the doorbells of a proxy's rings, which then cost no descriptors. */
struct waker {
	void (*wake)(struct waker *waker); /* on any thread, under the server's lock */
	bool lost;			   /* atomic: the server has closed the connection */
	bool memory_freed;		   /* atomic: see server_alloc_now() */

	/* The server's own. */
	struct list memory_watch;
	uint64_t memory_wanted, freed_when_refused;
};

/* Before the proxy has a ring. NULL, before it hangs up, ends all waking. */
void server_set_waker(struct conn *conn, struct waker *waker);

/* Offers the proxy's leases again and reports its watched writers, as a death would. */
void server_report_missing(struct conn *conn);

/*
 * Gives the proxy a reference to a new buffer, and never waits. After -ENOMEM with @wanted above 0,
 * the waker is told once the pool may have that many bytes.
 */
int server_alloc_now(struct conn *conn, uint64_t size, uint64_t wanted,
		     struct stage_buffer_record *record);
/* Counts the gateway's own memory against the pool's limit, or takes it off. 0 or -ENOMEM. */
int server_charge(struct conn *conn, int64_t bytes);
uint64_t server_pool_limit(struct conn *conn);

#define DEMAND_KEYS 64

/* The reads that have parked on a map. */
struct demand {
	uint32_t
		nr_reads; /* also read without the lock. Past DEMAND_KEYS, some keys are missing. */
	int64_t keys[DEMAND_KEYS];
};

/* Collects demand, and wakes the proxy for it. All zeros watches nothing. */
struct demand_watch {
	struct list link;
	struct conn *conn;
	struct named_map *named;
	struct demand demand;
};

/* Does nothing if the handle @id is closed. */
void server_watch_demand(struct conn *conn, uint32_t id, struct demand_watch *watch);
void server_unwatch_demand(struct demand_watch *watch);
/* Moves what has been collected to @demand. */
void server_take_demand(struct demand_watch *watch, struct demand *demand);
/* Whether a parked read waits for @key or, if that is NULL, for any key. */
bool server_is_demanded(const struct demand_watch *watch, const int64_t *key);

/* Whether a put of @nr_tensors is sure to have to wait. A NULL @key lets the map pick. */
bool server_put_must_wait(struct conn *conn, uint32_t id, const int64_t *key,
			  unsigned int nr_tensors);
