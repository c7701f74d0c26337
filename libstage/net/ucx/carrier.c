/*
 * The carrier of ucx://. The link's TCP socket has the handshake and the heartbeats, so that an
 * unverified peer reaches none of UCX's code, and a heartbeat never queues behind a large payload.
 * Frames and payloads are tagged messages of UCX.
 */
#include <poll.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "net/ucx/channel.h"
#include "net/ucx/handshake.h"
#include "net/wire/link.h"

/* The least time allowed for starting UCX, which is slow on a busy host. */
#define MIN_START_TIME (10 * STAGE_SEC)
/* A client gives RDMA this long to carry the first frame, and then tries TCP alone. */
#define RDMA_START_TIME (3 * STAGE_SEC)
/* What a link opens between its worker's start and its first frame, with some to spare. */
#define CONNECTION_DESCRIPTORS 8

struct ucx_link {
	struct channel channel;
	struct link *link;
	struct session session; /* until the channel is open */
	uint64_t first_tag;
	struct watch watch;
	int nr_promised;	   /* descriptors */
	uint64_t frames_announced; /* by the last heartbeat */
	uint64_t stalled_since;
};

static struct ucx_link *state_of(const struct link *link)
{
	return link->channel;
}

static int ucx_prepare(struct credentials *credentials, bool is_server)
{
	const struct ucx *ucx;

	if (sodium_init() < 0)
		return fail(-EIO, "libsodium cannot start");
	/* A server loads UCX now, so that its absence fails the open and not the first link. */
	return is_server ? ucx_load(&ucx) : 0;
}

static int ucx_authenticate(struct link *link, const struct credentials *credentials,
			    const struct wait_limits *limits)
{
	struct ucx_link *state = calloc(1, sizeof(*state));
	int ret;

	if (!state)
		return fail_nomem();
	state->link = link;
	link->channel = state;
	ret = handshake(&link->control, credentials, limits, &state->session);
	link->peer = state->session.peer;
	link->peer_abilities = state->session.peer_abilities;
	return ret;
}

static void read_control(struct link *link)
{
	struct ucx_link *state = state_of(link);

	link->sock_ready = false;
	/* Read all that is queued, within a bound: a refusal may be behind a heartbeat. */
	for (int i = 0; i < 1024 && !link->error; i++) {
		int ret = control_poll(&link->control, CONTROL_BEAT);

		if (ret) {
			link_fail(link, ret == -EAGAIN ? 0 : ret);
			return;
		}
		link->last_heard = clock_now();
		if (link->control.head.len == sizeof(state->frames_announced))
			memcpy(&state->frames_announced, link->control.body,
			       sizeof(state->frames_announced));
	}
}

static void check_channel(struct link *link)
{
	const struct channel *channel = &state_of(link)->channel;

	if (likely(!channel->failure))
		return;
	/* Prefer the reason that the other end may have sent before it hung up. */
	read_control(link);
	link_fail(link, channel_check(channel));
}

/* Fails a link whose UCX connection has stalled, which can happen while heartbeats go on. */
static void check_flow(struct link *link, bool moved)
{
	struct ucx_link *state = state_of(link);
	bool owed = link->nr_receiving || state->frames_announced >= link->frames_in;

	if (moved || !owed || !link->started)
		state->stalled_since = 0;
	else if (!state->stalled_since)
		state->stalled_since = clock_now();
	else if (clock_now() - state->stalled_since >= link->peer_timeout)
		link_fail(link,
			  fail(-ETIMEDOUT,
			       "the %s lives, but what it sends over UCX has stopped arriving",
			       other_role(&link->control)));
}

static bool ucx_progress(struct link *link)
{
	bool moved = channel_progress(&state_of(link)->channel);

	if (link->sock_ready)
		read_control(link);
	check_flow(link, moved);
	check_channel(link);
	return moved;
}

static bool ucx_arm(struct link *link)
{
	return channel_arm(&state_of(link)->channel);
}

/* Ignores a failure to send: the next read finds the reason. */
static void ucx_tell(struct link *link, enum control_type type, const void *body, size_t len)
{
	control_send(&link->control, type, body, len);
}

static void ucx_send(struct link *link, uint64_t tag, const void *data, size_t size,
		     struct transfer *transfer)
{
	struct ucx_link *state = state_of(link);

	channel_send(&state->channel, state->first_tag + tag, data, size, transfer);
}

static void ucx_recv(struct link *link, uint64_t tag, void *data, size_t size,
		     struct transfer *transfer)
{
	struct ucx_link *state = state_of(link);

	channel_recv(&state->channel, state->first_tag + tag, data, size, transfer);
	check_channel(link);
}

static void on_channel(struct watch *watch)
{
	link_wake(container_of(watch, struct ucx_link, watch)->link);
}

static int swap_addresses(struct link *link, const struct wait_limits *limits)
{
	struct ucx_link *state = state_of(link);
	unsigned char address[CONTROL_MAX_BODY];
	int ret = channel_address(&state->channel, address, sizeof(address));

	if (ret >= 0)
		ret = signed_send(&link->control, &state->session, CONTROL_ADDRESS, address, ret);
	/* Read on after a hang-up, since the other end may have sent a reason. */
	if (ret && ret != -ECONNRESET)
		return ret;
	ret = signed_await(&link->control, &state->session, CONTROL_ADDRESS, limits);
	if (ret < 0)
		return ret;
	return channel_connect(&state->channel, link->control.body + SIGNATURE_SIZE);
}

static void promise_descriptors(struct ucx_link *state, int nr)
{
	descriptors_promise(nr - state->nr_promised);
	state->nr_promised = nr;
}

static void ucx_open(struct link *link, struct wait_limits *limits)
{
	struct ucx_link *state = state_of(link);
	unsigned int flags = link->tcp_only ? CHANNEL_TCP_ONLY : 0;
	int ret;

	limits->deadline = earlier_deadline(
		limits->deadline, stage_deadline(max_u64(link->peer_timeout, MIN_START_TIME)));
	if (link->peer_abilities & ABLE_IPV6 && socket_is_ipv6(link->control.sock))
		flags |= CHANNEL_PREFER_IPV6;
	state->first_tag = session_tag(&state->session);
	ret = channel_open(&state->channel, link->control.sock, flags);
	state->watch = (struct watch){ state->channel.fd, on_channel };
	if (!ret) {
		promise_descriptors(state, CONNECTION_DESCRIPTORS);
		ret = loop_add(link->loop, &state->watch);
	}
	if (!ret)
		ret = swap_addresses(link, limits);
	link_fail(link, ret);
	sodium_memzero(&state->session, sizeof(state->session));
	if (state->channel.may_use_rdma && !link->control.is_server)
		limits->deadline =
			earlier_deadline(limits->deadline, stage_deadline(RDMA_START_TIME));
	link->rdma_failed = state->channel.may_use_rdma && ret && ret != -EINTR;
}

/* Exchanges a first frame, since a firewall may pass the handshake and block UCX. */
static void ucx_prove(struct link *link, const struct wait_limits *limits)
{
	struct channel *channel = &state_of(link)->channel;
	struct message *first;

	link_send(link, message_plain(&(struct entry){ ENTRY_READY }, NULL));
	link_flush(link);
	while (!link->error && list_empty(&link->inbox)) {
		int ret = 0;

		link_receive(link);
		if (!link->error && !link->busy && channel_arm(channel))
			ret = socket_await(link->control.sock, POLLIN, channel->fd, limits);
		if (ret == -ETIMEDOUT || (!ret && deadline_passed(limits->deadline)))
			ret = fail(-ETIMEDOUT,
				   "the handshake went through, but UCX did not connect in time. "
				   "It needs open ports at both ends, on the first address of "
				   "each interface");
		link_fail(link, ret);
		read_control(link);
	}
	promise_descriptors(state_of(link), 0);
	first = message_pop(&link->inbox);
	if (first && first->entry.type != ENTRY_READY)
		link_fail(link, fail(-EPROTO, "the first frame is not a greeting"));
	free(first);
	link->rdma_failed = channel->may_use_rdma && link->error && link->error != -EINTR;
}

static void ucx_enter_link(struct link *link)
{
	ucx_enter(state_of(link)->channel.ucx);
}

static void ucx_close(struct link *link)
{
	struct ucx_link *state = state_of(link);

	if (!state)
		return;
	loop_del(link->loop, &state->watch);
	channel_cancel(&link->incoming_transfer);
	channel_close(&state->channel);
	promise_descriptors(state, 0);
	sodium_memzero(&state->session, sizeof(state->session));
	free(state);
}

const struct carrier ucx_carrier = {
	.scheme = "ucx://",
	.blocks = true,
	.keeps_order = true,
	/* Beyond this many in flight, the round trip of asking costs no throughput. */
	.eager_requests = 64,
	.prepare = ucx_prepare,
	.authenticate = ucx_authenticate,
	.open = ucx_open,
	.prove = ucx_prove,
	.enter = ucx_enter_link,
	.leave = ucx_leave,
	.close = ucx_close,
	.tell = ucx_tell,
	.send = ucx_send,
	.recv = ucx_recv,
	.progress = ucx_progress,
	.arm = ucx_arm,
};
