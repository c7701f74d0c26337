/* Starting and ending a server, and connecting its embedded clients. */
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "io/fd.h"
#include "server/conn/accept.h"
#include "server/conn/close.h"
#include "server/conn/heirs.h"
#include "server/conn/memory.h"
#include "server/conn/refs.h"
#include "server/devices.h"
#include "server/gpu/cards.h"
#include "server/op/tuple.h"
#include "server/quota.h"
#include "server/ring/undo.h"
#include "server/sched/lock.h"
#include "server/sched/thread.h"
#include "server/server.h"
#include "server/snapshot/snapshots.h"

#define SMALLEST_DEFAULT_POOL (64 << 20)
#define LINGER		      (5 * STAGE_SEC)

static struct server *server_new(const struct server_config *config)
{
	struct server *server = aligned_alloc(_Alignof(struct server), sizeof(*server));

	if (!server)
		return NULL;
	memset(server, 0, sizeof(*server));
	pthread_mutex_init(&server->gate, NULL);
	server->slice.size = SLICE_STEPS;
	list_init(&server->chores);
	list_init(&server->unpublished);
	list_init(&server->polling.rings);
	list_init(&server->conns);
	list_init(&server->broken);
	list_init(&server->adopted);
	list_init(&server->heirs);
	list_init(&server->memory_waiters);
	list_init(&server->urgent_chores);
	hash_init(&server->maps_by_name);
	hash_init(&server->open_waiters);
	server->env = (struct map_env){ &tuple_ops,
					&server->records,
					.slice = &server->slice,
					.postpone = maps_postpone,
					.now = maps_now,
					.set_timer = maps_set_timer,
					.may_return = returns_are_pending };
	server->op_defs = op_defs;
	server->endpoint = *config->endpoint;
	server->started = clock_now();
	map_env_tick(&server->env, server->started);
	/* So that no token of an earlier server is one of this one's. */
	server->env.last_token = server->started;
	/* Likewise, so that a receipt from before a restart is known for that. */
	server->first_epoch = (uint32_t)(server->started / STAGE_MSEC);
	server->last_epoch = server->first_epoch;
	timers_init(&server->deadlines, server->started);
	timers_init(&server->map_timers, server->started);
	server->spin.disabled = config->opts->flags & STAGE_OPEN_NO_SPIN;
	server->wakeup.fd = -1;
	server->poller_bell[0] = -1;
	server->poller_bell[1] = -1;
	server->listener.sock = -1;
	server->arrivals.fd = -1;
	server->spare_fd = -1;
	return server;
}

int server_connect_embedded(struct server *server, const struct peer *peer,
			    struct embedded_memory *memory)
{
	struct conn *conn;
	int ret = conn_new(server, -1, peer, &conn);

	if (ret)
		return ret;
	ret = conn_share_memory(conn);
	if (ret < 0) {
		conn_free(conn);
		return ret;
	}
	fd_close(ret);
	*memory = (struct embedded_memory){ &server->pool.shm, server->pool.fd, conn->mem, conn };
	return 0;
}

void server_count_refusal(struct server *server, bool admitted)
{
	server_lock(server);
	++*(admitted ? &server->evicted : &server->refused);
	server_unlock(server);
}

static int connect_owner(struct server *server, struct embedded_memory *memory)
{
	int ret =
		server_connect_embedded(server, &(struct peer){ getpid(), geteuid(), -1 }, memory);

	server->owner = ret ? NULL : memory->conn;
	return ret;
}

static int open_pool(struct server *server, uint64_t limit)
{
	int ret;

	if (limit > STAGE_MAX_POOL)
		return fail(-E2BIG,
			    "a pool of %" PRIu64
			    " bytes is past the limit of %llu (STAGE_MAX_POOL)",
			    limit, STAGE_MAX_POOL);
	if (limit)
		return pool_init(&server->pool, limit, &server->records);

	/* Halve the default while address space is short, as under Valgrind. */
	limit = min_u64(pool_default_limit(), STAGE_MAX_POOL);
	do {
		ret = pool_init(&server->pool, limit, &server->records);
		limit /= 2;
	} while (ret && limit >= SMALLEST_DEFAULT_POOL);
	return ret;
}

/* How many results have left their maps, and not yet reached their rings. */
static uint64_t count_backlog(struct server *server)
{
	const struct server_ring *ring;
	uint64_t nr = 0;

	server_lock(server);
	for (uint64_t id = 0; (ring = id_table_next(&server->rings, &id));)
		nr += (uint32_t)ring->completed - ring->cq_tail;
	server_unlock(server);
	return nr;
}

/* Those tuples have left their maps, so this waits for as long as their readers make room. */
void server_deliver_backlog(struct server *server)
{
	uint64_t least = UINT64_MAX, deadline = 0, nr;

	while ((nr = count_backlog(server))) {
		if (nr < least)
			deadline = stage_deadline(LINGER);
		least = min_u64(least, nr);
		if (deadline_passed(deadline))
			return;
		usleep(1000);
	}
}

/* Whoever keeps a buffer may keep the pool's file, which should then hold nothing else. */
static void leave_only_buffers_in_hand(struct server *server)
{
	struct conn *conn;

	server_lock(server);
	heirs_collect(server);
	server->left_buffers = !list_empty(&server->heirs);
	list_for_each(conn, &server->conns, link) {
		refs_collect_released(conn);
		server->left_buffers |= conn != server->owner && conn->refs.count;
	}
	chores_finish(server);
	pool_trim(&server->pool);
	server_unlock(server);
}

bool server_left_buffers(const struct server *server)
{
	return server->left_buffers;
}

static void server_stop(struct server *server)
{
	struct server_ring *ring;
	struct named_map *named;
	struct conn *conn, *next;

	snapshots_stop(server);
	state_hold_maps(server);
	server_deliver_backlog(server);
	server_thread_stop(server);
	accept_stop(server);

	/* Stop all rings first, so that clients get -ECONNRESET and not -ECANCELED or -EIDRM. */
	server_lock(server);
	chores_finish(server);
	state_await_copies(server);
	for (uint64_t id = 0; (ring = id_table_next(&server->rings, &id));)
		ring->stopped = true;
	server_unlock(server);
	state_capture(server);
	server_lock(server);
	chores_finish(server);
	list_for_each(conn, &server->conns, link) {
		if (conn->mem && server->snapshots && server->snapshots->saves_soon)
			store_release(&conn->mem->header.answered_all, 1);
		conn_close(conn, true);
	}
	for (uint64_t id = 0; (named = id_table_next(&server->maps, &id));)
		maps_remove(named, NULL);
	chores_finish(server);
	server_unlock(server);
	state_write(server);
	gpus_stop(server);
	if (server->pool.shm.base)
		leave_only_buffers_in_hand(server);

	/* Nothing allocates or discards from here on, so clients' buffers keep their bytes. */
	list_for_each_safe(conn, next, &server->conns, link)
		if (!conn_is_embedded(conn))
			conn_free(conn);
	heirs_drop_all(server);
	loop_free(server->loop);
	server->loop = NULL;
}

static void server_free(struct server *server)
{
	if (server->owner)
		conn_free(server->owner);
	/* Closed this late, since a release in another thread may still write to it. */
	fd_close(server->wakeup.fd);
	fd_close(server->poller_bell[0]);
	fd_close(server->poller_bell[1]);
	devices_destroy(server);
	quotas_destroy(server);
	free(server->snapshots);
	pool_destroy(&server->pool);
	id_table_destroy(&server->rings);
	id_table_destroy(&server->maps);
	hash_destroy(&server->maps_by_name);
	hash_destroy(&server->open_waiters);
	recycler_empty(&server->records);
	pthread_mutex_destroy(&server->gate);
	free(server);
}

int server_start(const struct server_config *config, struct embedded_memory *memory)
{
	struct server *server;
	int ret;

	server = server_new(config);
	if (!server)
		return fail_nomem();
	ret = open_pool(server, config->opts->pool_limit);
	ret = ret ?: snapshots_init(server, config->io);
	ret = ret ?: quotas_init(server, config->opts);
	ret = ret ?: devices_init(server, config);
	ret = ret ?: loop_new(config->io, &server->loop);
	ret = ret ?: doorbell_pair(server->poller_bell);
	ret = ret ?: connect_owner(server, memory);
	ret = ret ?: accept_start(server, config->opts->mode ?: 0600);
	ret = ret ?: state_restore(server, config->opts);
	ret = ret ?: server_thread_start(server);
	if (ret) {
		server_stop(server);
		server_free(server);
		return ret;
	}
	return 0;
}

void server_hang_up(struct conn *conn, bool orderly)
{
	struct server *server = conn->server;

	if (conn == server->owner) {
		server_stop(server);
		return;
	}
	server_lock(server);
	conn_close(conn, orderly);
	/*
	 * The caller frees its rings next, which would drop the results that are yet to be undone.
	 */
	while (chore_is_due(&conn->closing)) {
		server_unlock(server);
		server_help(server);
		server_lock(server);
	}
	server_unlock(server);
}

void server_free_conn(struct conn *conn)
{
	if (conn == conn->server->owner)
		server_free(conn->server);
	else
		conn_free(conn);
}

void server_wake_for_release(struct conn *conn)
{
	server_lock(conn->server);
	memory_watch_releases(conn);
	server_unlock(conn->server);
}

struct server *server_of(const struct conn *conn)
{
	return conn->server;
}
