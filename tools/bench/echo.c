/* Latency: a process sends a small item to the host, which answers under the same key. */
#include <errno.h>
#include <unistd.h>

#include "ours.h"

struct end {
	struct stage_ctx *ctx;
	struct stage_map *out, *in;
	struct stage_ring *ring; /* NULL for blocking calls */
	int64_t key;
};

static struct end end_open(const struct echo *echo, bool host)
{
	struct end end = { context_open(echo->open_flags | (host ? STAGE_OPEN_LISTEN : 0)) };
	const struct stage_map_desc desc = { .capacity = WINDOW };

	end.out = items_open(end.ctx, host ? "back" : "forward", desc);
	end.in = items_open(end.ctx, host ? "forward" : "back", desc);
	if (!echo->blocking)
		must(stage_ring_new(end.ctx, 2, &end.ring));
	return end;
}

static void send_item(const struct end *end, int64_t key)
{
	static const int64_t bytes = ITEM_BYTES;
	char item[ITEM_BYTES];
	const struct stage_tensor tensor = item_tensor(item, &bytes);

	item_write(item, ITEM_BYTES, key);
	must(stage_put(end->out, key, &tensor, 1, NULL));
}

static void receive_item(const struct end *end, int64_t key)
{
	struct stage_tuple *tuple;

	must(stage_pop(end->in, key, NULL, &tuple));
	tensor_check(tuple->tensors, ITEM_BYTES, key);
	stage_tuple_release(tuple);
}

static void exchange(const struct end *end, int64_t key_out, int64_t key_in)
{
	if (end->ring) {
		queue_small_put(end->ring, end->out, key_out);
		queue_small_pop(end->ring, end->in, key_in, NULL);
		reap_small(end->ring, 2);
	} else {
		send_item(end, key_out);
		receive_item(end, key_in);
	}
}

static void ping(void *arg)
{
	struct end *end = arg;

	exchange(end, end->key, end->key);
	end->key++;
}

/* Answers every item up to that of *@last_key, which is set before it is sent. */
static void answer(const struct echo *echo, const _Atomic int64_t *last_key)
{
	struct end end = end_open(echo, true);
	struct stage_tuple *none;

	receive_item(&end, 0);
	for (; end.key != *last_key; end.key++)
		exchange(&end, end.key, end.key + 1);
	send_item(&end, end.key);
	/* The server must last until the other end has its answer. */
	require(stage_popitem(end.in, NULL, &none) == -EPIPE, "an item too many arrived");
	stage_close(end.ctx);
}

void run_echo(const void *arg)
{
	_Atomic int64_t *last_key = shared_alloc(sizeof(*last_key));
	struct end end;
	pid_t host;

	*last_key = -1;
	run_endpoint();
	host = child_start();
	if (!host) {
		answer(arg, last_key);
		_exit(0);
	}
	end = end_open(arg, false);
	measure_latency(ping, &end);
	*last_key = end.key;
	ping(&end);
	/* The host may be gone before it has confirmed this. Its exit status tells. */
	stage_finish(end.out);
	stage_close(end.ctx);
	child_wait(host);
}
