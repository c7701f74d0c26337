/*
 * Joins the frames of three cameras by their instant. Each camera drops about one frame in ten. A
 * recorder writes a line for every instant, in order, and a slow viewer shows only the newest.
 */
#include <err.h>
#include <errno.h>
#include <pthread.h>
#include <stage.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NR_CAMERAS  3
#define NR_INSTANTS 500
#define SIDE	    64	 /* pixels */
#define PERIOD	    1000 /* microseconds between frames */

static struct stage_ctx *ctx;
static struct stage_map *frames;
static _Atomic int nr_dropped, nr_late, nr_swept;

static int must(int ret)
{
	if (ret < 0)
		errx(1, "%s", stage_last_error());
	return ret;
}

/* Waits until at most @limit puts are on their way. */
static void reap(struct stage_ring *ring, unsigned int limit)
{
	const struct stage_cqe *cqe;

	for (; stage_ring_in_flight(ring) > limit; stage_ring_cqe_seen(ring)) {
		must(stage_ring_wait_cqe(ring, 0, &cqe));
		/* Its instant has gone on without it, or has been recorded already. */
		if (cqe->res == -EEXIST || cqe->res == -ERANGE)
			nr_late++;
		else
			must(stage_cqe_result(ring, cqe));
	}
}

static void *run_camera(void *arg)
{
	const int camera = *(int *)arg;
	unsigned int seed = camera + 1;
	uint8_t pixels[SIDE][SIDE];
	const struct stage_tensor frame = { pixels, STAGE_SHAPE(SIDE, SIDE), .dtype = STAGE_UINT8 };
	struct stage_ring *ring;

	must(stage_ring_new(ctx, 8, &ring));
	for (int instant = 0; instant < NR_INSTANTS; instant++, usleep(PERIOD)) {
		if (rand_r(&seed) % 10 == 0) {
			nr_dropped++;
			continue;
		}
		memset(pixels, instant + camera, sizeof(pixels));
		must(stage_prep_put(stage_ring_get_sqe(ring), frames, instant, &frame, 1,
				    STAGE_OPTS(stage_opts, STAGE_FIELDS(camera))));
		must(stage_ring_submit(ring));
		reap(ring, 7);
	}
	reap(ring, 0);
	must(stage_finish(frames));
	return NULL;
}

static void *run_viewer(void *unused)
{
	struct stage_tuple *newest;
	int64_t next = 0;
	int ret;

	while (!(ret = stage_latest(frames, next, NULL, &newest))) {
		fprintf(stderr, "viewing %d\n", (int)newest->key);
		next = newest->key + 1;
		stage_tuple_release(newest);
		usleep(50 * PERIOD);
	}
	must(ret == -EPIPE ? 0 : ret);
	return NULL;
}

/* Prints the first pixel of each frame, or a dash for one that never came. */
static void record(int instant)
{
	struct stage_tuple *joined = NULL;
	int ret = stage_pop(frames, instant,
			    STAGE_OPTS(stage_opts, .deadline = stage_deadline(STAGE_SEC)), &joined);

	/* If every camera dropped this instant, there is no key. */
	must(ret == -ETIMEDOUT || ret == -EPIPE ? 0 : ret);
	printf("%d:", instant);
	for (int camera = 0; camera < NR_CAMERAS; camera++) {
		if (joined && !(joined->tensors[camera].flags & STAGE_TENSOR_MISSING))
			printf(" %d", *(uint8_t *)joined->tensors[camera].data);
		else
			printf(" -");
	}
	printf("\n");
	stage_tuple_release(joined);
	/* A late frame may have begun this instant anew just now. */
	nr_swept += must(stage_drop_below(frames, instant + 1));
}

int main(void)
{
	static const struct stage_field fields[NR_CAMERAS] = {
		{ .name = "left", .dtype = STAGE_UINT8 },
		{ .name = "middle", .dtype = STAGE_UINT8 },
		{ .name = "right", .dtype = STAGE_UINT8 },
	};
	const struct stage_map_desc desc = { sizeof(desc),
					     fields,
					     NR_CAMERAS,
					     .capacity = 256,
					     .writers = NR_CAMERAS,
					     .join_timeout = 50 * STAGE_MSEC };
	int cameras[NR_CAMERAS] = { 0, 1, 2 };
	pthread_t threads[NR_CAMERAS + 1];

	must(stage_open(NULL, NULL, &ctx));
	must(stage_map_open(ctx, "frames", &desc, NULL, &frames));
	for (int i = 0; i <= NR_CAMERAS; i++)
		if (pthread_create(&threads[i], NULL, i < NR_CAMERAS ? run_camera : run_viewer,
				   cameras + i))
			errx(1, "cannot start a thread");
	for (int instant = 0; instant < NR_INSTANTS; instant++)
		record(instant);
	for (int i = 0; i <= NR_CAMERAS; i++)
		pthread_join(threads[i], NULL);
	fprintf(stderr,
		"%d frames were dropped and %d came late; %d keys were swept and %d are left\n",
		nr_dropped, nr_late, nr_swept,
		(int)(stage_size(frames) + stage_incomplete_size(frames)));
	stage_close(ctx);
	return 0;
}
