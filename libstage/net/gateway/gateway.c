/* Listening for other hosts. Each that calls gets a thread, which first has it prove itself. */
#include <dlfcn.h>
#include <poll.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "net/gateway/relay.h"
#include "threads/thread.h"

/* Past this many that have proved nothing, the oldest makes way, so idlers lock nobody out. */
#define MAX_STRANGERS	256
#define ACCEPT_PAUSE_MS 100

struct gateway {
	struct stage_ctx *host;
	struct credentials credentials;
	int listener, stop_fd;
	pthread_t thread;

	pthread_mutex_t lock;
	pthread_cond_t left;
	unsigned int nr_callers, nr_strangers;
	struct list strangers;
};

struct caller {
	struct gateway *gateway;
	struct list stranger;
	struct relay relay;
};

/* Under the lock. */
static void forget_stranger(struct caller *caller)
{
	if (!list_empty(&caller->stranger))
		caller->gateway->nr_strangers--;
	list_del(&caller->stranger);
}

static int vet(struct caller *caller, struct session *session)
{
	struct gateway *gateway = caller->gateway;
	const struct patience patience = { stage_deadline(gateway->credentials.peer_timeout), false,
					   gateway->stop_fd };
	int ret = handshake(&caller->relay.link.control, &gateway->credentials, &patience, session);

	pthread_mutex_lock(&gateway->lock);
	forget_stranger(caller);
	if (!ret && gateway->nr_callers - gateway->nr_strangers >= STAGE_MAX_CLIENTS)
		ret = fail(-E2BIG, "a server is limited to %d clients (STAGE_MAX_CLIENTS)",
			   STAGE_MAX_CLIENTS);
	pthread_mutex_unlock(&gateway->lock);
	if (ret)
		library->count_refusal(gateway->host, false);
	return ret;
}

static void turn_away(struct link *link, int err)
{
	struct message *message;

	link_fail(link, err);
	link_close(link);
	while ((message = message_pop(&link->sent)))
		free(message);
}

static void leave(struct caller *caller)
{
	struct gateway *gateway = caller->gateway;

	free(caller);
	pthread_mutex_lock(&gateway->lock);
	gateway->nr_callers--;
	pthread_cond_signal(&gateway->left);
	pthread_mutex_unlock(&gateway->lock);
}

static void *serve_caller(void *arg)
{
	struct caller *caller = arg;
	struct gateway *gateway = caller->gateway;
	struct link *link = &caller->relay.link;
	struct session session = { 0 };
	struct peer peer = { .uid = -1, .pidfd = -1 };
	bool proved;
	int ret;

	ret = vet(caller, &session);
	proved = !ret;
	ret = ret   ?:
		      link_start(link, &session, gateway->host,
				 (struct patience){ .stop_fd = gateway->stop_fd });
	peer.pid = (pid_t)session.peer.pid;
	sodium_memzero(&session, sizeof(session));
	socket_peer_host(link->control.sock, peer.host, sizeof(peer.host));
	if (ret == -EPROTO && proved)
		library->count_refusal(gateway->host, true);
	if (ret)
		turn_away(link, ret);
	else
		relay_run(&caller->relay, gateway->host, &peer, gateway->stop_fd);
	/*
	 * UCX's search for modules leaves an error with the C library. Nobody waits for this thread
	 * to exit and free that, so a leak check at the program's end could find it.
	 */
	while (dlerror())
		;
	leave(caller);
	return NULL;
}

static void admit(struct gateway *gateway, int sock)
{
	struct caller *caller = calloc(1, sizeof(*caller));
	pthread_t thread;
	int ret;

	if (!caller) {
		socket_close(sock);
		return;
	}
	caller->gateway = gateway;
	link_init(&caller->relay.link, sock, true);

	pthread_mutex_lock(&gateway->lock);
	if (gateway->nr_strangers == MAX_STRANGERS) {
		struct caller *oldest = list_first(&gateway->strangers, struct caller, stranger);

		shutdown(oldest->relay.link.control.sock, SHUT_RDWR);
		forget_stranger(oldest);
	}
	list_add_tail(&gateway->strangers, &caller->stranger);
	gateway->nr_strangers++;
	gateway->nr_callers++;
	ret = thread_start(&thread, "stage-relay", serve_caller, caller);
	if (ret)
		forget_stranger(caller);
	else
		pthread_detach(thread);
	pthread_mutex_unlock(&gateway->lock);
	if (ret) {
		turn_away(&caller->relay.link, ret);
		leave(caller);
	}
}

static void *accept_callers(void *arg)
{
	struct gateway *gateway = arg;
	struct pollfd fds[] = { { gateway->stop_fd, POLLIN }, { gateway->listener, POLLIN } };

	while (poll(fds, ARRAY_SIZE(fds), -1) < 0 || !fds[0].revents) {
		int sock = address_accept(gateway->listener);

		/* For lack of descriptors the caller stays queued, so pause rather than spin. */
		if (sock >= 0)
			admit(gateway, sock);
		else if (errno != EAGAIN && errno != ECONNABORTED)
			poll(fds, 1, ACCEPT_PAUSE_MS);
	}
	return NULL;
}

static void gateway_free(struct gateway *gateway)
{
	fd_close(gateway->listener);
	fd_close(gateway->stop_fd);
	pthread_cond_destroy(&gateway->left);
	pthread_mutex_destroy(&gateway->lock);
	sodium_memzero(&gateway->credentials, sizeof(gateway->credentials));
	free(gateway);
}

static int open_doors(struct gateway *gateway, char *url, const struct stage_open_opts *opts)
{
	const struct ucx *ucx;
	/* Now, and not at the first caller, is the time to hear that UCX is missing. */
	int ret = credentials_read(&gateway->credentials, opts) ?: ucx_load(&ucx);

	if (ret)
		return ret;
	gateway->credentials.features = gateway->host->features;
	gateway->listener = address_listen(url);
	if (gateway->listener < 0)
		return gateway->listener;
	gateway->stop_fd = fd_own(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
	if (gateway->stop_fd < 0)
		return fail_errno("cannot create an eventfd");
	return thread_start(&gateway->thread, "stage-gateway", accept_callers, gateway);
}

int gateway_start(struct stage_ctx *host, char *url, const struct stage_open_opts *opts,
		  struct gateway **gatewayp)
{
	struct gateway *gateway = calloc(1, sizeof(*gateway));
	int ret;

	if (!gateway)
		return fail_nomem();
	gateway->host = host;
	gateway->listener = -1;
	gateway->stop_fd = -1;
	pthread_mutex_init(&gateway->lock, NULL);
	pthread_cond_init(&gateway->left, NULL);
	list_init(&gateway->strangers);
	ret = open_doors(gateway, url, opts);
	if (ret)
		gateway_free(gateway);
	else
		*gatewayp = gateway;
	return ret;
}

void gateway_stop(struct gateway *gateway)
{
	/* Nobody reads it, so every thread sees it. */
	eventfd_write(gateway->stop_fd, 1);
	pthread_join(gateway->thread, NULL);
	shutdown(gateway->listener, SHUT_RDWR);
	pthread_mutex_lock(&gateway->lock);
	while (gateway->nr_callers)
		pthread_cond_wait(&gateway->left, &gateway->lock);
	pthread_mutex_unlock(&gateway->lock);
	gateway_free(gateway);
}
