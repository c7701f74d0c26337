/* Streams: producers put until the meter is full, and the consumer checks that all of it came. */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "ours.h"

/* With each item checked against its key, equal tallies show that none was lost or repeated. */
struct tally {
	int64_t items;
	uint64_t key_sum;
};

struct shared {
	pthread_barrier_t connected;
	struct tally sent[MAX_PRODUCERS];
	double producer_cpu; /* seconds, of a producer that keeps a rate */
};

struct side {
	const struct stream *stream;
	struct shared *shared;
	struct stage_ctx *ctx;
	struct stage_map *map;
	unsigned int producers, index;
};

static void tally_add(struct tally *tally, int64_t key)
{
	tally->items++;
	tally->key_sum += key;
}

static void side_open(struct side *side, uint32_t flags)
{
	const struct stage_map_desc desc = {
		.capacity = side->stream->capacity,
		.writers = side->producers,
	};

	side->ctx = context_open(flags | side->stream->open_flags);
	side->map = items_open(side->ctx, "items", desc);
}

static void prep_item(const struct side *side, struct stage_sqe *sqe, struct stage_tensor *tensor,
		      int64_t key)
{
	const struct stream *stream = side->stream;

	if (stream->calls == IN_PLACE) {
		must(stage_buf_alloc(side->ctx, stream->bytes, NULL, &tensor->buf));
		tensor->data = stage_buf_data(tensor->buf);
	}
	item_write(tensor->data, stream->bytes, key);
	must(stage_prep_put(sqe, side->map, key, tensor, 1, NULL));
	if (tensor->buf)
		stage_buf_release(tensor->buf);
}

static void prep_batch(const struct side *side, struct stage_sqe *sqe, struct tally *sent)
{
	char items[BATCH][ITEM_BYTES];
	const struct stage_column column = { { items, STAGE_SHAPE(BATCH, ITEM_BYTES),
					       .dtype = STAGE_UINT8 } };
	int64_t keys[BATCH];

	for (int i = 0; i < BATCH; i++) {
		keys[i] = sent->items;
		item_write(items[i], ITEM_BYTES, keys[i]);
		tally_add(sent, keys[i]);
	}
	must(stage_prep_put_batch(sqe, side->map, keys, BATCH, &column, 1, NULL, NULL));
}

static struct tally produce_on_ring(const struct side *side)
{
	const int64_t bytes = (int64_t)side->stream->bytes;
	char *item = warm_alloc(bytes);
	struct stage_tensor tensor = item_tensor(item, &bytes);
	struct tally sent = { 0 };
	int64_t key = side->index;
	const struct stage_cqe *cqe;
	struct stage_ring *ring;
	struct stage_sqe *sqe;

	must(stage_ring_new(side->ctx, side->stream->window, &ring));
	for (bool more; (more = meter_running()) || stage_ring_in_flight(ring);) {
		for (; more && (sqe = stage_ring_get_sqe(ring)); key += side->producers) {
			if (side->stream->calls == BATCHES) {
				prep_batch(side, sqe, &sent);
				continue;
			}
			prep_item(side, sqe, &tensor, key);
			tally_add(&sent, key);
			/* A large item goes at once, while it is still in the cache. */
			if (bytes > ITEM_BYTES)
				must(stage_ring_submit(ring));
		}
		must(stage_ring_submit_and_wait(ring, 1, 0));
		while ((cqe = stage_ring_peek_cqe(ring))) {
			must(stage_cqe_result(ring, cqe));
			stage_ring_cqe_seen(ring);
		}
	}
	stage_ring_free(ring);
	free(item);
	return sent;
}

static void sleep_until(uint64_t time)
{
	const struct timespec until = { (time_t)(time / STAGE_SEC), (long)(time % STAGE_SEC) };

	clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
}

static struct tally produce_by_calls(const struct side *side)
{
	const struct stream *stream = side->stream;
	const int64_t bytes = (int64_t)stream->bytes;
	const struct stage_tensor tensor = item_tensor(warm_alloc(bytes), &bytes);
	const uint64_t start = stage_deadline(0);
	const double cpu = cpu_seconds(0);
	struct tally sent = { 0 };
	struct stage_map *map = side->map;

	/* Posting is a property of a handle, which the consumer's thread should not share. */
	if (stream->calls == POSTED) {
		must(stage_map_open(side->ctx, "items", NULL, NULL, &map));
		must(stage_post_puts(map, NULL));
	}
	for (int64_t key = 0; meter_running(); key++) {
		if (stream->rate)
			sleep_until(start + key * (STAGE_SEC / stream->rate));
		item_write(tensor.data, bytes, key);
		must(stage_put(map, key, &tensor, 1, NULL));
		tally_add(&sent, key);
	}
	must(stage_flush(map, NULL));
	side->shared->producer_cpu = cpu_seconds(0) - cpu;
	free(tensor.data);
	return sent;
}

static void *produce(void *arg)
{
	const struct side *side = arg;

	pthread_barrier_wait(&side->shared->connected);
	side->shared->sent[side->index] =
		side->stream->window ? produce_on_ring(side) : produce_by_calls(side);
	must(stage_finish(side->map));
	return NULL;
}

static inline void check_result(const struct stream *stream, struct stage_ring *ring,
				const struct stage_cqe *cqe)
{
	struct stage_tensor tensor;
	struct stage_tuple *tuple;

	if (stream->calls == RINGS_TAKING) {
		must(stage_cqe_take(ring, cqe, &tuple));
		tensor_check(tuple->tensors, stream->bytes, cqe->key);
		stage_tuple_release(tuple);
	} else {
		must(stage_cqe_view(ring, cqe, &tensor, 1));
		tensor_check(&tensor, stream->bytes, cqe->key);
	}
}

static struct tally consume_on_ring(const struct side *side, struct meter *meter)
{
	const struct stream stream = *side->stream;
	struct tally received = { 0 };
	const struct stage_cqe *cqe;
	struct stage_ring *ring;
	struct stage_sqe *sqe;
	bool more = true;

	must(stage_ring_new(side->ctx, stream.window, &ring));
	for (int64_t key = 0; more || stage_ring_in_flight(ring);) {
		while (more && (sqe = stage_ring_get_sqe(ring)))
			must(stream.producers ? stage_prep_popitem(sqe, side->map, NULL) :
						stage_prep_pop(sqe, side->map, key++, NULL));
		must(stage_ring_submit_and_wait(ring, 1, 0));
		for (; (cqe = stage_ring_peek_cqe(ring)); stage_ring_cqe_seen(ring)) {
			if (cqe->res == -EPIPE) {
				more = false;
				continue;
			}
			check_result(&stream, ring, cqe);
			tally_add(&received, cqe->key);
			meter_add(meter, 1);
		}
	}
	stage_ring_free(ring);
	return received;
}

static struct tally consume_blocking(const struct side *side, struct meter *meter)
{
	struct tally received = { 0 };

	for (int64_t key = 0;; key++) {
		struct stage_tuple *tuple;
		int ret = stage_pop(side->map, key, NULL, &tuple);

		if (ret == -EPIPE)
			return received;
		must(ret);
		tensor_check(tuple->tensors, side->stream->bytes, key);
		stage_tuple_release(tuple);
		tally_add(&received, key);
		meter_add(meter, 1);
	}
}

static struct tally consume_batches(const struct side *side, struct meter *meter)
{
	const struct stage_batch_terms terms = { BATCH, BATCH };
	struct tally received = { 0 };
	struct stage_batch *batch;
	int ret;

	while ((ret = stage_pop_batch(side->map, &terms, NULL, &batch)) != -EPIPE) {
		const struct stage_tensor *rows;

		must(ret);
		rows = &batch->columns->values;
		require(rows->nbytes == (size_t)batch->nr_keys * ITEM_BYTES,
			"an item arrived with the wrong size");
		for (size_t i = 0; i < batch->nr_keys; i++) {
			item_check((char *)rows->data + i * ITEM_BYTES, ITEM_BYTES, batch->keys[i]);
			tally_add(&received, batch->keys[i]);
		}
		meter_add(meter, batch->nr_keys);
		stage_batch_release(batch);
	}
	return received;
}

static struct tally consume(const struct side *side)
{
	const struct stream *stream = side->stream;
	struct tally received;
	struct meter meter;
	double cpu;

	pthread_barrier_wait(&side->shared->connected);
	cpu = cpu_seconds(0);
	meter = meter_start();
	if (stream->calls == BATCHES)
		received = consume_batches(side, &meter);
	else
		received = (stream->window ? consume_on_ring : consume_blocking)(side, &meter);
	cpu = cpu_seconds(0) - cpu + side->shared->producer_cpu;
	if (stream->rate)
		report("cpu_us", cpu * 1e6 / (double)received.items);
	meter_report(&meter, stream->bytes);
	return received;
}

static struct tally between_threads(struct side *side)
{
	struct tally received;
	pthread_t producer;

	side_open(side, STAGE_OPEN_LISTEN);
	require(!pthread_create(&producer, NULL, produce, side), "cannot start a thread");
	received = consume(side);
	pthread_join(producer, NULL);
	stage_close(side->ctx);
	return received;
}

static pid_t producer_start(struct side side, unsigned int index)
{
	pid_t pid = child_start();

	if (pid)
		return pid;
	side.index = index;
	side_open(&side, 0);
	produce(&side);
	stage_close(side.ctx);
	_exit(0);
}

static struct tally between_processes(struct side *side)
{
	pid_t server = side->stream->layout == STANDALONE ? server_start() : 0;
	const unsigned int nr = side->producers;
	pid_t producers[MAX_PRODUCERS];
	struct tally received;

	for (unsigned int i = 0; i < nr; i++)
		producers[i] = producer_start(*side, i);
	side_open(side, server ? 0 : STAGE_OPEN_LISTEN);
	received = consume(side);
	for (unsigned int i = 0; i < nr; i++)
		child_wait(producers[i]);
	stage_close(side->ctx);
	if (server)
		server_stop(server);
	return received;
}

void run_stream(const void *arg)
{
	const struct stream *stream = arg;
	struct side side = {
		.stream = stream,
		.shared = shared_alloc(sizeof(*side.shared)),
		.producers = stream->producers ?: 1,
	};
	pthread_barrierattr_t attr;
	struct tally surplus;

	run_endpoint();
	pthread_barrierattr_init(&attr);
	pthread_barrierattr_setpshared(&attr, PTHREAD_PROCESS_SHARED);
	pthread_barrier_init(&side.shared->connected, &attr, side.producers + 1);
	surplus = stream->layout == THREADS ? between_threads(&side) : between_processes(&side);
	for (unsigned int i = 0; i < side.producers; i++) {
		surplus.items -= side.shared->sent[i].items;
		surplus.key_sum -= side.shared->sent[i].key_sum;
	}
	require(!surplus.items && !surplus.key_sum, "what arrived is not what was sent");
}
