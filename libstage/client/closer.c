#include "client/closer.h"

#include <stdlib.h>

#include "client/call.h"
#include "threads/thread.h"

/* After a try for a ring that has failed at once, as for lack of descriptors. */
#define PAUSE (10 * STAGE_MSEC)

/* Returns whether that is the end of it: a ring has the close, or the server has gone. */
static bool try_to_send(const struct stage_map *map)
{
	struct call call;
	int ret = call_begin_posted(&call, map->ctx);

	if (ret)
		return ret == -ECONNRESET;
	call.sqe->map = map->id;
	prep_finish(call.sqe, STAGE_OP_CLOSE, &(struct stage_opts){ .flags = map->close_flags });
	call_end_posted(&call);
	return true;
}

/* If this gives NULL, the thread must end. */
static struct stage_map *take_next(struct stage_ctx *ctx)
{
	struct closer *closer = &ctx->closer;
	struct stage_map *map;

	pthread_mutex_lock(&ctx->lock);
	map = closer->stop ? NULL : list_first(&closer->maps, struct stage_map, link);
	if (map)
		list_del(&map->link);
	closer->running = map;
	pthread_mutex_unlock(&ctx->lock);
	return map;
}

static int must_stop(void *arg)
{
	struct stage_ctx *ctx = arg;
	bool stop;

	pthread_mutex_lock(&ctx->lock);
	stop = ctx->closer.stop;
	pthread_mutex_unlock(&ctx->lock);
	return stop;
}

static void *run(void *arg)
{
	struct stage_ctx *ctx = arg;
	struct stage_map *map;

	stage_set_interrupt_check(must_stop, ctx);
	while ((map = take_next(ctx))) {
		if (try_to_send(map)) {
			free(map);
			continue;
		}
		pthread_mutex_lock(&ctx->lock);
		list_add_head(&ctx->closer.maps, &map->link);
		pthread_mutex_unlock(&ctx->lock);
		/* One long wait, since a link keeps each request for a ring until its answer. */
		if (!must_stop(ctx) && calls_await_ring(ctx) && !must_stop(ctx))
			nanosleep(&(struct timespec){ .tv_nsec = PAUSE }, NULL);
	}
	return NULL;
}

void closer_send(struct stage_map *map)
{
	struct stage_ctx *ctx = map->ctx;
	struct closer *closer = &ctx->closer;

	if (try_to_send(map)) {
		free(map);
		return;
	}
	pthread_mutex_lock(&ctx->lock);
	list_add_tail(&closer->maps, &map->link);
	if (!closer->running) {
		if (closer->joinable)
			pthread_join(closer->thread, NULL);
		/* If this fails, the handle waits for the next thread, or the context's close. */
		closer->running = !thread_start(&closer->thread, "stage-closer", run, ctx);
		closer->joinable = closer->running;
	}
	pthread_mutex_unlock(&ctx->lock);
}

void closer_stop(struct stage_ctx *ctx)
{
	if (!ctx->closer.joinable)
		return;
	pthread_mutex_lock(&ctx->lock);
	ctx->closer.stop = true;
	pthread_mutex_unlock(&ctx->lock);
	pthread_join(ctx->closer.thread, NULL);
}

void closer_finish(struct stage_ctx *ctx)
{
	struct stage_map *map, *next;

	list_for_each_safe(map, next, &ctx->closer.maps, link) {
		const struct stage_sqe close = { STAGE_OP_CLOSE, .flags = map->close_flags,
						 .map = map->id };
		struct stage_ring *ring;

		/* The context's end is as good as a plain close. By now no ring is in use. */
		list_for_each(ring, &ctx->rings, link)
			if (!close.flags || ring_queue_raw(ring, &close, NULL))
				break;
		free(map);
	}
}
