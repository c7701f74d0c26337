/* libstage's side of the hand-off, with the public interface and default settings. */
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench.h"

struct side {
	struct stage_ctx *ctx;
	struct stage_map *map;
	int64_t items;
};

static const int64_t item_shape[] = { ITEM_BYTES };

static struct side side_open(const char *endpoint, int64_t items)
{
	const struct stage_field field = { .dtype = STAGE_UINT8 };
	struct side side = { .items = items };

	must(stage_open(endpoint, NULL, &side.ctx));
	must(stage_map_open(side.ctx, "items",
			    STAGE_OPTS(stage_map_desc, &field, 1, .capacity = CAPACITY), NULL,
			    &side.map));
	return side;
}

static struct stage_tensor item_tensor(char *item)
{
	return (struct stage_tensor){ item, .shape = item_shape, .ndim = 1, .dtype = STAGE_UINT8 };
}

static void tensor_check(const struct stage_tensor *tensor, int64_t key)
{
	if (tensor->nbytes != ITEM_BYTES)
		die("an item arrived with the wrong size");
	item_check(tensor->data, key);
}

static void *produce_batched(void *arg)
{
	const struct side *side = arg;
	char item[ITEM_BYTES] = "";
	const struct stage_tensor tensor = item_tensor(item);
	const struct stage_cqe *cqe;
	struct stage_ring *ring;
	struct stage_sqe *sqe;

	must(stage_ring_new(side->ctx, WINDOW, &ring));
	for (int64_t sent = 0, done = 0; done < side->items;) {
		for (; sent < side->items && (sqe = stage_ring_get_sqe(ring)); sent++) {
			item_stamp(item, sent);
			must(stage_prep_put(sqe, side->map, sent, &tensor, 1, NULL));
		}
		must(stage_ring_submit_and_wait(ring, 1, 0));
		for (; (cqe = stage_ring_peek_cqe(ring)); done++) {
			must(stage_cqe_result(ring, cqe));
			stage_ring_cqe_seen(ring);
		}
	}
	stage_ring_free(ring);
	return NULL;
}

static void consume_batched(const struct side *side)
{
	const struct stage_cqe *cqe;
	struct stage_tensor tensor;
	struct stage_ring *ring;
	struct stage_sqe *sqe;

	must(stage_ring_new(side->ctx, WINDOW, &ring));
	for (int64_t asked = 0, done = 0; done < side->items;) {
		for (; asked < side->items && (sqe = stage_ring_get_sqe(ring)); asked++)
			must(stage_prep_pop(sqe, side->map, asked, NULL));
		must(stage_ring_submit_and_wait(ring, 1, 0));
		for (; (cqe = stage_ring_peek_cqe(ring)); done++) {
			must(stage_cqe_view(ring, cqe, &tensor, 1));
			tensor_check(&tensor, done);
			stage_ring_cqe_seen(ring);
		}
	}
	stage_ring_free(ring);
}

static void *produce_blocking(void *arg)
{
	const struct side *side = arg;
	char item[ITEM_BYTES] = "";
	const struct stage_tensor tensor = item_tensor(item);

	for (int64_t key = 0; key < side->items; key++) {
		item_stamp(item, key);
		must(stage_put(side->map, key, &tensor, 1, NULL));
	}
	return NULL;
}

static void consume_blocking(const struct side *side)
{
	for (int64_t key = 0; key < side->items; key++) {
		struct stage_tuple *tuple;

		must(stage_pop(side->map, key, NULL, &tuple));
		tensor_check(tuple->tensors, key);
		stage_tuple_release(tuple);
	}
}

static double between_threads(int64_t items, void *(*produce)(void *arg),
			      void (*consume)(const struct side *side))
{
	struct side side = side_open(NULL, items);
	double start = seconds_now(), seconds;
	pthread_t producer;

	if (pthread_create(&producer, NULL, produce, &side))
		die("cannot start a thread");
	consume(&side);
	pthread_join(producer, NULL);
	seconds = seconds_now() - start;
	stage_close(side.ctx);
	return seconds;
}

double batched_threads(int64_t items)
{
	return between_threads(items, produce_batched, consume_batched);
}

double blocking_threads(int64_t items)
{
	return between_threads(items, produce_blocking, consume_blocking);
}

double batched_processes(int64_t items)
{
	struct side side = side_open(NULL, items);
	double start = seconds_now(), seconds;
	pid_t producer = fork();
	int status;

	if (producer < 0)
		die("cannot start a process");
	if (!producer) {
		side = side_open(stage_endpoint(side.ctx), items);
		produce_batched(&side);
		stage_close(side.ctx);
		_exit(0);
	}
	consume_batched(&side);
	seconds = seconds_now() - start;
	if (waitpid(producer, &status, 0) < 0 || status)
		die("the producer failed");
	stage_close(side.ctx);
	return seconds;
}
