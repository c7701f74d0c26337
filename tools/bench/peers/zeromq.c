/* ZeroMQ's PUSH and PULL, over ipc sockets in the current folder. Each end queues the depth. */
#include <zmq.h>

#include "link.h"

const struct bench_case bench_cases[] = {
	{ "stream_64", LINK(ITEM_BYTES, 256) },
	{ NULL },
};

static void *context, *out, *in;

static int must(int ret)
{
	if (ret < 0)
		die(zmq_strerror(zmq_errno()));
	return ret;
}

void link_open(const struct link *link)
{
	static const char *const paths[] = { "ipc://zeromq-0.sock", "ipc://zeromq-1.sock" };
	const int linger = 0;

	context = zmq_ctx_new();
	out = zmq_socket(context, ZMQ_PUSH);
	in = zmq_socket(context, ZMQ_PULL);
	must(zmq_setsockopt(out, ZMQ_SNDHWM, &link->spec.depth, sizeof(link->spec.depth)));
	must(zmq_setsockopt(out, ZMQ_LINGER, &linger, sizeof(linger)));
	must(zmq_setsockopt(in, ZMQ_RCVHWM, &link->spec.depth, sizeof(link->spec.depth)));
	must(zmq_bind(in, paths[link->consumer]));
	must(zmq_connect(out, paths[!link->consumer]));
}

void link_send(struct link *link, enum link_tag tag)
{
	must(zmq_send(out, link->payloads[tag], link->spec.bytes, 0));
	link->sent++;
}

enum link_tag link_receive(struct link *link)
{
	enum link_tag tag;
	zmq_msg_t message;

	zmq_msg_init(&message);
	require((size_t)must(zmq_msg_recv(&message, in, 0)) == link->spec.bytes,
		"an item arrived with the wrong size");
	tag = link_touch(link, zmq_msg_data(&message));
	zmq_msg_close(&message);
	return tag;
}

void link_close(const struct link *link)
{
	zmq_close(out);
	zmq_close(in);
	zmq_ctx_term(context);
}
