/* Handing out pool memory: finding more when it is short, waiting for it, saying who has it. */
#include <inttypes.h>
#include <stdio.h>

#include "gpu/pool.h"
#include "server/conn/heirs.h"
#include "server/conn/memory.h"
#include "server/conn/refs.h"
#include "server/conn/shelf.h"
#include "server/maps.h"
#include "server/op/explain.h"
#include "server/ring/complete.h"

#define NAMED_HOLDERS 3

struct holder {
	uint64_t bytes;
	const char *map;
	const struct peer *peer;
};

static void rank_holder(struct holder *top, struct holder holder)
{
	for (int i = 0; i < NAMED_HOLDERS; i++) {
		if (holder.bytes > top[i].bytes) {
			struct holder displaced = top[i];

			top[i] = holder;
			holder = displaced;
		}
	}
}

static const char *format_holders(struct server *server, char *text, size_t size)
{
	struct holder top[NAMED_HOLDERS] = { 0 };
	const struct named_map *named;
	const struct conn *conn;
	size_t len = 0;

	for (uint64_t id = 0; (named = id_table_next(&server->maps, &id));)
		rank_holder(top, (struct holder){ (named->gpu ? 0 : named->map.counts.bytes) +
							  named->map.counts.parked_bytes,
						  named->desc->map.name });
	list_for_each(conn, &server->conns, link)
		rank_holder(top, (struct holder){ conn->ref_bytes, NULL, &conn->peer });

	text[0] = '\0';
	for (int i = 0; i < NAMED_HOLDERS && top[i].bytes; i++) {
		len += snprintf(text + len, size - len, "%s",
				i ? ", " : "; the largest holders are ");
		if (!top[i].peer)
			len += snprintf(text + len, size - len, "map \"%s\"", top[i].map);
		else
			len += snprintf(text + len, size - len, "process %d%s%s", top[i].peer->pid,
					top[i].peer->host[0] ? " on " : "", top[i].peer->host);
		len += snprintf(text + len, size - len, " (%" PRIu64 " bytes)", top[i].bytes);
	}
	return text;
}

static __cold int explain_shortage(struct server *server, int err, uint64_t size)
{
	char holders[NAMED_HOLDERS * (STAGE_MAX_NAME + 80)];
	const struct pool *pool = &server->pool;
	const char *why = "";

	if (pool->used + pool_rounded_size(pool, size) <= pool->limit)
		why = server->turn.reserving ? ", and the rest is kept for a request that waits" :
					       ", but lie scattered";
	/* While there are chores, -ENOMEM only makes the request try again. */
	server->memory_refusals += err != -ENOMEM || list_empty(&server->chores);
	return fail(err,
		    "the pool cannot supply %" PRIu64 " bytes: %" PRIu64
		    " are in use, of a limit of %" PRIu64 "%s%s",
		    size, pool->used, pool->limit, why,
		    format_holders(server, holders, sizeof(holders)));
}

void memory_watch_releases(struct conn *conn)
{
	if (conn->mem && !list_empty(&conn->server->memory_waiters))
		announce_sleep(&conn->mem->header.server_asleep);
	refs_collect_released(conn);
}

static __cold void reclaim(struct server *server)
{
	struct conn *conn;

	list_for_each(conn, &server->conns, link) {
		memory_watch_releases(conn);
		shelves_take_back(conn);
	}
	heirs_collect(server);
}

int memory_charge_slowly(struct server *server, uint64_t size)
{
	reclaim(server);
	return pool_charge(&server->pool, size) ? 0 : explain_shortage(server, -ENOMEM, size);
}

int memory_alloc(struct server *server, uint64_t size, struct buffer **bufferp)
{
	int ret = pool_alloc(&server->pool, size, bufferp);

	server_assert_locked(server);
	if (ret != -ENOSPC)
		return ret;
	reclaim(server);
	ret = pool_alloc(&server->pool, size, bufferp);
	return ret == -ENOSPC ? explain_shortage(server, -ENOMEM, size) : ret;
}

/* More would break the bound on resident memory, and leave posted puts no overdraft. */
int memory_alloc_for_return(struct server *server, uint64_t size, struct buffer **bufferp)
{
	int ret;

	server->pool.grace = server->pool.limit / 8;
	ret = memory_alloc(server, size, bufferp);
	server->pool.grace = 0;
	return ret;
}

int memory_grant(struct request *req, struct buffer *buffer)
{
	const struct gpu_segment *segment = buffer_segment(buffer);
	struct conn *conn = req->ring->conn;
	int ret = refs_reserve(conn, 1);
	struct stage_buffer_record *record = ret ? NULL : reply_reserve(req, sizeof(*record));

	if (!record) {
		buffer_unref(buffer);
		return ret ?: fail_nomem();
	}
	*record = (struct stage_buffer_record){ buffer->offset, ref_grant(conn, buffer),
						segment ? segment->id : 0 };
	return 0;
}

int memory_grant_reply(struct conn *conn, struct stage_tensor_record *record)
{
	struct pool *pool = &conn->server->pool;
	struct buffer *buffer;
	int ret = refs_reserve(conn, 1);

	if (ret)
		return ret;
	pool->grace = pool->limit;
	ret = memory_alloc(conn->server, record->nbytes, &buffer);
	pool->grace = 0;
	if (ret)
		return ret;
	record->offset = buffer->offset;
	record->ref = ref_grant(conn, buffer);
	return 0;
}

/* Returns as pool_alloc(), and on success leaves the reply ready to send. */
static int grant_buffer(struct request *req)
{
	struct server *server = req->ring->server;
	struct buffer *buffer;
	int ret = pool_alloc(&server->pool, req->alloc.size, &buffer);

	if (ret)
		return ret;
	server->wake_thread |= pool_overgrown(&server->pool);
	return memory_grant(req, buffer);
}

/* The error that the put would get once it had its memory, if that is certain. */
static int put_is_doomed(const struct request *req)
{
	const struct named_map *named = req->alloc.named;
	const char *name;

	if (!named)
		return 0;
	name = named->desc->map.name;
	if (!named->id)
		return explain_removed(named);
	if (named->map.failure && named->abort_message)
		return fail(named->map.failure, "%s", named->abort_message);
	if (named->map.failure)
		return fail(named->map.failure, "put in map \"%s\": the map was aborted", name);
	/* With groups, a put may still add to a key. */
	if (map_finished(&named->map) && !named->map.groups)
		return fail(-EPIPE, "put in map \"%s\": the map is finished", name);
	return 0;
}

static int wait_for_memory(struct request *req)
{
	struct server *server = req->ring->server;
	int ret = put_is_doomed(req);

	if (ret)
		return ret;
	if (req->alloc.named)
		req->alloc.named->refs++;
	if (turn_is_for(&server->turn, req))
		server->turn.req = req;
	/* If reclaim() frees anything, server_unlock() tries the request again. */
	list_add_tail(&server->memory_waiters, &req->alloc.link);
	reclaim(server);
	return OP_HANDLED;
}

static void collect_all_released(struct server *server)
{
	struct conn *conn;

	list_for_each(conn, &server->conns, link)
		refs_collect_released(conn);
}

int memory_request(struct request *req, uint64_t size, bool wait)
{
	struct server *server = req->ring->server;
	struct conn *conn = req->ring->conn;
	bool shelved = shelves_may_stock(server, size), held;
	int ret;

	server_assert_locked(server);
	req->alloc.size = size;
	/* A consumer that is busy with its next buffer has not yet told of releasing the last. */
	if (!shelved)
		collect_all_released(server);
	/* Memory may have been freed since the lock was taken, and those who wait come first. */
	memory_serve_waiters(server);
	held = wait ? server->turn.reserving && !turn_is_for(&server->turn, req) :
		      turn_refuses(conn, size);
	ret = held ? -ENOSPC : grant_buffer(req);
	if (!ret && shelved)
		shelves_note_miss(conn, size);
	/* A request for more than the pool's limit fails at once. */
	if (ret == -ENOSPC && wait && pool_rounded_size(&server->pool, size) <= server->pool.limit)
		return wait_for_memory(req);
	if (ret == -ENOSPC && !held) {
		reclaim(server);
		memory_serve_waiters(server);
		ret = turn_refuses(conn, size) ? -ENOSPC : grant_buffer(req);
	}
	if (ret != -ENOSPC) {
		turn_leave(req, ret);
		return ret;
	}
	turn_note_refusal(conn, size);
	return explain_shortage(server, -ENOMEM, size);
}

static void end_wait(struct request *req, int res)
{
	list_del(&req->alloc.link);
	if (req->alloc.named)
		named_map_unref(req->alloc.named);
	turn_leave(req, res);
	request_finish(req, res);
}

void memory_cancel_wait(struct request *req, int res)
{
	if (res == -ETIMEDOUT)
		explain_shortage(req->ring->server, res, req->alloc.size);
	end_wait(req, res);
}

static void end_doomed_waits(struct server *server)
{
	struct request *req, *next;
	int res;

	server->map_has_changed = false;
	list_for_each_safe(req, next, &server->memory_waiters, alloc.link)
		if ((res = put_is_doomed(req)))
			end_wait(req, res);
}

static void try_waiter(struct request *req)
{
	int ret = grant_buffer(req);

	if (ret != -ENOSPC)
		end_wait(req, ret);
}

void memory_serve_waiters(struct server *server)
{
	struct request *req, *next;

	server_assert_locked(server);
	if (!server->turn.size && list_empty(&server->memory_waiters))
		return;
	if (server->map_has_changed)
		end_doomed_waits(server);
	if (!turn_review(server) && server->pool.freed == server->freed_when_served)
		return;
	if (server->turn.req)
		try_waiter(server->turn.req);
	if (!server->turn.reserving)
		list_for_each_safe(req, next, &server->memory_waiters, alloc.link)
			try_waiter(req);
	server->freed_when_served = server->pool.freed;
	/* The turn may have ended. */
	if (!server->turn.size)
		turn_review(server);
}
