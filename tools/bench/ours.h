/* libstage's side of each case, with the public interface and default settings. */
#pragma once

#include <stage.h>
#include <string.h>

#include "item.h"

#define WINDOW	      256 /* requests in flight on a ring */
#define MAX_PRODUCERS 8

/* Producers hand numbered items to one consumer. */
struct stream {
	enum {
		THREADS,
		PROCESSES,
		STANDALONE
	} layout; /* the consumer hosts, unless standalone */
	enum {
		RINGS,
		RINGS_TAKING, /* each result as a tuple, where RINGS views it in place */
		BLOCKING,
		POSTED,
		BATCHES,
		IN_PLACE, /* on rings, written straight into pool buffers */
	} calls;
	size_t bytes;
	unsigned int capacity;
	unsigned int window;
	unsigned int producers; /* if given, the consumer takes whichever item is next */
	unsigned int rate;	/* if given, the items a second of blocking calls */
	uint32_t open_flags;
};

/* An item goes to a hosting process and comes back. */
struct echo {
	uint32_t open_flags;
	bool blocking;
};

/* One thread replaces random members of a standing crowd of keys, or of pops that wait for one. */
struct crowd {
	unsigned int size;
	bool of_pops;
};

/* One thread passes keys through a map that has these options, beside some that stand in it. */
struct options {
	unsigned int nr_groups; /* up to 3 */
	uint64_t ttl;
	int64_t standing;
};

/* The cases. The first four take the struct of their name. */
void run_options(const void *arg);
void run_stream(const void *arg);
void run_echo(const void *arg);
void run_crowd(const void *arg);
void run_neighbour(const void *arg); /* the flags of the large map */
void run_idle(const void *unused);
/* With NULL these two write, and otherwise they read. */
void run_snapshot(const void *restores);
void run_disk(const void *reads);

/* Hosts a server, on which another process times short deadlines. */
struct watcher *watcher_start(struct stage_ctx **ctxp);
void watcher_stop(struct watcher *watcher);
/* The worst of all watchers that have stopped. */
void report_lateness(void);

/* Ends the run with the library's message if @ret is an error. */
static inline int must(int ret)
{
	if (ret < 0)
		die(stage_last_error());
	return ret;
}

/* The same in every process of a run, provided that the first asks before it forks. */
const char *run_endpoint(void);

/* Runs `stagectl serve` at run_endpoint(). Clients wait for it to appear. */
pid_t server_start(void);
void server_stop(pid_t pid);

/* This process's anonymous and shared memory in bytes. A page that is mapped twice counts once. */
double own_memory(void);

/* Hosts at run_endpoint() if @flags has STAGE_OPEN_LISTEN, and otherwise waits to connect. */
struct stage_ctx *context_open(uint32_t flags);

/* A map of one field of bytes, otherwise as @desc says. */
struct stage_map *items_open(struct stage_ctx *ctx, const char *name, struct stage_map_desc desc);

static inline struct stage_tensor item_tensor(void *data, const int64_t *bytes)
{
	return (struct stage_tensor){ data, .shape = bytes, .ndim = 1, .dtype = STAGE_UINT8 };
}

/* One to one on 63 bits, so that keys are scattered yet never collide. */
static inline int64_t scatter(uint64_t x)
{
	x = (x * 0x9e3779b97f4a7c15) & INT64_MAX;
	x ^= x >> 31;
	x = (x * 0xbf58476d1ce4e5b9) & INT64_MAX;
	return (int64_t)(x ^ x >> 29);
}

static inline void tensor_check(const struct stage_tensor *item, size_t bytes, int64_t key)
{
	require(item->nbytes == bytes, "an item arrived with the wrong size");
	item_check(item->data, bytes, key);
}

/* Queue a put of a small item, and a pop whose item reap_small() will check. */
void queue_small_put(struct stage_ring *ring, struct stage_map *map, int64_t key);
void queue_small_pop(struct stage_ring *ring, struct stage_map *map, int64_t key,
		     const struct stage_opts *opts);

/* Submits, and sees @nr completions. Returns how many were of pops. */
unsigned int reap_small(struct stage_ring *ring, unsigned int nr);
