/* The transport to a server in another process: a socket to set up, and then shared memory. */
#include <poll.h>
#include <stdlib.h>

#include "client/interrupt.h"
#include "client/ring/ring.h"
#include "core/clock.h"
#include "io/socket.h"
#include "io/ticket.h"
#include "io/wait/mutex.h"
#include "mem/pool_mapping.h"

struct socket_link {
	int sock;
	int poller_bell;
	int pool_fd;
	struct peer server;
	struct shm pool, mem;
	struct mutex lock; /* one question at a time */
	unsigned int owed; /* answers to questions that were given up */
	uint64_t nr_sent;  /* of all its questions */
};

struct question {
	uint32_t type, value;
	struct patience patience;
	const int *fds;	 /* may be NULL */
	uint64_t number; /* the link's @nr_sent, once it is sent */
};

static int send_msg(struct socket_link *link, uint32_t type, uint32_t value, const int *fds)
{
	const struct stage_msg msg = { STAGE_MAGIC, STAGE_PROTOCOL_VERSION, type, value };

	return socket_send(link->sock, &msg, sizeof(msg), fds);
}

static int await_socket(struct stage_ctx *ctx, short events, const struct question *question)
{
	struct socket_link *link = ctx->link;
	struct pollfd fds[] = { { link->sock, events }, { link->server.pidfd, POLLIN } };
	struct timespec left = time_until(question->patience.until);
	int nr = ppoll(fds, ARRAY_SIZE(fds), question->patience.until ? &left : NULL, NULL);

	if (!nr)
		return ctx_silent(ctx);
	if (nr < 0)
		return errno == EINTR && !question->patience.interruptible ?
			       0 :
			       fail_errno("cannot wait for the server");
	return fds[0].revents ? 0 : -ECONNRESET;
}

static int check_reply(struct stage_ctx *ctx, struct stage_reply *reply, int len)
{
	const char *endpoint = ctx->endpoint.text;

	if (len < (int)offsetof(struct stage_reply, pool_size) || reply->magic != STAGE_MAGIC)
		return fail(-EPROTO, "\"%s\" is not a libstage server", endpoint);
	if (reply->version != STAGE_PROTOCOL_VERSION)
		return fail(-EPROTO,
			    "the server at \"%s\" speaks protocol version %u, and this client %d",
			    endpoint, reply->version, STAGE_PROTOCOL_VERSION);
	reply->message[sizeof(reply->message) - 1] = '\0';
	if (reply->res < 0)
		return fail(reply->res, "the server at \"%s\" refused: %s", endpoint,
			    reply->message);
	return len < (int)sizeof(*reply) ? fail(-EPROTO, "the server's reply is cut short") : 0;
}

/* Returns the reply's length. */
static int receive_reply(struct stage_ctx *ctx, const struct question *question,
			 struct stage_reply *reply, int *fds)
{
	struct socket_link *link = ctx->link;
	int ret;

	while ((ret = socket_recv(link->sock, reply, sizeof(*reply), fds)) == -EAGAIN)
		if ((ret = await_socket(ctx, POLLIN, question)))
			break;
	/* A server that refuses hangs up at once, which the kernel reports before the reason. */
	if (ret == -ECONNRESET)
		ret = socket_recv(link->sock, reply, sizeof(*reply), fds);
	link->owed -= ret >= 0;
	return ret == -EAGAIN ? -ECONNRESET : ret;
}

/* A late answer's descriptors are never received, which closes the ring that it may bring. */
static int discard_replies(struct stage_ctx *ctx, const struct question *question,
			   unsigned int keep)
{
	const struct socket_link *link = ctx->link;
	struct stage_reply reply;
	int ret = 0;

	while (ret >= 0 && link->owed > keep)
		ret = receive_reply(ctx, question, &reply, NULL);
	return ret < 0 ? ret : 0;
}

static int exchange_msgs(struct stage_ctx *ctx, struct question *question,
			 struct stage_reply *reply, int *fds)
{
	struct socket_link *link = ctx->link;
	int ret;

	/* An earlier slice has sent it, and no other question has dropped the answer since. */
	if (question->number == link->nr_sent && link->owed == 1)
		return receive_reply(ctx, question, reply, fds);
	/* Questions do not pile up for a silent server, but a goodbye is always sent. */
	ret = question->type == STAGE_MSG_GOODBYE ? 0 : discard_replies(ctx, question, 0);
	if (ret)
		return ret;
	while ((ret = send_msg(link, question->type, question->value, question->fds)) == -EAGAIN)
		if ((ret = await_socket(ctx, POLLOUT, question)))
			return ret;
	if (ret && ret != -ECONNRESET)
		return ret;
	link->owed++;
	question->number = ++link->nr_sent;
	return discard_replies(ctx, question, 1) ?: receive_reply(ctx, question, reply, fds);
}

/* Another thread may be waiting for an answer with more patience. */
static int take_turn(struct stage_ctx *ctx, struct patience patience)
{
	struct socket_link *link = ctx->link;
	int ret;

	while ((ret = mutex_lock(&link->lock, patience.until))) {
		if (ret == -ETIMEDOUT)
			return ctx_silent(ctx);
		if (patience.interruptible)
			return fail_errno("cannot wait for the server");
	}
	return 0;
}

static int exchange_in_turn(struct stage_ctx *ctx, struct question *question,
			    struct stage_reply *reply, int *fds)
{
	struct socket_link *link = ctx->link;
	int ret = take_turn(ctx, question->patience);

	if (ret)
		return ret;
	ret = exchange_msgs(ctx, question, reply, fds);
	mutex_unlock(&link->lock);
	return ret;
}

/* With @fds, a reply that succeeds brings some. */
static int ask(struct stage_ctx *ctx, const struct question *question, struct stage_reply *reply,
	       int *fds)
{
	struct question slice = *question;
	int got[SOCKET_NR_FDS] = NO_FDS, ret;

	*reply = (struct stage_reply){ 0 };
	do {
		slice.patience = patience_slice(question->patience);
		ret = exchange_in_turn(ctx, &slice, reply, got);
	} while (patience_goes_on(question->patience, &ret));
	if (ret == -ECONNRESET)
		return ctx_lost(ctx);
	ret = ret < 0 ? ret : check_reply(ctx, reply, ret);
	if (!ret && fds && got[0] < 0)
		ret = fail(-EMFILE,
			   "cannot take the server's descriptors: too many are open (ulimit -n)");
	for (int i = 0; i < SOCKET_NR_FDS; i++) {
		if (!ret && fds)
			fds[i] = got[i];
		else
			fd_close(got[i]);
	}
	return ret;
}

static int socket_open_ring(struct stage_ring *ring, uint32_t entries, struct patience patience)
{
	struct stage_reply reply;
	int fds[SOCKET_NR_FDS] = NO_FDS;
	int ret = ask(ring->ctx, &(struct question){ STAGE_MSG_RING, entries, patience }, &reply,
		      fds);

	if (ret)
		return ret;
	ret = shm_map(&ring->shm, fds[0], reply.ring.size);
	fd_close(fds[0]);
	if (ret) {
		socket_close(fds[1]);
		return ret;
	}
	ring->layout = reply.ring;
	ring->doorbell = fds[1];
	return 0;
}

static void socket_close_ring(struct stage_ring *ring)
{
	shm_unmap(&ring->shm);
}

static void socket_kick(struct stage_ring *ring)
{
	const struct socket_link *link = ring->ctx->link;
	uint32_t sleeper;

	/* The waker's half of announce_sleep(). */
	full_barrier();
	sleeper = claim_wakeup(&ring->mem.header->server_asleep);
	if (sleeper && !(sleeper == STAGE_HOST_ASLEEP && doorbell_try(link->poller_bell)))
		doorbell_ring(ring->doorbell, &ring->mem.claims->undo_at_end);
}

static void socket_released(struct stage_ctx *ctx)
{
	/* If this is lost, the server's timer collects the release. */
	send_msg(ctx->link, STAGE_MSG_WAKE, 0, NULL);
}

static bool socket_report_heir(struct stage_ctx *ctx, int fd)
{
	const struct stage_msg msg = { STAGE_MAGIC, STAGE_PROTOCOL_VERSION, STAGE_MSG_HEIR };
	const struct socket_link *link = ctx->link;
	int ret = -EOPNOTSUPP;

	if (ctx->features & STAGE_FEAT_HEIRS)
		ret = socket_send(link->sock, &msg, sizeof(msg), (int[]){ fd, -1, -1 });
	/* A server that has ended reuses nothing. */
	return !ret || ret == -ECONNRESET;
}

static int socket_get_segment(struct stage_ctx *ctx, uint32_t id,
			      struct stage_segment_record *record)
{
	struct stage_reply reply;
	int fds[SOCKET_NR_FDS] = NO_FDS;
	int ret = ask(
		ctx,
		&(struct question){ STAGE_MSG_SEGMENT, id, { stage_give_up_time(ctx, &no_wait) } },
		&reply, fds);

	if (ret)
		return ret;
	*record = reply.segment;
	return fds[0];
}

static int socket_confirm_segment(struct stage_ctx *ctx, uint32_t id)
{
	struct stage_reply reply;

	return ask(
		ctx,
		&(struct question){ STAGE_MSG_IMPORTED, id, { stage_give_up_time(ctx, &no_wait) } },
		&reply, NULL);
}

static int socket_begin_snapshot(struct stage_ctx *ctx, uint32_t type, int file,
				 struct patience patience)
{
	const struct question question = { type, 0, patience, (int[]){ file, -1, -1 } };
	struct stage_reply reply;
	int fds[SOCKET_NR_FDS] = NO_FDS;

	return ask(ctx, &question, &reply, fds) ?: fds[0];
}

/* A stopped server still finds it later. */
static void socket_say_goodbye(struct stage_ctx *ctx)
{
	const struct question goodbye = { STAGE_MSG_GOODBYE, 0, { ctx->close_by } };
	struct stage_reply reply;

	ask(ctx, &goodbye, &reply, NULL);
}

static void socket_free(struct stage_ctx *ctx)
{
	struct socket_link *link = ctx->link;

	pool_unmap(&link->pool);
	shm_unmap(&link->mem);
	socket_close(link->sock);
	fd_close(link->poller_bell);
	fd_close(link->pool_fd);
	fd_close(link->server.pidfd);
	free(link);
}

static const struct transport socket_transport = {
	.open_ring = socket_open_ring,
	.close_ring = socket_close_ring,
	.kick = socket_kick,
	.released = socket_released,
	.report_heir = socket_report_heir,
	.get_segment = socket_get_segment,
	.confirm_segment = socket_confirm_segment,
	.begin_snapshot = socket_begin_snapshot,
	.close = socket_say_goodbye,
	.free = socket_free,
};

static int shake_hands(struct stage_ctx *ctx, const struct stage_open_opts *opts)
{
	const struct stage_opts limit = { sizeof(limit), .deadline = opts->deadline };
	bool may_wait = opts->deadline || opts->flags & STAGE_OPEN_WAIT;
	uint64_t deadline = stage_give_up_time(ctx, may_wait ? &limit : &no_wait);
	const struct question hello = { STAGE_MSG_HELLO, 0, ctx_patience(ctx, deadline) };
	struct socket_link *link = ctx->link;
	int fds[SOCKET_NR_FDS] = NO_FDS, ret = peer_identify(link->sock, &link->server);
	struct stage_reply reply;

	if (ret)
		return ret;
	if (!endpoint_trusts(&ctx->endpoint, &link->server))
		return fail(-EACCES, "endpoint \"%s\" is held by another user (uid %u)",
			    ctx->endpoint.text, link->server.uid);
	ret = ask(ctx, &hello, &reply, fds);
	if (ret)
		return ret;
	link->poller_bell = fds[2];
	link->pool_fd = fds[0];
	ret = pool_map(&link->pool, fds[0], reply.pool_size) ?:
		      shm_map(&link->mem, fds[1], sizeof(struct ctx_mem));
	fd_close(fds[1]);
	if (ret)
		return ret;

	ctx->transport = &socket_transport;
	ctx->pool = link->pool.base;
	ctx->hand.pool = &link->pool;
	ctx->hand.pool_fd = link->pool_fd;
	ctx->mem = (void *)link->mem.base;
	ctx->server_pidfd = link->server.pidfd;
	ctx->features = reply.features;
	return 0;
}

int transport_connect(struct stage_ctx *ctx, const struct stage_open_opts *opts)
{
	int sock = is_chardev(&ctx->endpoint) ? ticket_connect(&ctx->endpoint) :
						endpoint_connect(&ctx->endpoint);
	struct socket_link *link;
	int ret;

	if (sock < 0)
		return sock;
	link = calloc(1, sizeof(*link));
	if (!link) {
		socket_close(sock);
		return fail_nomem();
	}
	link->sock = sock;
	link->poller_bell = -1;
	link->pool_fd = -1;
	link->server.pidfd = -1;
	ctx->link = link;
	ctx->gone = false;
	ret = shake_hands(ctx, opts);
	if (ret)
		socket_free(ctx);
	return ret;
}
