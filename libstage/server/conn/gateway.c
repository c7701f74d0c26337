/* What the network gateway asks of the server directly, on behalf of a proxy. */
#include "server/conn/memory.h"
#include "server/conn/refs.h"
#include "server/sched/lock.h"
#include "server/server.h"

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

int server_alloc_now(struct conn *conn, uint64_t size, struct stage_buffer_record *record)
{
	int ret;

	server_lock(conn->server);
	/* A chore may be freeing what a clear has dropped, or what a client has left. */
	while ((ret = alloc_for(conn, size, record)) == -ENOMEM &&
	       !list_empty(&conn->server->chores)) {
		chores_run(conn->server);
		server_unlock(conn->server);
		server_lock(conn->server);
	}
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
