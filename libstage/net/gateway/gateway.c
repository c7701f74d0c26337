/* Listening for other hosts. Each connection gets a thread, which begins with the handshake. */
#include <dlfcn.h>
#include <poll.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "net/gateway/relay.h"
#include "threads/thread.h"

/* Beyond this many, the oldest is dropped, so that idle connections cannot lock others out. */
#define MAX_UNVERIFIED	256
#define ACCEPT_PAUSE_MS 100

struct gateway {
	struct stage_ctx *owner;
	struct credentials credentials;
	int listener, stop_fd;
	pthread_t thread;

	pthread_mutex_t lock;
	pthread_cond_t freed;
	unsigned int nr_connections, nr_unverified;
	struct list unverified;
};

struct connection {
	struct gateway *gateway;
	struct list unverified;
	struct relay relay;
};

/* Under the lock. */
static void unlist_unverified(struct connection *connection)
{
	if (!list_empty(&connection->unverified))
		connection->gateway->nr_unverified--;
	list_del(&connection->unverified);
}

static int authenticate(struct connection *connection, struct session *session)
{
	struct gateway *gateway = connection->gateway;
	const struct wait_limits limits = { stage_deadline(gateway->credentials.peer_timeout),
					    false, gateway->stop_fd };
	int ret =
		handshake(&connection->relay.link.control, &gateway->credentials, &limits, session);

	pthread_mutex_lock(&gateway->lock);
	unlist_unverified(connection);
	if (!ret && gateway->nr_connections - gateway->nr_unverified >= STAGE_MAX_CLIENTS)
		ret = fail(-E2BIG, "a server is limited to %d clients (STAGE_MAX_CLIENTS)",
			   STAGE_MAX_CLIENTS);
	pthread_mutex_unlock(&gateway->lock);
	if (ret)
		library->count_refusal(gateway->owner, false);
	return ret;
}

static void refuse(struct link *link, int err)
{
	link_fail(link, err);
	link_close(link);
	messages_free(&link->sent);
}

static void connection_free(struct connection *connection)
{
	struct gateway *gateway = connection->gateway;

	free(connection);
	pthread_mutex_lock(&gateway->lock);
	gateway->nr_connections--;
	pthread_cond_signal(&gateway->freed);
	pthread_mutex_unlock(&gateway->lock);
}

static void *serve_connection(void *arg)
{
	struct connection *connection = arg;
	struct gateway *gateway = connection->gateway;
	struct link *link = &connection->relay.link;
	struct session session = { 0 };
	struct peer peer = { .uid = -1, .pidfd = -1 };
	bool proved;
	int ret;

	ret = authenticate(connection, &session);
	proved = !ret;
	if (!ret)
		ret = link_start(link, &session, gateway->owner,
				 (struct wait_limits){ .stop_fd = gateway->stop_fd });
	peer.pid = (pid_t)session.peer.pid;
	sodium_memzero(&session, sizeof(session));
	socket_peer_node(link->control.sock, peer.host, sizeof(peer.host));
	if (ret == -EPROTO && proved)
		library->count_refusal(gateway->owner, true);
	if (ret)
		refuse(link, ret);
	else
		relay_run(&connection->relay, gateway->owner, &peer, gateway->stop_fd);
	/*
	 * Free the dlerror() text that UCX's search for modules leaves. Nobody joins this thread,
	 * so a leak check at the program's exit could run before the thread frees it.
	 */
	while (dlerror())
		;
	connection_free(connection);
	return NULL;
}

static void start_connection(struct gateway *gateway, int sock)
{
	struct connection *connection = calloc(1, sizeof(*connection));
	pthread_t thread;
	int ret;

	if (!connection) {
		socket_close(sock);
		return;
	}
	connection->gateway = gateway;
	link_init(&connection->relay.link, sock, true);
	ret = descriptors_check();
	if (ret) {
		library->count_refusal(gateway->owner, false);
		refuse(&connection->relay.link, ret);
		free(connection);
		return;
	}

	pthread_mutex_lock(&gateway->lock);
	if (gateway->nr_unverified == MAX_UNVERIFIED) {
		struct connection *oldest =
			list_first(&gateway->unverified, struct connection, unverified);

		shutdown(oldest->relay.link.control.sock, SHUT_RDWR);
		unlist_unverified(oldest);
	}
	list_add_tail(&gateway->unverified, &connection->unverified);
	gateway->nr_unverified++;
	gateway->nr_connections++;
	ret = thread_start(&thread, "stage-relay", serve_connection, connection);
	if (ret)
		unlist_unverified(connection);
	else
		pthread_detach(thread);
	pthread_mutex_unlock(&gateway->lock);
	if (ret) {
		refuse(&connection->relay.link, ret);
		connection_free(connection);
	}
}

static void *accept_connections(void *arg)
{
	struct gateway *gateway = arg;
	struct pollfd fds[] = { { gateway->stop_fd, POLLIN }, { gateway->listener, POLLIN } };

	while (poll(fds, ARRAY_SIZE(fds), -1) < 0 || !fds[0].revents) {
		int sock = address_accept(gateway->listener);

		/* Pause after EMFILE and the like, since the listener stays readable. */
		if (sock >= 0)
			start_connection(gateway, sock);
		else if (errno != EAGAIN && errno != ECONNABORTED)
			poll(fds, 1, ACCEPT_PAUSE_MS);
	}
	return NULL;
}

static void gateway_free(struct gateway *gateway)
{
	fd_close(gateway->listener);
	fd_close(gateway->stop_fd);
	pthread_cond_destroy(&gateway->freed);
	pthread_mutex_destroy(&gateway->lock);
	sodium_memzero(&gateway->credentials, sizeof(gateway->credentials));
	free(gateway);
}

static int start_listening(struct gateway *gateway, char *url, const struct stage_open_opts *opts)
{
	const struct ucx *ucx;
	/* Load UCX now, so that its absence fails the open and not the first connection. */
	int ret = credentials_read(&gateway->credentials, opts) ?: ucx_load(&ucx);

	if (ret)
		return ret;
	gateway->credentials.features = gateway->owner->features;
	gateway->listener = address_listen(url);
	if (gateway->listener < 0)
		return gateway->listener;
	gateway->stop_fd = fd_own(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
	if (gateway->stop_fd < 0)
		return fail_errno("cannot create an eventfd");
	return thread_start(&gateway->thread, "stage-gateway", accept_connections, gateway);
}

int gateway_start(struct stage_ctx *owner, char *url, const struct stage_open_opts *opts,
		  struct gateway **gatewayp)
{
	struct gateway *gateway = calloc(1, sizeof(*gateway));
	int ret;

	if (!gateway)
		return fail_nomem();
	gateway->owner = owner;
	gateway->listener = -1;
	gateway->stop_fd = -1;
	pthread_mutex_init(&gateway->lock, NULL);
	pthread_cond_init(&gateway->freed, NULL);
	list_init(&gateway->unverified);
	ret = start_listening(gateway, url, opts);
	if (ret)
		gateway_free(gateway);
	else
		*gatewayp = gateway;
	return ret;
}

void gateway_stop(struct gateway *gateway)
{
	/* The eventfd is never read, so it stays readable for every thread. */
	eventfd_write(gateway->stop_fd, 1);
	pthread_join(gateway->thread, NULL);
	shutdown(gateway->listener, SHUT_RDWR);
	pthread_mutex_lock(&gateway->lock);
	while (gateway->nr_connections)
		pthread_cond_wait(&gateway->freed, &gateway->lock);
	pthread_mutex_unlock(&gateway->lock);
	gateway_free(gateway);
}
