#include "net/wire/link.h"

#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BEATS_PER_TIMEOUT 4
/* The least time allowed for starting UCX, which is slow on a busy host. */
#define MIN_START_TIME (10 * STAGE_SEC)
/* A client gives RDMA this long to carry the first frame, and then tries TCP alone. */
#define RDMA_START_TIME (3 * STAGE_SEC)
/* Spin this long after progress: more is likely within a round trip, and a sleep costs more. */
#define LINK_SPIN_TIME (50 * USEC)
/* How often a busy link polls its descriptors. */
#define LOOK_PERIOD STAGE_MSEC
/* The most frames that one link_receive() unpacks. */
#define FRAMES_PER_TURN 8

static uint64_t frame_tag(const struct link *link, uint64_t number)
{
	return link->tag + 2 * number;
}

static uint64_t payload_tag(const struct link *link, uint64_t number)
{
	return link->tag + 2 * number + 1;
}

void link_init(struct link *link, int sock, bool is_server)
{
	memset(link, 0, sizeof(*link));
	link->control.sock = sock;
	link->control.is_server = is_server;
	list_init(&link->inbox);
	list_init(&link->sending);
	list_init(&link->sent);
}

void link_fail(struct link *link, int err)
{
	if (link->error || !err)
		return;
	link->error = err;
	snprintf(link->reason, sizeof(link->reason), "%s", stage_last_error());
	if (err != -ECONNRESET && !link->control.refused)
		control_refuse(&link->control, err);
}

static void read_control(struct link *link)
{
	int ret;

	/* Read all that is queued, within a bound: a refusal may be behind a heartbeat. */
	for (int i = 0; i < 1024 && !link->error; i++) {
		ret = control_poll(&link->control, CONTROL_BEAT);
		if (ret) {
			link_fail(link, ret == -EAGAIN ? 0 : ret);
			return;
		}
		link->last_heard = clock_now();
		if (link->control.head.len == sizeof(link->frames_announced))
			memcpy(&link->frames_announced, link->control.body,
			       sizeof(link->frames_announced));
	}
}

static void on_control(struct watch *watch)
{
	read_control(container_of(watch, struct link, control_watch));
}

static void on_channel(struct watch *watch)
{
}

static void check_channel(struct link *link)
{
	if (likely(!link->channel.failure))
		return;
	/* Prefer the reason that the other end may have sent before it hung up. */
	read_control(link);
	link_fail(link, channel_check(&link->channel));
}

static void expect_frame(struct link *link)
{
	link->incoming_transfer = (struct transfer){ .pending = 1 };
	channel_recv(&link->channel, frame_tag(link, link->frames_in++), link->incoming, MAX_FRAME,
		     &link->incoming_transfer);
}

static int unpack_frame(struct link *link, const char *data, size_t len)
{
	while (len) {
		const struct entry *entry = (const void *)data;
		struct entry_shape shape;
		struct message *message;
		int size = entry_parse(data, len, &shape);

		if (size < 0)
			return size;
		message = message_new(entry, entry + 1, &shape, shape.attached);
		if (!message)
			return fail_nomem();
		message->first_payload = link->payloads_in;
		for_each_payload(payload, message)
			link->payloads_in += !is_attached(payload->record->nbytes);
		list_add_tail(&link->inbox, &message->link);
		data += size;
		len -= size;
	}
	return 0;
}

/* Fails a link whose UCX connection has stalled, which can happen while heartbeats go on. */
static void check_flow(struct link *link, uint64_t now)
{
	bool owed = link->nr_receiving || link->frames_announced >= link->frames_in;

	if (link->busy || !owed)
		link->stalled_since = 0;
	else if (!link->stalled_since)
		link->stalled_since = now;
	else if (now - link->stalled_since >= link->peer_timeout)
		link_fail(link,
			  fail(-ETIMEDOUT,
			       "the %s lives, but what it sends over UCX has stopped arriving",
			       other_role(&link->control)));
}

void link_receive(struct link *link)
{
	uint64_t now;

	link->busy = channel_progress(&link->channel);
	for (int i = 0; i < FRAMES_PER_TURN && !link->incoming_transfer.pending; i++) {
		int ret = unpack_frame(link, link->incoming, link->incoming_transfer.received);

		link_fail(link, ret);
		/* Mark the buffer as pending, so that no frame is read after a failure. */
		link->incoming_transfer.pending = 1;
		if (ret || link->channel.failure)
			break;
		expect_frame(link);
		link->busy = true;
	}
	now = clock_now();
	check_flow(link, now);
	if (link->busy)
		link->spin_end = now + link->spin_time;
	link->busy |= now < link->spin_end;
	check_channel(link);
}

static void on_payloads_arrived(struct transfer *transfer)
{
	container_of(transfer->channel, struct link, channel)->nr_receiving--;
}

void link_receive_payloads(struct link *link, struct message *message, bool discard)
{
	const char *attachment = (char *)&message->entry + entry_size(&message->entry);
	uint64_t number = message->first_payload;

	message->transfer = (struct transfer){ .discard = discard, .done = on_payloads_arrived };
	for_each_payload(payload, message) {
		uint64_t size = payload->record->nbytes;

		if (is_attached(size)) {
			if (!discard)
				memcpy(payload->data, attachment, size);
			attachment += align_up(size, STAGE_ARG_ALIGN);
			continue;
		}
		link->nr_receiving += !message->transfer.pending++;
		/* Discard into an empty buffer. UCX then never moves a large payload. */
		channel_recv(&link->channel, payload_tag(link, number++), payload->data,
			     discard ? 0 : size, &message->transfer);
		link->busy = true;
	}
}

bool link_payloads_arrived(struct link *link, struct message *message)
{
	const struct transfer *transfer = &message->transfer;

	if (transfer->pending)
		return false;
	if (transfer->discard || transfer->received == message->separate_bytes)
		return true;
	check_channel(link);
	link_fail(link, fail(-EPROTO, "a payload is shorter than its tensor"));
	return false;
}

static void on_sent(struct transfer *transfer)
{
	struct link *link = container_of(transfer->channel, struct link, channel);
	struct message *message = container_of(transfer, struct message, transfer);

	list_del(&message->link);
	list_add_tail(&link->sent, &message->link);
}

/* Lists @message as sending until its @nr sends have ended. */
static void begin_sending(struct link *link, struct message *message, unsigned int nr)
{
	message->transfer = (struct transfer){ .pending = nr, .done = on_sent };
	list_add_tail(nr ? &link->sending : &link->sent, &message->link);
}

void link_flush(struct link *link)
{
	struct message *frame = link->outgoing;

	if (!frame)
		return;
	link->outgoing = NULL;
	link->spin_end = clock_now() + link->spin_time;
	begin_sending(link, frame, 1);
	channel_send(&link->channel, frame_tag(link, link->frames_out++), &frame->entry,
		     link->outgoing_len, &frame->transfer);
}

/* Reserves @size bytes of the outgoing frame. An oversized entry gets a frame to itself. */
static char *frame_room(struct link *link, size_t size)
{
	if (link->outgoing_len + size > EAGER_LIMIT)
		link_flush(link);
	if (!link->outgoing) {
		link->outgoing = message_alloc(max_u64(size, EAGER_LIMIT), 0);
		link->outgoing_len = 0;
	}
	if (!link->outgoing)
		return NULL;
	link->outgoing_len += size;
	return (char *)&link->outgoing->entry + link->outgoing_len - size;
}

static void pack(const struct message *message, char *room)
{
	room = mempcpy(room, &message->entry, entry_size(&message->entry));
	for_each_payload(payload, message) {
		uint64_t size = payload->record->nbytes, padding = -size % STAGE_ARG_ALIGN;

		if (is_attached(size))
			room = (char *)memset(mempcpy(room, payload->data, size), 0, padding) +
			       padding;
	}
}

void link_send(struct link *link, struct message *message)
{
	size_t size = message ? entry_size(&message->entry) : 0;
	unsigned int nr_separate = 0;
	char *room = NULL;

	if (message) {
		for_each_payload(payload, message) {
			uint64_t nbytes = payload->record->nbytes;

			payload->record->ref = REF_PAYLOAD;
			payload->record->offset = 0;
			size += is_attached(nbytes) ? align_up(nbytes, STAGE_ARG_ALIGN) : 0;
			nr_separate += !is_attached(nbytes);
		}
		room = frame_room(link, size);
		begin_sending(link, message, room ? nr_separate : 0);
	}
	if (!room) {
		link_fail(link, fail_nomem());
		return;
	}
	pack(message, room);
	for_each_payload(payload, message)
		if (!is_attached(payload->record->nbytes))
			channel_send(&link->channel, payload_tag(link, link->payloads_out++),
				     payload->data, payload->record->nbytes, &message->transfer);
}

static void keep_alive(struct link *link)
{
	uint64_t now = clock_now();

	/* Read before timing out, since it may be this process that has not run. */
	if (now >= link->last_heard + link->peer_timeout)
		read_control(link);
	if (now >= link->last_heard + link->peer_timeout)
		link_fail(link, fail(-ETIMEDOUT, "the %s has been silent for %" PRIu64 " ms",
				     other_role(&link->control),
				     link->peer_timeout / (uint64_t)STAGE_MSEC));
	if (now < link->next_beat)
		return;
	link->next_beat = now + link->beat_interval;
	/* Ignore a failure to send: the next read finds the reason. */
	control_send(&link->control, CONTROL_BEAT, &link->frames_out, sizeof(link->frames_out));
}

void link_wait(struct link *link, uint64_t deadline)
{
	if (link->error || (link->busy && clock_now() < link->next_look))
		return;
	deadline = earlier_deadline(
		deadline, min_u64(link->next_beat, link->last_heard + link->peer_timeout));
	if (link->busy || !list_empty(&link->sent) || deadline == LOOP_NO_SLEEP ||
	    !channel_arm(&link->channel))
		deadline = LOOP_NO_SLEEP;
	/* It fails only while the kernel is short of memory, and loses no event then. */
	loop_wait(link->loop, deadline);
	keep_alive(link);
	link->next_look = clock_now() + LOOK_PERIOD;
}

static int swap_addresses(struct link *link, const struct session *session,
			  const struct wait_limits *limits)
{
	unsigned char address[CONTROL_MAX_BODY];
	int ret = channel_address(&link->channel, address, sizeof(address));

	ret = ret < 0 ? ret : signed_send(&link->control, session, CONTROL_ADDRESS, address, ret);
	/* Read on after a hang-up, since the other end may have sent a reason. */
	if (ret && ret != -ECONNRESET)
		return ret;
	ret = signed_await(&link->control, session, CONTROL_ADDRESS, limits);
	return ret < 0 ? ret : channel_connect(&link->channel, link->control.body + SIGNATURE_SIZE);
}

/* Exchanges a first frame, since a firewall may pass the handshake and block UCX. */
static void exchange_ready(struct link *link, const struct wait_limits *limits)
{
	struct message *first;

	expect_frame(link);
	link_send(link, message_plain(&(struct entry){ ENTRY_READY }, NULL));
	link_flush(link);
	while (!link->error && list_empty(&link->inbox)) {
		int ret = 0;

		link_receive(link);
		if (!link->error && !link->busy && channel_arm(&link->channel))
			ret = socket_await(link->control.sock, POLLIN, link->channel.fd, limits);
		if (ret == -ETIMEDOUT || (!ret && deadline_passed(limits->deadline)))
			ret = fail(
				-ETIMEDOUT,
				"the handshake went through, but UCX did not connect in time. It needs "
				"open ports at both ends, on the first address of each interface");
		link_fail(link, ret);
		read_control(link);
	}
	first = message_pop(&link->inbox);
	if (first && first->entry.type != ENTRY_READY)
		link_fail(link, fail(-EPROTO, "the first frame is not a greeting"));
	free(first);
}

static int watch_both(struct link *link, int io)
{
	int ret = loop_new(io, &link->loop);

	link->control_watch = (struct watch){ link->control.sock, on_control };
	link->channel_watch = (struct watch){ link->channel.fd, on_channel };
	ret = ret ?: loop_add(link->loop, &link->control_watch);
	return ret ?: loop_add(link->loop, &link->channel_watch);
}

int link_start(struct link *link, const struct session *session, const struct stage_ctx *ctx,
	       struct wait_limits limits)
{
	int ret;

	link->spin_time = ctx->flags & STAGE_OPEN_NO_SPIN ? 0 : LINK_SPIN_TIME;
	link->tag = session_tag(session);
	link->peer_timeout = session->peer_timeout;
	link->beat_interval =
		min_u64(session->peer_timeout, session->peer.peer_timeout) / BEATS_PER_TIMEOUT;
	limits.deadline = earlier_deadline(
		limits.deadline, stage_deadline(max_u64(link->peer_timeout, MIN_START_TIME)));
	link->incoming = malloc(MAX_FRAME);
	if (session->peer_abilities & ABLE_IPV6 && socket_is_ipv6(link->control.sock))
		link->channel_flags |= CHANNEL_PREFER_IPV6;
	ret = link->incoming ?
		      channel_open(&link->channel, link->control.sock, link->channel_flags) :
		      fail_nomem();
	ret = ret ?: watch_both(link, ctx->io);
	link_fail(link, ret ?: swap_addresses(link, session, &limits));
	if (link->channel.may_use_rdma && !link->control.is_server)
		limits.deadline =
			earlier_deadline(limits.deadline, stage_deadline(RDMA_START_TIME));
	if (!link->error)
		exchange_ready(link, &limits);
	link->rdma_failed = link->channel.may_use_rdma && link->error && link->error != -EINTR;
	link->last_heard = clock_now();
	return link->error ? fail(link->error, "%s", link->reason) : 0;
}

void link_close(struct link *link)
{
	struct message *message;

	loop_free(link->loop);
	socket_close(link->control.sock);
	channel_cancel(&link->incoming_transfer);
	channel_close(&link->channel);
	while ((message = message_pop(&link->sending)))
		list_add_tail(&link->sent, &message->link);
	messages_free(&link->inbox);
	free(link->outgoing);
	free(link->incoming);
}
