/*
 * The carrier of tls://. All of a link travels on its one socket, as a stream of pieces.
 *
 * A piece is a control message, or up to TLS_MAX_WRITE bytes of a frame or a payload. Heartbeats,
 * frames and small payloads go out between the pieces of a large payload. A request's payloads are
 * always withheld until the gateway has a buffer for them, so the reader never has to stop.
 */
#include <stdlib.h>
#include <string.h>

#include "net/tls/tls.h"
#include "net/wire/link.h"

/* The most that one turn reads or writes, so that links that share a thread take turns. */
#define BYTES_PER_TURN (256 << 10)
/* Data leaves this much of the output buffer for a refusal. */
#define CONTROL_ROOM 1024

struct piece {
	struct control_head head;
	uint64_t tag; /* of CONTROL_MORE and CONTROL_LAST */
};

/* One send or receive. */
struct part {
	struct hash_node by_tag;
	struct list queued; /* if it is a send */
	char *data;
	size_t size, done;
	struct transfer *transfer;
};

/* A frame goes before any payload that it announces. */
enum priority {
	FRAMES,
	SMALL_PAYLOADS,
	LARGE_PAYLOADS,
	NR_PRIORITIES
};

struct stream {
	struct tls tls;
	bool heard;   /* the other end has begun to speak TLS */
	bool secured; /* the handshake is over */
	bool greeted; /* the other end's hello has been read */

	struct hash sends, receives;
	struct list queues[NR_PRIORITIES];

	struct piece piece;   /* the one being read */
	size_t got;	      /* of that piece, with its head */
	struct part *reading; /* its receive, or NULL if it is unwanted */
};

static struct stream *stream_of(const struct link *link)
{
	return link->channel;
}

static struct part *part_new(struct link *link, struct hash *hash, uint64_t tag, const void *data,
			     size_t size, struct transfer *transfer)
{
	struct part *part = malloc(sizeof(*part));

	if (!part) {
		link_fail(link, fail_nomem());
		transfer_end_part(transfer);
		return NULL;
	}
	*part = (struct part){ .data = (char *)data, .size = size, .transfer = transfer };
	list_init(&part->queued);
	hash_add(hash, &part->by_tag, tag);
	return part;
}

static struct part *part_find(const struct hash *hash, uint64_t tag)
{
	struct hash_node *node = hash_find(hash, tag);

	return node ? container_of(node, struct part, by_tag) : NULL;
}

static void part_end(struct hash *hash, struct part *part)
{
	struct transfer *transfer = part->transfer;

	hash_del(hash, &part->by_tag);
	list_del(&part->queued);
	free(part);
	transfer_end_part(transfer);
}

static void stream_send(struct link *link, uint64_t tag, const void *data, size_t size,
			struct transfer *transfer)
{
	struct stream *stream = stream_of(link);
	struct part *part = part_new(link, &stream->sends, tag, data, size, transfer);
	enum priority priority = size <= TLS_MAX_WRITE ? SMALL_PAYLOADS : LARGE_PAYLOADS;

	if (part)
		list_add_tail(&stream->queues[tag % 2 ? priority : FRAMES], &part->queued);
}

static void stream_recv(struct link *link, uint64_t tag, void *data, size_t size,
			struct transfer *transfer)
{
	if (transfer->discard)
		transfer_end_part(transfer);
	else
		part_new(link, &stream_of(link)->receives, tag, data, size, transfer);
}

static void stream_cancel(struct link *link, uint64_t tag, bool sending)
{
	struct stream *stream = stream_of(link);
	struct hash *hash = sending ? &stream->sends : &stream->receives;
	struct part *part = part_find(hash, tag);

	if (part == stream->reading)
		stream->reading = NULL;
	if (part)
		part_end(hash, part);
}

static int write_piece(struct stream *stream, enum control_type type, uint64_t tag,
		       const void *data, size_t len)
{
	const struct piece piece = { { NET_MAGIC, NET_VERSION, type, len }, tag };
	int ret = tls_write(&stream->tls, &piece, sizeof(piece));

	return ret || !len ? ret : tls_write(&stream->tls, data, len);
}

static struct part *next_to_send(struct stream *stream)
{
	struct part *part = NULL;

	for (int i = 0; !part && i < NR_PRIORITIES; i++)
		part = list_first(&stream->queues[i], struct part, queued);
	return part;
}

/* Encrypts as many pieces as the output buffer takes. Returns their size. */
static size_t encrypt_some(struct link *link)
{
	struct stream *stream = stream_of(link);
	struct part *part;
	size_t total = 0;

	while (!link->error && (part = next_to_send(stream))) {
		size_t len = min_u64(part->size - part->done, TLS_MAX_WRITE);
		bool last = part->done + len == part->size;

		if (tls_room(&stream->tls) < sizeof(struct piece) + len + CONTROL_ROOM)
			break;
		link_fail(link, write_piece(stream, last ? CONTROL_LAST : CONTROL_MORE,
					    part->by_tag.key, part->data + part->done, len));
		part->done += len;
		total += len;
		if (last)
			part_end(&stream->sends, part);
	}
	return total;
}

static bool write_some(struct link *link)
{
	struct tls *tls = &stream_of(link)->tls;
	bool moved = tls_flush(tls);

	for (size_t total = 0, len; total < BYTES_PER_TURN && !tls_has_output(tls); total += len) {
		len = encrypt_some(link);
		if (!len)
			break;
		tls_flush(tls);
		moved = true;
	}
	return moved;
}

static void stream_flush(struct link *link)
{
	write_some(link);
}

static void stream_tell(struct link *link, enum control_type type, const void *body, size_t len)
{
	struct stream *stream = stream_of(link);

	/* A server that refuses before TLS has begun says why in the clear. */
	if (!stream || !stream->heard) {
		if (link->control.is_server)
			control_send(&link->control, type, body, len);
		return;
	}
	/* Output that waits does the work of a heartbeat. */
	if (!stream->secured || tls_room(&stream->tls) < sizeof(struct piece) + len ||
	    (type == CONTROL_BEAT && tls_has_output(&stream->tls)))
		return;
	link_fail(link, write_piece(stream, type, 0, body, len));
	tls_flush(&stream->tls);
}

static bool is_data(const struct stream *stream)
{
	uint32_t type = stream->piece.head.type;

	return stream->greeted && (type == CONTROL_MORE || type == CONTROL_LAST);
}

static int begin_piece(struct link *link)
{
	struct stream *stream = stream_of(link);
	const struct piece *piece = &stream->piece;
	struct part *part;

	if (!is_data(stream)) {
		link->control.head = piece->head;
		return control_check(&link->control,
				     stream->greeted ? CONTROL_BEAT : CONTROL_HELLO);
	}
	/* A tag that has no receive belongs to a payload that was given up on its way. */
	part = part_find(&stream->receives, piece->tag);
	if (piece->head.len > (part ? part->size - part->done : TLS_MAX_WRITE))
		return fail(-EPROTO, "a frame or a payload is longer than it may be");
	stream->reading = part;
	return 0;
}

/* Reads more of the current piece. Returns as tls_read(). */
static ssize_t read_more(struct link *link)
{
	struct stream *stream = stream_of(link);
	struct part *part = stream->reading;
	size_t at = stream->got - sizeof(stream->piece), left = stream->piece.head.len - at;
	ssize_t got;

	if (stream->got < sizeof(stream->piece))
		return tls_read(&stream->tls, (char *)&stream->piece + stream->got,
				sizeof(stream->piece) - stream->got);
	if (!is_data(stream))
		return tls_read(&stream->tls, link->control.body + at, left);
	if (!part)
		return tls_read(&stream->tls, link->control.body, min_u64(left, CONTROL_MAX_BODY));
	got = tls_read(&stream->tls, part->data + part->done, left);
	part->done += got > 0 ? got : 0;
	return got;
}

/* Returns 1 if the link's owner must act before more is read, 0 if not, or an error. */
static int end_piece(struct link *link)
{
	struct stream *stream = stream_of(link);
	const struct piece *piece = &stream->piece;
	struct part *part = stream->reading;

	stream->got = 0;
	stream->reading = NULL;
	if (piece->head.type == CONTROL_REFUSAL)
		return control_refusal(&link->control);
	if (piece->head.type == CONTROL_HELLO) {
		int ret = hello_read(&link->control, &link->peer);

		stream->greeted = !ret;
		return ret ? ret : 1;
	}
	if (!part || piece->head.type != CONTROL_LAST)
		return 0;
	part->transfer->received += part->done;
	part_end(&stream->receives, part);
	/* The payloads that follow a frame need their receives first. */
	return piece->tag % 2 == 0;
}

/* Returns how many bytes it read, or an error. */
static ssize_t read_some(struct link *link)
{
	struct stream *stream = stream_of(link);
	ssize_t total = 0;
	int ret = 0;

	while (!ret && total < BYTES_PER_TURN) {
		ssize_t got = read_more(link);

		if (got <= 0)
			return got ? got : total;
		total += got;
		stream->got += got;
		if (stream->got == sizeof(stream->piece))
			ret = begin_piece(link);
		if (!ret && stream->got == sizeof(stream->piece) + stream->piece.head.len)
			ret = end_piece(link);
	}
	return ret < 0 ? ret : total;
}

static bool stream_progress(struct link *link)
{
	ssize_t got = link->error ? 0 : read_some(link);

	if (got > 0)
		link->last_heard = clock_now();
	else
		link_fail(link, (int)got);
	return write_some(link) || got > 0;
}

static bool stream_arm(struct link *link)
{
	struct stream *stream = stream_of(link);
	bool blocked = tls_has_output(&stream->tls);

	if (!stream->tls.drained || (!blocked && next_to_send(stream)))
		return false;
	if (link->sock_watch.or_writable != blocked) {
		loop_del(link->loop, &link->sock_watch);
		link->sock_watch.or_writable = blocked;
		link_fail(link, loop_add(link->loop, &link->sock_watch));
	}
	return !link->error;
}

static int stream_new(struct link *link, const struct credentials *credentials)
{
	struct stream *stream = calloc(1, sizeof(*stream));
	int ret;

	if (!stream)
		return fail_nomem();
	hash_init(&stream->sends);
	hash_init(&stream->receives);
	for (int i = 0; i < NR_PRIORITIES; i++)
		list_init(&stream->queues[i]);
	link->channel = stream;
	ret = tls_open(&stream->tls, credentials, &link->control);
	if (ret || link->control.is_server)
		return ret;
	return tls_greet(&stream->tls);
}

/* Looks at the first byte, since a peer of ucx:// and a server's early refusal are in the clear. */
static int await_tls(struct link *link)
{
	const uint32_t magic = NET_MAGIC;
	char first = 0;

	if (!link->control.got &&
	    recv(link->control.sock, &first, 1, MSG_PEEK | MSG_DONTWAIT) < 0 && errno == EAGAIN)
		return -EAGAIN;
	if (!link->control.got && memcmp(&first, &magic, 1) != 0)
		return 0;
	if (link->control.is_server)
		return fail(-EPROTO, "this port speaks tls://, and the client ucx://");
	return control_poll(&link->control, CONTROL_REFUSAL);
}

static int secure(struct link *link, const struct credentials *credentials)
{
	struct stream *stream = stream_of(link);
	const struct hello hello = hello_make(credentials);
	int ret = stream->heard ? 0 : await_tls(link);

	if (ret)
		return ret;
	stream->heard = true;
	ret = tls_handshake(&stream->tls);
	if (ret)
		return ret;
	stream->secured = true;
	stream_tell(link, CONTROL_HELLO, &hello, sizeof(hello));
	return 0;
}

static int stream_authenticate(struct link *link, const struct credentials *credentials,
			       const struct wait_limits *limits)
{
	ssize_t ret = stream_of(link) ? 0 : stream_new(link, credentials);

	if (!ret && !stream_of(link)->secured)
		ret = secure(link, credentials);
	if (!ret)
		ret = read_some(link);
	if (ret < 0)
		return (int)ret;
	link->peer_abilities = OWN_ABILITIES;
	return stream_of(link)->greeted ? 0 : -EAGAIN;
}

static void free_part(struct hash_node *node, void *hash)
{
	hash_del(hash, node);
	free(container_of(node, struct part, by_tag));
}

static void stream_close(struct link *link)
{
	struct stream *stream = stream_of(link);

	if (!stream)
		return;
	hash_walk(&stream->sends, free_part, &stream->sends);
	hash_walk(&stream->receives, free_part, &stream->receives);
	hash_destroy(&stream->sends);
	hash_destroy(&stream->receives);
	tls_close(&stream->tls);
	free(stream);
}

const struct carrier tls_carrier = {
	.scheme = "tls://",
	.prepare = tls_prepare,
	.release = tls_release,
	.authenticate = stream_authenticate,
	.close = stream_close,
	.tell = stream_tell,
	.send = stream_send,
	.recv = stream_recv,
	.cancel = stream_cancel,
	.flush = stream_flush,
	.progress = stream_progress,
	.arm = stream_arm,
};
