/*
 * Listening for other hosts. One thread accepts connections, and each becomes a task that begins
 * with the handshake. Those of tls:// share a few runners. One of ucx:// has a runner to itself,
 * since its start blocks.
 */
#include <dlfcn.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "net/gateway/session.h"
#include "threads/cpus.h"
#include "threads/thread.h"

/* Beyond this many, the oldest is dropped, so that idle connections cannot lock others out. */
#define MAX_UNVERIFIED	256
#define ACCEPT_PAUSE_MS 100
#define MAX_PORTS	4
#define MAX_RUNNERS	8

/* One address that the gateway listens on. */
struct port {
	const struct carrier *carrier;
	struct credentials credentials;
	int sock;
};

struct gateway {
	struct stage_ctx *owner;
	struct port ports[MAX_PORTS];
	unsigned int nr_ports;
	int stop_fd;
	pthread_t thread;
	struct {
		struct runner runner;
		pthread_t thread;
	} shared[MAX_RUNNERS];
	unsigned int nr_shared;
	struct sessions sessions;

	pthread_mutex_t lock;
	pthread_cond_t freed;
	unsigned int nr_connections, nr_unverified;
	struct list unverified;
};

struct connection {
	struct gateway *gateway;
	const struct port *port;
	struct list unverified;
	uint64_t deadline; /* of the handshake */
	bool verified;
	struct caller caller;
};

/* Under the lock. */
static void unlist_unverified(struct connection *connection)
{
	if (!list_empty(&connection->unverified))
		connection->gateway->nr_unverified--;
	list_del(&connection->unverified);
}

/* Ends the handshake, whose result is @ret. Returns that, or why there is no room. */
static int judge(struct connection *connection, int ret)
{
	struct gateway *gateway = connection->gateway;

	pthread_mutex_lock(&gateway->lock);
	unlist_unverified(connection);
	if (!ret && gateway->nr_connections - gateway->nr_unverified >= STAGE_MAX_CLIENTS)
		ret = fail(-E2BIG, "a server is limited to %d clients (STAGE_MAX_CLIENTS)",
			   STAGE_MAX_CLIENTS);
	pthread_mutex_unlock(&gateway->lock);
	if (ret)
		library->count_refusal(gateway->owner, false);
	connection->verified = !ret;
	return ret;
}

static int authenticate(struct connection *connection)
{
	const struct wait_limits limits = { connection->deadline, false,
					    connection->gateway->stop_fd };

	return link_authenticate(&connection->caller.link, &connection->port->credentials, &limits);
}

static void refuse(struct connection *connection, int err)
{
	struct link *link = &connection->caller.link;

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

static void wake_connection(struct link *link)
{
	task_wake(&container_of(link, struct caller, link)->task);
}

/* Takes the connection as far towards serving as it can go. -EAGAIN if it needs input. */
static int set_up(struct connection *connection)
{
	struct gateway *gateway = connection->gateway;
	struct caller *caller = &connection->caller;
	struct runner *runner = caller->task.runner;
	int ret = caller->link.loop ? 0 : link_watch(&caller->link, runner->loop);

	if (!connection->verified) {
		if (!ret)
			ret = authenticate(connection);
		if (ret == -EAGAIN && runner->stopping)
			ret = fail(-ECONNRESET, "the server is ending");
		if (ret == -EAGAIN && deadline_passed(connection->deadline))
			ret = fail(-ETIMEDOUT, "no answer came in time");
		if (ret != -EAGAIN)
			ret = judge(connection, ret);
	}
	if (ret)
		return ret;
	ret = link_start(&caller->link, gateway->owner->flags,
			 (struct wait_limits){ .stop_fd = gateway->stop_fd });
	if (ret == -EPROTO)
		library->count_refusal(gateway->owner, true);
	if (!ret)
		caller->sessions = &gateway->sessions;
	return ret;
}

/* Returns as a task's turn, but leaves the connection to be freed. */
static uint64_t take_turn(struct task *task)
{
	struct connection *connection = container_of(task, struct connection, caller.task);
	struct caller *caller = &connection->caller;
	int ret = caller->sessions ? 0 : set_up(connection);
	uint64_t due = TASK_OVER;

	if (ret == -EAGAIN)
		return connection->deadline;
	if (ret)
		refuse(connection, ret);
	else
		due = caller_turn(caller);
	if (due == TASK_OVER)
		task_end(task);
	return due;
}

static uint64_t take_shared_turn(struct task *task)
{
	uint64_t due = take_turn(task);

	if (due == TASK_OVER)
		connection_free(container_of(task, struct connection, caller.task));
	return due;
}

/* One at a time, or a crowd could take the spare descriptors from under a worker of UCX. */
static int make_own_runner(struct gateway *gateway, struct runner *runner)
{
	int ret;

	pthread_mutex_lock(&gateway->lock);
	ret = descriptors_check();
	if (!ret && (ret = runner_init(runner, gateway->owner->io, gateway->stop_fd)))
		runner_destroy(runner);
	pthread_mutex_unlock(&gateway->lock);
	return ret;
}

/* An unverified caller gets no runner, which would cost descriptors. */
static void *serve_alone(void *arg)
{
	struct connection *connection = arg;
	struct gateway *gateway = connection->gateway;
	int ret = judge(connection, authenticate(connection));
	struct runner runner;

	if (!ret)
		ret = make_own_runner(gateway, &runner);
	if (!ret) {
		runner_add(&runner, &connection->caller.task, take_turn);
		runner_close(&runner);
		runner_run(&runner);
		runner_destroy(&runner);
	}
	if (ret)
		refuse(connection, ret);
	/*
	 * Free the dlerror() text that UCX's search for modules leaves. Nobody joins this thread,
	 * so a leak check at the program's exit could run before the thread frees it.
	 */
	while (dlerror())
		;
	connection_free(connection);
	return NULL;
}

static struct runner *least_busy(struct gateway *gateway)
{
	struct runner *best = &gateway->shared[0].runner;

	for (unsigned int i = 1; i < gateway->nr_shared; i++) {
		struct runner *runner = &gateway->shared[i].runner;

		if (load_relaxed(&runner->nr_tasks) < load_relaxed(&best->nr_tasks))
			best = runner;
	}
	return best;
}

static int hand_over(struct connection *connection)
{
	pthread_t thread;
	int ret;

	if (!connection->port->carrier->blocks) {
		runner_add(least_busy(connection->gateway), &connection->caller.task,
			   take_shared_turn);
		return 0;
	}
	ret = thread_start(&thread, "stage-relay", serve_alone, connection);
	if (!ret)
		pthread_detach(thread);
	return ret;
}

static void start_connection(struct gateway *gateway, const struct port *port, int sock)
{
	struct connection *connection = calloc(1, sizeof(*connection));
	int ret;

	if (!connection) {
		socket_close(sock);
		return;
	}
	connection->gateway = gateway;
	connection->port = port;
	connection->deadline = stage_deadline(port->credentials.peer_timeout);
	link_init(&connection->caller.link, port->carrier, sock, true);
	connection->caller.link.wake = wake_connection;

	pthread_mutex_lock(&gateway->lock);
	if (gateway->nr_unverified == MAX_UNVERIFIED) {
		struct connection *oldest =
			list_first(&gateway->unverified, struct connection, unverified);

		shutdown(oldest->caller.link.control.sock, SHUT_RDWR);
		unlist_unverified(oldest);
	}
	list_add_tail(&gateway->unverified, &connection->unverified);
	gateway->nr_unverified++;
	gateway->nr_connections++;
	pthread_mutex_unlock(&gateway->lock);

	ret = descriptors_check();
	if (!ret)
		ret = hand_over(connection);
	if (ret) {
		refuse(connection, judge(connection, ret));
		connection_free(connection);
	}
}

static void *accept_connections(void *arg)
{
	struct gateway *gateway = arg;
	struct pollfd fds[1 + MAX_PORTS] = { { gateway->stop_fd, POLLIN } };

	for (unsigned int i = 0; i < gateway->nr_ports; i++)
		fds[1 + i] = (struct pollfd){ gateway->ports[i].sock, POLLIN };
	while (poll(fds, 1 + gateway->nr_ports, -1) < 0 || !fds[0].revents) {
		for (unsigned int i = 0; i < gateway->nr_ports; i++) {
			int sock = address_accept(gateway->ports[i].sock);

			/* Pause after EMFILE and the like, since the socket stays readable. */
			if (sock >= 0)
				start_connection(gateway, &gateway->ports[i], sock);
			else if (errno != EAGAIN && errno != ECONNABORTED)
				poll(fds, 1, ACCEPT_PAUSE_MS);
		}
	}
	return NULL;
}

static void *run_shared(void *runner)
{
	runner_run(runner);
	return NULL;
}

static int start_shared_runners(struct gateway *gateway)
{
	unsigned int wanted = min_u64(cpus_usable(), MAX_RUNNERS);

	for (; gateway->nr_shared < wanted; gateway->nr_shared++) {
		struct runner *runner = &gateway->shared[gateway->nr_shared].runner;
		int ret = runner_init(runner, gateway->owner->io, gateway->stop_fd);

		if (!ret)
			ret = thread_start(&gateway->shared[gateway->nr_shared].thread,
					   "stage-relay", run_shared, runner);
		if (ret) {
			runner_destroy(runner);
			return ret;
		}
	}
	return 0;
}

static void gateway_free(struct gateway *gateway)
{
	for (unsigned int i = 0; i < gateway->nr_shared; i++) {
		runner_close(&gateway->shared[i].runner);
		pthread_join(gateway->shared[i].thread, NULL);
		runner_destroy(&gateway->shared[i].runner);
	}
	for (unsigned int i = 0; i < gateway->nr_ports; i++) {
		fd_close(gateway->ports[i].sock);
		carrier_release(gateway->ports[i].carrier, &gateway->ports[i].credentials);
	}
	fd_close(gateway->stop_fd);
	sessions_destroy(&gateway->sessions);
	pthread_cond_destroy(&gateway->freed);
	pthread_mutex_destroy(&gateway->lock);
	free(gateway);
}

/* Writes the port that was bound into @url. */
static int add_port(struct gateway *gateway, char *url, const struct stage_open_opts *opts)
{
	struct port *port = &gateway->ports[gateway->nr_ports];
	int ret;

	if (gateway->nr_ports == MAX_PORTS)
		return fail(-E2BIG, "a server listens on at most %d addresses", MAX_PORTS);
	ret = carrier_prepare(url, opts, true, &port->carrier, &port->credentials);
	if (ret)
		return ret;
	gateway->nr_ports++;
	port->credentials.features = gateway->owner->features;
	port->sock = address_listen(url);
	if (port->sock < 0)
		return port->sock;
	return port->carrier->blocks ? 0 : start_shared_runners(gateway);
}

static int add_ports(struct gateway *gateway, char *urls, const struct stage_open_opts *opts)
{
	char given[STAGE_MAX_ENDPOINT + 1], url[STAGE_MAX_ENDPOINT + 1], *rest = given;
	size_t len = 0;

	memcpy(given, urls, sizeof(given));
	while (rest) {
		int ret;

		snprintf(url, sizeof(url), "%s", strsep(&rest, ","));
		ret = add_port(gateway, url, opts);
		if (ret)
			return ret;
		len += snprintf(urls + len, sizeof(given) - len, "%s%s", len ? "," : "", url);
		if (len >= sizeof(given))
			return fail(-E2BIG, "the addresses are too long to take their ports "
					    "(STAGE_MAX_ENDPOINT)");
	}
	return 0;
}

int gateway_start(struct stage_ctx *owner, char *urls, const struct stage_open_opts *opts,
		  struct gateway **gatewayp)
{
	struct gateway *gateway = calloc(1, sizeof(*gateway));
	int ret;

	if (!gateway)
		return fail_nomem();
	gateway->owner = owner;
	pthread_mutex_init(&gateway->lock, NULL);
	pthread_cond_init(&gateway->freed, NULL);
	list_init(&gateway->unverified);
	sessions_init(&gateway->sessions, owner);
	gateway->stop_fd = fd_own(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
	if (gateway->stop_fd < 0)
		ret = fail_errno("cannot create an eventfd");
	else
		ret = add_ports(gateway, urls, opts);
	if (!ret)
		ret = thread_start(&gateway->thread, "stage-gateway", accept_connections, gateway);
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
	for (unsigned int i = 0; i < gateway->nr_ports; i++)
		shutdown(gateway->ports[i].sock, SHUT_RDWR);
	pthread_mutex_lock(&gateway->lock);
	while (gateway->nr_connections)
		pthread_cond_wait(&gateway->freed, &gateway->lock);
	pthread_mutex_unlock(&gateway->lock);
	gateway_free(gateway);
}
