/* ZeroMQ's PUSH and PULL at their defaults, over an ipc socket in the current folder. */
#include <unistd.h>
#include <zmq.h>

#include "../item.h"

#define PATH "ipc://zeromq.sock"

static int must(int ret)
{
	if (ret < 0)
		die(zmq_strerror(zmq_errno()));
	return ret;
}

static void produce(void *context)
{
	void *out = zmq_socket(context, ZMQ_PUSH);
	char item[ITEM_BYTES];
	int64_t key = 0;

	must(zmq_connect(out, PATH));
	for (bool more = true; more;) {
		more = items_make(item, 1, &key);
		must(zmq_send(out, item, sizeof(item), 0));
	}
	zmq_close(out);
}

static void receive(void *in, char *item)
{
	int ret;

	/* The end of the producer is a signal. */
	while ((ret = zmq_recv(in, item, ITEM_BYTES, 0)) < 0 && zmq_errno() == EINTR)
		;
	require(must(ret) == ITEM_BYTES, "an item arrived with the wrong size");
}

static void consume(void *context)
{
	void *in = zmq_socket(context, ZMQ_PULL);
	char item[ITEM_BYTES];
	struct meter meter;

	must(zmq_bind(in, PATH));
	receive(in, item);
	meter = meter_start();
	while (items_take(item, 1, &meter))
		receive(in, item);
	meter_report(&meter, ITEM_BYTES);
	zmq_close(in);
}

static void run_zeromq(const void *unused)
{
	pid_t child = child_start();
	void *context = zmq_ctx_new();

	(child ? consume : produce)(context);
	zmq_ctx_term(context);
	if (!child)
		_exit(0);
	child_wait(child);
}

const struct bench_case bench_cases[] = {
	{ "zeromq", run_zeromq },
	{ NULL },
};
