/* The messages on a connection's socket. */
#include <stdio.h>

#include "io/fd.h"
#include "server/conn/close.h"
#include "server/conn/control.h"
#include "server/conn/heirs.h"
#include "server/conn/last_requests.h"
#include "server/conn/memory.h"
#include "server/gpu/segments.h"
#include "server/sched/lock.h"

/* How many of one client's messages are read before the others have their turn. */
#define MESSAGES_PER_TURN 64

int control_reply(int sock, int res, struct stage_reply *reply, const int *fds)
{
	reply->magic = STAGE_MAGIC;
	reply->version = STAGE_PROTOCOL_VERSION;
	reply->features = server_features();
	reply->res = res;
	if (res)
		snprintf(reply->message, sizeof(reply->message), "%s", stage_last_error());
	return socket_send(sock, reply, sizeof(*reply), res ? NULL : fds);
}

static int reply_plainly(struct conn *conn, int res)
{
	return control_reply(conn->messages.fd, res, &(struct stage_reply){ 0 }, NULL);
}

/* If the descriptors cannot be sent, the client still hears why. */
static int reply_sharing_fds(struct conn *conn, struct stage_reply *reply, const int *fds)
{
	int ret = control_reply(conn->messages.fd, 0, reply, fds);

	return ret && ret != -EAGAIN ? reply_plainly(conn, ret) : ret;
}

/* Closes fds[1]. */
static int reply_with_fds(struct conn *conn, struct stage_reply *reply, const int *fds)
{
	int ret = reply_sharing_fds(conn, reply, fds);

	fd_close(fds[1]);
	return ret;
}

static int grant_segment(struct conn *conn, uint32_t id)
{
	struct stage_reply reply = { 0 };
	int fd, ret = segment_export(conn, id, &reply.segment, &fd);

	return ret ? reply_plainly(conn, ret) :
		     reply_sharing_fds(conn, &reply, (int[]){ fd, -1, -1 });
}

static int begin_snapshot(struct conn *conn, enum stage_msg_type type, int file)
{
	int channel = file < 0 ? fail(-EMFILE, "no file came with the message") :
				 server_begin_snapshot(conn->server, type, file);
	int ret = channel < 0 ? reply_plainly(conn, channel) :
				reply_sharing_fds(conn, &(struct stage_reply){ 0 },
						  (int[]){ channel, -1, -1 });

	fd_close(file);
	fd_close(channel);
	return ret;
}

static int greet(struct conn *conn)
{
	struct pool *pool = &conn->server->pool;
	struct stage_reply reply = { .pool_size = pool->shm.size };
	int fd = conn_share_memory(conn);

	return fd < 0 ? reply_plainly(conn, fd) :
			reply_with_fds(conn, &reply,
				       (int[]){ pool->fd, fd, conn->server->poller_bell[1] });
}

/* If the reply is lost, the ring's socket hangs up and that closes the ring. */
static int grant_ring(struct conn *conn, uint32_t entries)
{
	struct stage_reply reply = { 0 };
	struct server_ring *ring;
	struct ring_grant grant;
	int fd = server_open_ring(conn, entries, &ring, &grant), ret;

	if (fd < 0)
		return reply_plainly(conn, fd);
	reply.ring = grant.layout;
	ret = reply_with_fds(conn, &reply, (int[]){ fd, grant.doorbell, -1 });
	fd_close(fd);
	return ret;
}

static int check_message(const struct conn *conn, const struct stage_msg *msg, int len)
{
	bool has_value = msg->type == STAGE_MSG_RING || msg->type == STAGE_MSG_SEGMENT ||
			 msg->type == STAGE_MSG_IMPORTED;

	if (len != sizeof(*msg) || msg->magic != STAGE_MAGIC)
		return fail(-EPROTO, "this is a libstage server, and that was no libstage message");
	if (msg->version != STAGE_PROTOCOL_VERSION)
		return fail(-EPROTO, "the server speaks protocol version %d, and the client %u",
			    STAGE_PROTOCOL_VERSION, msg->version);
	if (!msg->type || msg->type > STAGE_MSG_RESTORE ||
	    (msg->type == STAGE_MSG_HELLO) == conn->greeted || (msg->value && !has_value))
		return fail(-EPROTO, "message %u is unknown, malformed or out of turn", msg->type);
	return 0;
}

/* An error means that the client has to be cut off. */
static int handle_message(struct conn *conn, const struct stage_msg *msg, int len, const int *fds)
{
	int ret = check_message(conn, msg, len);
	bool heir = !ret && msg->type == STAGE_MSG_HEIR;
	bool snapshot = !ret && (msg->type == STAGE_MSG_SAVE || msg->type == STAGE_MSG_RESTORE);

	for (int i = heir || snapshot; i < SOCKET_NR_FDS; i++)
		fd_close(fds[i]);
	if (snapshot)
		return begin_snapshot(conn, msg->type, fds[0]);
	if (heir) {
		heirs_add(conn, fds[0]);
		return 0;
	}
	if (ret) {
		reply_plainly(conn, ret);
		return ret;
	}
	if (msg->type == STAGE_MSG_HELLO)
		return greet(conn);
	if (msg->type == STAGE_MSG_RING)
		return grant_ring(conn, msg->value);
	if (msg->type == STAGE_MSG_SEGMENT)
		return grant_segment(conn, msg->value);
	if (msg->type == STAGE_MSG_IMPORTED)
		return reply_plainly(conn, segment_confirm(conn, msg->value));

	server_lock(conn->server);
	conn->said_goodbye |= msg->type == STAGE_MSG_GOODBYE;
	/* If work is left, the client's hang-up closes the connection instead. */
	if (conn->said_goodbye && last_requests_serve(conn))
		conn_close(conn, true);
	memory_watch_releases(conn);
	server_unlock(conn->server);
	return msg->type == STAGE_MSG_GOODBYE ? reply_plainly(conn, 0) : 0;
}

/* False once the connection is to be freed. */
static bool read_messages(struct conn *conn)
{
	for (int i = 0; i < MESSAGES_PER_TURN; i++) {
		struct stage_msg msg;
		int fds[SOCKET_NR_FDS];
		int ret = socket_recv(conn->messages.fd, &msg, sizeof(msg), fds);

		if (ret < 0)
			return ret != -ECONNRESET;
		ret = handle_message(conn, &msg, ret, fds);
		if (!ret || ret == -ECONNRESET)
			continue;
		server_lock(conn->server);
		conn_break(conn);
		server_unlock(conn->server);
		/* Before the handshake a client holds no reference, so it can be freed. */
		if (!conn->greeted)
			return false;
		/* Tell the client that no more replies will come. */
		shutdown(conn->messages.fd, SHUT_WR);
	}
	return true;
}

static void on_message(struct watch *watch)
{
	struct conn *conn = container_of(watch, struct conn, messages);

	if (!read_messages(conn))
		conn_try_free(conn);
}

static void on_death(struct watch *watch)
{
	struct conn *conn = container_of(watch, struct conn, death);

	if (!peer_gone(&conn->peer, -1))
		return;
	/* It may have said goodbye first. */
	read_messages(conn);
	conn_try_free(conn);
}

int control_start(struct conn *conn)
{
	struct loop *loop = conn->server->loop;
	int ret;

	conn->messages.ready = on_message;
	conn->death = (struct watch){ .fd = conn->peer.pidfd, .ready = on_death };
	ret = loop_add(loop, &conn->messages);
	return ret || conn->death.fd < 0 ? ret : loop_add(loop, &conn->death);
}
