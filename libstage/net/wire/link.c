#include "net/wire/link.h"

#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BEATS_PER_TIMEOUT 4
/* Spin this long after progress: more is likely within a round trip, and a sleep costs more. */
#define LINK_SPIN_TIME (50 * USEC)
/* How often a busy link polls its descriptors. */
#define LOOK_PERIOD STAGE_MSEC
/* The most frames that one link_receive() unpacks. */
#define FRAMES_PER_TURN 8

static uint64_t frame_tag(uint64_t number)
{
	return 2 * number;
}

static uint64_t payload_tag(uint64_t number)
{
	return 2 * number + 1;
}

static void on_sock(struct watch *watch)
{
	struct link *link = container_of(watch, struct link, sock_watch);

	link->sock_ready = true;
	link_wake(link);
}

void link_init(struct link *link, const struct carrier *carrier, int sock, bool is_server)
{
	memset(link, 0, sizeof(*link));
	link->carrier = carrier;
	link->control.sock = sock;
	link->control.is_server = is_server;
	link->sock_watch = (struct watch){ sock, on_sock };
	list_init(&link->inbox);
	list_init(&link->sending);
	hash_init(&link->withheld);
	list_init(&link->sent);
}

void link_fail(struct link *link, int err)
{
	struct refusal refusal;

	if (link->error || !err)
		return;
	link->error = err;
	snprintf(link->reason, sizeof(link->reason), "%s", stage_last_error());
	if (err != -ECONNRESET && !link->control.refused)
		link->carrier->tell(link, CONTROL_REFUSAL, &refusal, refusal_make(&refusal, err));
}

bool link_is_ending(struct link *link)
{
	struct pollfd sock = { link->control.sock, POLLRDHUP };

	if (!link->error && poll(&sock, 1, 0) <= 0)
		return false;
	link->sock_ready = true;
	return true;
}

bool link_has_paused(const struct link *link)
{
	return deadline_passed(link->spin_end + STAGE_MSEC);
}

static void expect_frame(struct link *link)
{
	link->incoming_transfer = (struct transfer){ link, .pending = 1 };
	link->carrier->recv(link, frame_tag(link->frames_in++), link->incoming, MAX_FRAME,
			    &link->incoming_transfer);
}

static void send_payloads(struct link *link, struct message *message)
{
	uint64_t number = message->first_payload;

	message->moving = true;
	for_each_payload(payload, message)
		if (!is_attached(payload->record->nbytes))
			link->carrier->send(link, payload_tag(number++), payload->data,
					    payload->record->nbytes, &message->transfer);
}

static void cancel_payloads(struct link *link, const struct message *message, bool sending)
{
	for (uint32_t i = 0; i < message->nr_separate; i++)
		link->carrier->cancel(link, payload_tag(message->first_payload + i), sending);
}

static void on_sent(struct transfer *transfer)
{
	struct message *message = container_of(transfer, struct message, transfer);
	struct link *link = transfer->link;

	if (message->withheld)
		hash_del(&link->withheld, &message->by_first_payload);
	list_del(&message->link);
	list_add_tail(&link->sent, &message->link);
}

/* Acts on the other end's word about withheld payloads, which may all have left by now. */
static void obey(struct link *link, const struct entry *entry)
{
	struct hash_node *node = hash_find(&link->withheld, entry->sqe.value);
	struct message *message;

	if (!node)
		return;
	message = container_of(node, struct message, by_first_payload);
	if (!message->moving && entry->type == ENTRY_SEND)
		send_payloads(link, message);
	else if (!message->moving)
		on_sent(&message->transfer);
	else if (entry->type == ENTRY_DROP && link->carrier->cancel)
		cancel_payloads(link, message, true);
}

static int take_entry(struct link *link, const struct entry *entry, const struct entry_shape *shape)
{
	struct message *message;

	if (entry->type == ENTRY_SEND || entry->type == ENTRY_DROP) {
		obey(link, entry);
		return 0;
	}
	message = message_new(entry, entry + 1, shape, shape->attached);
	if (!message)
		return fail_nomem();
	message->withheld = entry->flags & ENTRY_WITHHELD && message->nr_separate;
	message->first_payload = link->payloads_in;
	link->payloads_in += message->nr_separate;
	link->nr_unanswered -= entry->type == ENTRY_RESULT;
	list_add_tail(&link->inbox, &message->link);
	return 0;
}

static int unpack_frame(struct link *link, const char *data, size_t len)
{
	do {
		struct entry_shape shape;
		int size = entry_parse(data, len, &shape);
		int ret = size < 0 ? size : take_entry(link, (const void *)data, &shape);

		if (ret)
			return ret;
		data += size;
		len -= size;
	} while (len);
	return 0;
}

static void keep_alive(struct link *link, uint64_t now)
{
	if (now >= link->last_heard + link->peer_timeout)
		link_fail(link, fail(-ETIMEDOUT, "the %s has been silent for %" PRIu64 " ms",
				     other_role(&link->control),
				     link->peer_timeout / (uint64_t)STAGE_MSEC));
	if (link->error || now < link->next_beat)
		return;
	link->next_beat = now + link->beat_interval;
	link->carrier->tell(link, CONTROL_BEAT, &link->frames_out, sizeof(link->frames_out));
}

/* Lists @message as sending until its @nr sends have ended. */
static void begin_sending(struct link *link, struct message *message, unsigned int nr)
{
	message->transfer = (struct transfer){ link, .pending = nr, .done = on_sent };
	list_add_tail(nr ? &link->sending : &link->sent, &message->link);
}

static void send_frame(struct link *link)
{
	struct message *frame = link->outgoing;

	if (!frame)
		return;
	link->outgoing = NULL;
	link->spin_end = clock_now() + link->spin_time;
	begin_sending(link, frame, 1);
	link->carrier->send(link, frame_tag(link->frames_out++), &frame->entry, link->outgoing_len,
			    &frame->transfer);
}

void link_receive(struct link *link)
{
	uint64_t now = clock_now();

	/*
	 * Progress may send payloads, and those must not leave before the frame that announces
	 * them.
	 */
	send_frame(link);
	/* Read before timing out, since it may be this process that has not run. */
	link->sock_ready |= now >= link->last_heard + link->peer_timeout;
	link->busy = link->carrier->progress(link);
	for (int i = 0; i < FRAMES_PER_TURN && !link->incoming_transfer.pending; i++) {
		/* A receive that failed gives an empty frame, which is refused. */
		int ret = unpack_frame(link, link->incoming, link->incoming_transfer.received);

		link_fail(link, ret);
		/* Mark the buffer as pending, so that no frame is read after a failure. */
		link->incoming_transfer.pending = 1;
		if (ret)
			break;
		expect_frame(link);
		link->busy = true;
	}
	if (link->started)
		keep_alive(link, now);
	if (link->busy)
		link->spin_end = clock_now() + link->spin_time;
	link->busy |= now < link->spin_end;
}

static void on_payloads_arrived(struct transfer *transfer)
{
	transfer->link->nr_receiving--;
}

static void send_word(struct link *link, enum entry_type type, const struct message *message)
{
	link_send(link, message_plain(&(struct entry){ type, .sqe.value = message->first_payload },
				      NULL));
}

void link_receive_payloads(struct link *link, struct message *message, bool discard)
{
	const char *attachment = (char *)&message->entry + entry_size(&message->entry);
	uint64_t number = message->first_payload;

	message->transfer =
		(struct transfer){ link, .discard = discard, .done = on_payloads_arrived };
	if (message->withheld)
		send_word(link, discard ? ENTRY_DROP : ENTRY_SEND, message);
	if (message->withheld && discard)
		return;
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
		link->carrier->recv(link, payload_tag(number++), payload->data, discard ? 0 : size,
				    &message->transfer);
		link->busy = true;
	}
}

void link_abandon_payloads(struct link *link, struct message *message)
{
	if (!link->carrier->cancel)
		return;
	message->transfer.discard = true;
	cancel_payloads(link, message, false);
	send_word(link, ENTRY_DROP, message);
}

bool link_payloads_arrived(struct link *link, struct message *message)
{
	const struct transfer *transfer = &message->transfer;

	if (transfer->pending)
		return false;
	if (transfer->discard || transfer->received == message->separate_bytes)
		return true;
	link_fail(link, fail(-EPROTO, "a payload is shorter than its tensor"));
	return false;
}

void link_flush(struct link *link)
{
	send_frame(link);
	if (link->carrier->flush)
		link->carrier->flush(link);
}

/* Reserves @size bytes of the outgoing frame. An oversized entry gets a frame to itself. */
static char *frame_room(struct link *link, size_t size)
{
	if (link->outgoing_len + size > FRAME_SIZE)
		send_frame(link);
	if (!link->outgoing) {
		link->outgoing = message_alloc(max_u64(size, FRAME_SIZE), 0);
		link->outgoing_len = 0;
	}
	if (!link->outgoing)
		return NULL;
	link->outgoing_len += size;
	return (char *)&link->outgoing->entry + link->outgoing_len - size;
}

/* Copies @message and its attachments to the outgoing frame. False without memory. */
static bool pack(struct link *link, struct message *message)
{
	size_t size = entry_size(&message->entry);
	char *room;

	for_each_payload(payload, message) {
		uint64_t nbytes = payload->record->nbytes;

		payload->record->ref = REF_PAYLOAD;
		payload->record->offset = 0;
		size += is_attached(nbytes) ? align_up(nbytes, STAGE_ARG_ALIGN) : 0;
	}
	room = frame_room(link, size);
	if (!room)
		return false;
	room = mempcpy(room, &message->entry, entry_size(&message->entry));
	for_each_payload(payload, message) {
		uint64_t nbytes = payload->record->nbytes, padding = -nbytes % STAGE_ARG_ALIGN;

		if (is_attached(nbytes))
			room = (char *)memset(mempcpy(room, payload->data, nbytes), 0, padding) +
			       padding;
	}
	return true;
}

void link_send(struct link *link, struct message *message)
{
	if (message && message->entry.type == ENTRY_REQUEST) {
		message->withheld = message->nr_separate && link->peer_abilities & ABLE_ASK &&
				    link->nr_unanswered >= link->carrier->eager_requests;
		message->entry.flags |= message->withheld ? ENTRY_WITHHELD : 0;
		link->nr_unanswered++;
	}
	if (!message || !pack(link, message)) {
		if (message)
			begin_sending(link, message, 0);
		link_fail(link, fail_nomem());
		return;
	}
	message->first_payload = link->payloads_out;
	link->payloads_out += message->nr_separate;
	begin_sending(link, message, message->nr_separate);
	if (message->withheld)
		hash_add(&link->withheld, &message->by_first_payload, message->first_payload);
	else
		send_payloads(link, message);
}

uint64_t link_rest(struct link *link, uint64_t deadline)
{
	if (link->error || link->busy || !list_empty(&link->sent) || deadline == LOOP_NO_SLEEP ||
	    !link->carrier->arm(link))
		return LOOP_NO_SLEEP;
	return earlier_deadline(deadline,
				min_u64(link->next_beat, link->last_heard + link->peer_timeout));
}

void link_wait(struct link *link, uint64_t deadline)
{
	if (link->error || (link->busy && clock_now() < link->next_look))
		return;
	/* It fails only while the kernel is short of memory, and loses no event then. */
	loop_wait(link->loop, link_rest(link, deadline));
	link->next_look = clock_now() + LOOK_PERIOD;
}

int link_watch(struct link *link, struct loop *loop)
{
	link->loop = loop;
	return loop_add(loop, &link->sock_watch);
}

int link_authenticate(struct link *link, const struct credentials *credentials,
		      const struct wait_limits *limits)
{
	link->peer_timeout = credentials->peer_timeout;
	return link->carrier->authenticate(link, credentials, limits);
}

int link_start(struct link *link, uint32_t flags, struct wait_limits limits)
{
	link->spin_time = flags & STAGE_OPEN_NO_SPIN ? 0 : LINK_SPIN_TIME;
	link->beat_interval =
		min_u64(link->peer_timeout, link->peer.peer_timeout) / BEATS_PER_TIMEOUT;
	link->incoming = malloc(MAX_FRAME);
	if (!link->incoming)
		return fail_nomem();
	if (link->carrier->open)
		link->carrier->open(link, &limits);
	if (!link->error)
		expect_frame(link);
	if (!link->error && link->carrier->prove)
		link->carrier->prove(link, &limits);
	link->last_heard = clock_now();
	link->started = true;
	return link->error ? fail(link->error, "%s", link->reason) : 0;
}

void link_close(struct link *link)
{
	struct message *message;

	loop_del(link->loop, &link->sock_watch);
	socket_close(link->control.sock);
	link->carrier->close(link);
	while ((message = message_pop(&link->sending)))
		list_add_tail(&link->sent, &message->link);
	hash_destroy(&link->withheld);
	messages_free(&link->inbox);
	free(link->outgoing);
	free(link->incoming);
}
