#include "server/gateway.h"
#include "server/conn/close.h"
#include "server/conn/memory.h"
#include "server/conn/refs.h"
#include "server/handle.h"
#include "server/maps.h"
#include "server/sched/lock.h"

void server_set_waker(struct conn *conn, struct waker *waker)
{
	server_lock(conn->server);
	if (waker)
		list_init(&waker->admitted);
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

/* As a request that does not wait: those that do come first. */
static int alloc_in_turn(struct conn *conn, uint64_t size, bool could_wait, struct buffer **bufferp)
{
	int ret;

	memory_serve_waiters(conn->server);
	if (could_wait ? conn->server->turn.reserving : turn_refuses(conn, size))
		return fail(-ENOMEM, "the pool's free memory is kept for a request that waits");
	ret = memory_alloc(conn->server, size, bufferp);
	if (ret)
		turn_note_refusal(conn, size);
	return ret;
}

static int alloc_for(struct conn *conn, uint64_t size, uint16_t flags,
		     struct stage_buffer_record *record)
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
	if (ret)
		return ret;
	if (flags & STAGE_SQE_UNDELIVERED)
		ret = memory_alloc_for_return(server, size, &buffer);
	else
		ret = alloc_in_turn(conn, size, flags & STAGE_SQE_WAIT, &buffer);
	if (ret)
		return ret;
	server->wake_thread |= pool_overgrown(&server->pool);
	*record = (struct stage_buffer_record){ buffer->offset, ref_grant(conn, buffer) };
	return 0;
}

int server_alloc_now(struct conn *conn, uint64_t size, uint16_t flags,
		     struct stage_buffer_record *record)
{
	struct server *server = conn->server;
	bool again;
	int ret;

	/* A chore may be freeing what a clear has dropped, or what a client has left. */
	do {
		server_lock(server);
		ret = alloc_for(conn, size, flags, record);
		again = ret == -ENOMEM && !list_empty(&server->chores);
		if (again)
			chores_run(server);
		server_unlock(server);
	} while (again);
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
