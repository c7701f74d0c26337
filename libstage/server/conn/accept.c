/* Taking in new connections, and turning away those that cannot be served. */
#include <fcntl.h>

#include "io/barrier.h"
#include "io/fd.h"
#include "server/conn/accept.h"
#include "server/conn/control.h"
#include "server/sched/lock.h"

static int take_connection(struct server *server)
{
	return fd_own(accept4(server->listener.sock, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK));
}

static void refuse(struct server *server, int sock, int err)
{
	control_reply(sock, err, &(struct stage_reply){ 0 }, NULL);
	server_count_refusal(server, false);
}

static int vet(struct server *server, const struct peer *peer, bool vouched_for)
{
	if (!vouched_for && !endpoint_trusts(&server->endpoint, peer))
		return fail(-EACCES, "the endpoint is private to another user");
	if (load_relaxed(&server->nr_conns) >= STAGE_MAX_CLIENTS)
		return fail(-E2BIG, "a server is limited to %d clients (STAGE_MAX_CLIENTS)",
			    STAGE_MAX_CLIENTS);
	return 0;
}

static void admit(struct server *server, int sock, bool vouched_for)
{
	struct peer peer = { .pidfd = -1 };
	struct conn *conn;
	int ret;

	ret = peer_identify(sock, &peer) ?: vet(server, &peer, vouched_for);
	ret = ret ?: conn_new(server, sock, &peer, &conn);
	if (ret) {
		refuse(server, sock, ret);
		fd_close(peer.pidfd);
		socket_close(sock);
		return;
	}
	ret = control_start(conn);
	if (ret) {
		refuse(server, sock, ret);
		conn_free(conn);
	}
}

static void keep_spare_fd(struct server *server)
{
	if (server->spare_fd < 0)
		server->spare_fd = fd_own(fcntl(server->arrivals.fd, F_DUPFD_CLOEXEC, 0));
}

/* A connection can only be refused by accepting it, and a descriptor is kept spare for that. */
static bool refuse_for_lack_of_fds(struct server *server, int err)
{
	int sock;

	fd_close(server->spare_fd);
	server->spare_fd = -1;
	sock = take_connection(server);
	if (sock >= 0) {
		refuse(server, sock,
		       fail(err, "the server has run out of descriptors (ulimit -n)"));
		socket_close(sock);
	}
	keep_spare_fd(server);
	return sock >= 0;
}

static void on_arrival(struct watch *watch)
{
	struct server *server = container_of(watch, struct server, arrivals);
	int sock = take_connection(server);

	if (sock >= 0) {
		admit(server, sock, false);
		return;
	}
	if (errno == EAGAIN || errno == ECONNABORTED ||
	    ((errno == EMFILE || errno == ENFILE) && refuse_for_lack_of_fds(server, -errno)))
		return;
	/* The connection is still queued. Rather than spin on it, wait for the next tick. */
	loop_del(server->loop, watch);
}

void accept_resume(struct server *server)
{
	keep_spare_fd(server);
	if (!server->arrivals.backend)
		loop_add(server->loop, &server->arrivals);
}

struct adopted {
	struct list link;
	int sock;
};

int server_adopt(struct server *server, int sock)
{
	struct adopted *adopted = malloc(sizeof(*adopted));

	if (!adopted)
		return fail_nomem();
	adopted->sock = fd_own(fcntl(sock, F_DUPFD_CLOEXEC, 0));
	if (adopted->sock < 0) {
		int ret = fail_errno("cannot take over descriptor %d", sock);

		free(adopted);
		return ret;
	}
	server_lock(server);
	list_add_tail(&server->adopted, &adopted->link);
	server->wake_thread = true;
	server_unlock(server);
	return 0;
}

/* -1 if there is none. */
static int next_adopted(struct server *server)
{
	struct adopted *adopted;
	int sock = -1;

	server_lock(server);
	adopted = list_first(&server->adopted, struct adopted, link);
	if (adopted) {
		list_del(&adopted->link);
		sock = adopted->sock;
	}
	server_unlock(server);
	free(adopted);
	return sock;
}

void accept_adopted(struct server *server)
{
	for (int sock; (sock = next_adopted(server)) >= 0;)
		admit(server, sock, true);
}

int accept_start(struct server *server, mode_t mode)
{
	int ret = listener_open(&server->listener, &server->endpoint, mode);

	/*
	 * An io_uring poll keeps its file open for a while even after the process has died. Polling
	 * the listener through a group frees the endpoint at once for the next server.
	 */
	ret = ret ?: fd_group_new(&server->listener.sock, 1);
	if (ret < 0)
		return ret;
	server->arrivals = (struct watch){ .fd = ret, .ready = on_arrival };
	keep_spare_fd(server);
	return loop_add(server->loop, &server->arrivals);
}

void accept_stop(struct server *server)
{
	for (int sock; (sock = next_adopted(server)) >= 0;)
		socket_close(sock);
	loop_del(server->loop, &server->arrivals);
	listener_close(&server->listener);
	fd_close(server->arrivals.fd);
	fd_close(server->spare_fd);
}
