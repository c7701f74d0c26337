/*
 * Lateness: the host fills a map with random keys, takes the first and clears it. Meanwhile
 * another process waits on a map of its own, over and over, with a deadline of a millisecond. A
 * third only sleeps for as long, which shows how late the machine itself is.
 */
#include <errno.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#include "ours.h"

#define KEYS	     10000000
#define PUTS_AT_ONCE 1024

/* Only waits that end at least a millisecond late are kept, so this is enough for minutes. */
#define MAX_DELAYS (1 << 18)

struct delay {
	uint64_t from, to;
};

/* A process that waits for one deadline after another. */
struct sleeper {
	atomic_bool stop;
	pid_t pid;
	uint64_t worst;
	size_t nr_delays;
	struct delay delays[MAX_DELAYS];
};

struct watcher {
	atomic_bool began;
	struct sleeper client, bare;
};

/* Over all the watchers of a run. */
static uint64_t worst_client, worst_bare, worst_own;

static uint64_t later(uint64_t a, uint64_t b)
{
	return a > b ? a : b;
}

static void note_end(struct sleeper *sleeper, uint64_t deadline)
{
	uint64_t now = stage_deadline(0);

	sleeper->worst = later(sleeper->worst, now - deadline);
	if (now - deadline < STAGE_MSEC)
		return;
	require(sleeper->nr_delays < MAX_DELAYS, "too many waits were late");
	sleeper->delays[sleeper->nr_delays++] = (struct delay){ deadline, now };
}

static void time_pops(struct watcher *watcher)
{
	struct stage_ctx *ctx = context_open(0);
	struct stage_map *map = items_open(ctx, "light", (struct stage_map_desc){ 0 });

	while (!watcher->client.stop) {
		uint64_t deadline = stage_deadline(STAGE_MSEC);
		struct stage_tuple *none;
		int ret = stage_pop(map, 0, STAGE_OPTS(stage_opts, .deadline = deadline), &none);

		note_end(&watcher->client, deadline);
		require(ret == -ETIMEDOUT, "a pop of an absent key did not time out");
		watcher->began = true;
	}
	stage_close(ctx);
}

static void time_sleeps(struct watcher *watcher)
{
	while (!watcher->bare.stop) {
		uint64_t deadline = stage_deadline(STAGE_MSEC);

		require(!nanosleep(&(struct timespec){ .tv_nsec = STAGE_MSEC }, NULL),
			"cannot sleep");
		if (watcher->began)
			note_end(&watcher->bare, deadline);
	}
}

static pid_t sleeper_start(struct watcher *watcher, void (*run)(struct watcher *watcher))
{
	pid_t pid = child_start();

	if (pid)
		return pid;
	run(watcher);
	_exit(0);
}

static uint64_t sleeper_stop(struct sleeper *sleeper)
{
	sleeper->stop = true;
	child_wait(sleeper->pid);
	return sleeper->worst;
}

/* The part of @delay during which the bare sleep was not late too. */
static uint64_t own_part(const struct delay *delay, const struct sleeper *bare)
{
	uint64_t own = delay->to - delay->from;

	for (const struct delay *other = bare->delays; other < bare->delays + bare->nr_delays;
	     other++) {
		uint64_t from = later(delay->from, other->from);
		uint64_t to = delay->to < other->to ? delay->to : other->to;

		own -= later(to, from) - from;
	}
	return own;
}

static void grow_and_clear(struct stage_ctx *ctx, uint32_t flags, int64_t nr_keys)
{
	struct stage_map *map = items_open(ctx, "items", (struct stage_map_desc){ .flags = flags });
	struct stage_tuple *first;
	struct stage_ring *ring;

	must(stage_ring_new(ctx, PUTS_AT_ONCE, &ring));
	for (int64_t done = 0; done < nr_keys;) {
		unsigned int nr = 0;

		for (; nr < PUTS_AT_ONCE && done < nr_keys; nr++)
			queue_small_put(ring, map, scatter(done++));
		reap_small(ring, nr);
	}
	require(stage_size(map) == nr_keys, "the map has not grown to its size");
	must(stage_popitem(map, NULL, &first));
	stage_tuple_release(first);
	must(stage_clear(map));
	require(stage_size(map) == 0, "the clear has left keys");
}

struct watcher *watcher_start(struct stage_ctx **ctxp)
{
	struct watcher *watcher = shared_alloc(sizeof(*watcher));

	run_endpoint();
	watcher->client.pid = sleeper_start(watcher, time_pops);
	watcher->bare.pid = sleeper_start(watcher, time_sleeps);
	*ctxp = context_open(STAGE_OPEN_LISTEN);
	while (!watcher->began)
		usleep(1000);
	return watcher;
}

void watcher_stop(struct watcher *watcher)
{
	worst_client = later(worst_client, sleeper_stop(&watcher->client));
	worst_bare = later(worst_bare, sleeper_stop(&watcher->bare));
	for (size_t i = 0; i < watcher->client.nr_delays; i++)
		worst_own = later(worst_own, own_part(&watcher->client.delays[i], &watcher->bare));
}

void report_lateness(void)
{
	report("worst_late_ms", (double)worst_client / STAGE_MSEC);
	report("bare_late_ms", (double)worst_bare / STAGE_MSEC);
	report("own_late_ms", (double)worst_own / STAGE_MSEC);
}

void run_neighbour(const void *arg)
{
	const uint32_t *flags = arg;
	int64_t nr_keys = items_wanted() ?: KEYS;
	struct stage_ctx *ctx;
	struct watcher *watcher = watcher_start(&ctx);

	grow_and_clear(ctx, *flags, nr_keys);
	report("items", (double)nr_keys);
	watcher_stop(watcher);
	report_lateness();
	stage_close(ctx);
}
