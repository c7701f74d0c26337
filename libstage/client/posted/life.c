/* Making a handle post its puts, and losing none of them at its close or the process's exit. */
#include <stdlib.h>

#include "client/exit.h"
#include "client/interrupt.h"
#include "client/posted/window.h"
#include "client/ring/ring.h"
#include "core/clock.h"

#define WINDOW_BYTES (8 << 20)
/* The window is also at most this part of the pool. */
#define WINDOW_SHARE 8
/*
 * An idle handle keeps the buffers of puts that had not started, so those get a far smaller part.
 */
#define UNSTARTED_SHARE 256

/* The handles that exit() flushes. */
static struct list all = { &all, &all };
static pthread_mutex_t all_lock = PTHREAD_MUTEX_INITIALIZER;

/*
 * For a close or an exit, which cannot fail and so carries on after a signal. False if the server
 * is silent. It then stores the puts when it runs again, even if this process has ended by then.
 */
static bool flush_for_good(struct posted *posted)
{
	struct stage_ctx *ctx = posted->map->ctx;
	struct stage_opts opts = no_wait;
	struct interrupt_check check;
	uint64_t now = clock_now();
	int ret;

	if (!posted->ring)
		return true;
	ring_outlast_process(posted->ring);
	/* A server that has just had its peer timeout gets only the grace. */
	opts.deadline =
		now < load_relaxed(&ctx->silent_until) ? now : stage_give_up_time(ctx, &no_wait);
	check = interrupt_suspend();
	do
		ret = window_admit_all(posted, &opts);
	while (ret == -EINTR && !deadline_passed(opts.deadline));
	interrupt_resume(check);
	if (ret != -ETIMEDOUT && ret != -EINTR)
		return true;
	window_note_silence(posted);
	return false;
}

void posted_flush_all(void)
{
	struct posted *posted;

	pthread_mutex_lock(&all_lock);
	list_for_each(posted, &all, link) {
		/* An exit handler that runs after this one may put too. */
		store_relaxed(&posted->paused, true);
		flush_for_good(posted);
	}
	pthread_mutex_unlock(&all_lock);
}

static void forget_inherited(void)
{
	pthread_mutex_init(&all_lock, NULL);
	list_init(&all);
}

static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, forget_inherited);
}

int stage_post_puts(struct stage_map *map, const struct stage_opts *given)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct stage_opts opts;
	int ret = window_read_arguments(map, &opts, given, 0);
	struct stage_pool_stats pool = { sizeof(pool) };
	struct stage_ring *ring = NULL;
	struct posted *posted;

	if (ret || map->posted)
		return ret;
	if (map->group)
		return fail(-EINVAL, "only a map's plain handle can post its puts");
	if (map->ctx->features & STAGE_FEAT_POSTED)
		ret = stage_ring_new_opts(map->ctx, STAGE_MAX_POSTED, &opts, &ring);
	if (ring)
		ret = stage_next_pool(map->ctx, &(uint64_t){ 0 }, &pool);
	posted = ret < 0 ? NULL : aligned_alloc(_Alignof(struct posted), sizeof(*posted));
	if (!posted) {
		stage_ring_free(ring);
		return ret < 0 ? ret : fail_nomem();
	}
	*posted = (struct posted){ map, ring, min_u64(WINDOW_BYTES, pool.limit / WINDOW_SHARE),
				   pool.limit / UNSTARTED_SHARE, .window = STAGE_MAX_POSTED };
	list_init(&posted->errors);
	list_init(&posted->batches);
	if (ring) {
		ring->polled_ring = ring->server_ring;
		ring->server_ring = NULL;
	}
	pthread_once(&once, watch_forks);
	exit_watch();
	pthread_mutex_lock(&all_lock);
	list_add_tail(&all, &posted->link);
	pthread_mutex_unlock(&all_lock);
	map->posted = posted;
	for (uint64_t i = 0; i < map->desc.nr_groups + !!map->desc.max_deliveries; i++)
		map->views[i].posted = posted;
	return 0;
}

int stage_post_window(struct stage_map *map, unsigned int nr)
{
	if (!map || !map->posted)
		return fail(-EINVAL, "the map is NULL, or does not post its puts");
	if (!nr || nr > STAGE_MAX_POSTED)
		return fail(-EINVAL, "a window holds from 1 to %d puts (STAGE_MAX_POSTED), not %u",
			    STAGE_MAX_POSTED, nr);
	map->posted->window = nr;
	return 0;
}

/* The ring has room for these two, besides a full window. */
static void leave_to_server(struct posted *posted, const struct stage_sqe *close)
{
	const struct stage_sqe admit = { STAGE_OP_CATCH_UP, .flags = STAGE_SQE_ALL,
					 .map = posted->map->id };

	ring_queue_raw(posted->ring, &admit, NULL);
	if (close)
		ring_queue_raw(posted->ring, close, NULL);
	ring_abandon(posted->ring);
}

bool posted_close(struct posted *posted, const struct stage_sqe *close)
{
	bool answered;

	if (!posted)
		return true;
	answered = flush_for_good(posted);
	pthread_mutex_lock(&all_lock);
	list_del(&posted->link);
	pthread_mutex_unlock(&all_lock);
	if (answered)
		stage_ring_free(posted->ring);
	else
		leave_to_server(posted, close);
	window_forget_all(posted);
	free(posted);
	return answered;
}
