#include "server/conn/gateway.h"
#include "server/conn/close.h"
#include "server/conn/memory.h"
#include "server/conn/refs.h"
#include "server/handle.h"
#include "server/maps.h"
#include "server/sched/lock.h"

void server_set_waker(struct conn *conn, struct waker *waker)
{
	server_lock(conn->server);
	if (conn->waker)
		list_del(&conn->waker->memory_watch);
	if (waker)
		list_init(&waker->memory_watch);
	conn->waker = waker;
	server_unlock(conn->server);
}

/* False if the slice ran out first. */
static bool nack_some(struct conn *conn)
{
	bool done;

	server_lock(conn->server);
	done = conn_nack_slice(conn);
	server_unlock(conn->server);
	return done;
}

void server_report_missing(struct conn *conn)
{
	const struct named_map *reported = NULL;
	struct handle *handle;

	while (!nack_some(conn))
		;
	server_lock(conn->server);
	for (uint64_t id = 0; (handle = id_table_next(&conn->handles, &id));) {
		if (handle->watched && handle->named != reported) {
			handle_report_failure(handle);
			reported = handle->named;
		}
	}
	server_unlock(conn->server);
}

void memory_watches_serve(struct server *server)
{
	const struct pool *pool = &server->pool;
	struct waker *waker, *next;

	list_for_each_safe(waker, next, &server->memory_watches, memory_watch) {
		if (server->turn.reserving || pool->freed == waker->freed_when_refused ||
		    pool->used + waker->memory_wanted > pool->limit)
			continue;
		list_del(&waker->memory_watch);
		store_release(&waker->memory_freed, true);
		waker->wake(waker);
	}
}

/* As a request that does not wait: those that do come first. */
static int alloc_in_turn(struct conn *conn, uint64_t size, struct buffer **bufferp)
{
	int ret;

	memory_serve_waiters(conn->server);
	if (turn_refuses(conn, size))
		return fail(-ENOMEM, "the pool's free memory is kept for a request that waits");
	ret = memory_alloc(conn->server, size, bufferp);
	if (ret)
		turn_note_refusal(conn, size);
	return ret;
}

static int alloc_for(struct conn *conn, uint64_t size, struct stage_buffer_record *record)
{
	struct server *server = conn->server;
	struct buffer *buffer;
	int ret;

	if (conn->closed)
		return fail(-ECONNRESET, "the server has closed this connection");
	if (size > STAGE_MAX_POOL)
		return fail(-E2BIG, "a tensor is past the limit of STAGE_MAX_POOL");
	refs_collect_released(conn);
	ret = refs_reserve(conn, 1);
	if (!ret)
		ret = alloc_in_turn(conn, size, &buffer);
	if (ret)
		return ret;
	server->wake_thread |= pool_overgrown(&server->pool);
	*record = (struct stage_buffer_record){ buffer->offset, ref_grant(conn, buffer) };
	return 0;
}

/* -EAGAIN if it has worked on the chores instead. */
static int try_alloc(struct conn *conn, uint64_t size, uint64_t wanted,
		     struct stage_buffer_record *record)
{
	struct server *server = conn->server;
	struct waker *waker = conn->waker;
	bool was_watching;
	int ret;

	server_lock(server);
	was_watching = !list_empty(&waker->memory_watch);
	/* Watch first, so that a failure asks all clients to tell of their releases. */
	if (wanted && !was_watching)
		list_add_tail(&server->memory_watches, &waker->memory_watch);
	ret = alloc_for(conn, size, record);
	if (ret == -ENOMEM && !list_empty(&server->chores)) {
		chores_run(server);
		ret = -EAGAIN;
	}
	if (ret == -ENOMEM && wanted) {
		waker->memory_wanted =
			was_watching ? min_u64(waker->memory_wanted, wanted) : wanted;
		/* After another's turn it tries again, even if nothing has been freed. */
		waker->freed_when_refused = server->pool.freed - server->turn.reserving;
	} else if (!was_watching) {
		list_del(&waker->memory_watch);
	}
	server_unlock(server);
	return ret;
}

int server_alloc_now(struct conn *conn, uint64_t size, uint64_t wanted,
		     struct stage_buffer_record *record)
{
	int ret;

	/* A chore may be freeing what a clear has dropped, or what a client has left. */
	while ((ret = try_alloc(conn, size, wanted, record)) == -EAGAIN)
		;
	return ret;
}

int server_charge(struct conn *conn, int64_t bytes)
{
	int ret = 0;

	server_lock(conn->server);
	if (bytes > 0)
		ret = memory_charge(conn->server, bytes);
	else
		pool_uncharge(&conn->server->pool, -bytes);
	server_unlock(conn->server);
	return ret;
}

uint64_t server_pool_limit(struct conn *conn)
{
	uint64_t limit;

	server_lock(conn->server);
	limit = conn->server->pool.limit;
	server_unlock(conn->server);
	return limit;
}

void server_watch_demand(struct conn *conn, uint32_t id, struct demand_watch *watch)
{
	const struct handle *handle;

	server_lock(conn->server);
	handle = handle_find(conn, id);
	if (handle) {
		*watch = (struct demand_watch){ .conn = conn, .named = handle->named };
		watch->named->refs++;
		list_add_tail(&watch->named->demand_watches, &watch->link);
	}
	server_unlock(conn->server);
}

void server_unwatch_demand(struct demand_watch *watch)
{
	if (!watch->named)
		return;
	server_lock(watch->conn->server);
	list_del(&watch->link);
	named_map_unref(watch->named);
	server_unlock(watch->conn->server);
	*watch = (struct demand_watch){ 0 };
}

void demand_announce(const struct request *req)
{
	struct demand_watch *watch;

	list_for_each(watch, &req->handle->named->demand_watches, link) {
		struct waker *waker = watch->conn->waker;
		uint32_t nr = watch->demand.nr_reads;

		if (nr < DEMAND_KEYS)
			watch->demand.keys[nr] = req->map.key;
		store_relaxed(&watch->demand.nr_reads, min_u64(nr, DEMAND_KEYS) + 1);
		if (!nr && waker)
			waker->wake(waker);
	}
}

void server_take_demand(struct demand_watch *watch, struct demand *demand)
{
	server_lock(watch->conn->server);
	*demand = watch->demand;
	store_relaxed(&watch->demand.nr_reads, 0);
	server_unlock(watch->conn->server);
}

bool server_is_demanded(const struct demand_watch *watch, const int64_t *key)
{
	const struct map_entry *entry;
	const struct map *map;
	bool demanded;

	if (!watch->named)
		return false;
	map = &watch->named->map;
	server_lock(watch->conn->server);
	entry = key ? map_find(map, *key) : NULL;
	if (key)
		demanded = entry && !list_empty(&entry->readers) &&
			   (entry->state == ENTRY_ABSENT || entry->state == ENTRY_INCOMPLETE);
	else
		demanded = map->counts.parked_any_reads > map->counts.arriving;
	server_unlock(watch->conn->server);
	return demanded;
}

/* Says no wherever the put might fail in another way, so that the engine words that. */
static bool must_wait(const struct map *map, const int64_t *key, unsigned int nr_tensors)
{
	return !map_has_slot(map) && map_is_backed_up(map) && !map->failure && !map_finished(map) &&
	       !map->config.memory_limit && !(key && map_find(map, *key)) &&
	       nr_tensors == (unsigned int)__builtin_popcountll(map->all_fields);
}

bool server_put_must_wait(struct conn *conn, uint32_t id, const int64_t *key,
			  unsigned int nr_tensors)
{
	const struct handle *handle;
	bool must;

	server_lock(conn->server);
	handle = handle_find(conn, id);
	must = handle && must_wait(&handle->named->map, key, nr_tensors);
	server_unlock(conn->server);
	return must;
}
