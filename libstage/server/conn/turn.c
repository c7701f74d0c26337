#include "server/conn/turn.h"
#include "io/barrier.h"
#include "server/conn/conn.h"
#include "server/ring/request.h"
#include "server/ring/ring.h"

#define FIRST_PATIENCE	 (250 * STAGE_MSEC)
#define LONGEST_PATIENCE (16 * STAGE_SEC)
/* The patience grows by this factor, and the others then pass for this many times as long. */
#define BACKOFF 4
/* A client that waits in short slices keeps its turn if it asks again so soon. */
#define ABSENCE (100 * STAGE_MSEC)

static void set_reserving(struct server *server, bool reserving)
{
	struct conn *conn;

	if (server->turn.reserving == reserving)
		return;
	server->turn.reserving = reserving;
	list_for_each(conn, &server->conns, link)
		if (conn->mem)
			store_relaxed(&conn->mem->header.memory_reserved, reserving);
}

static void begin(struct server *server, struct request *req)
{
	server->turn = (struct turn){ req->alloc.size ?: 1, req->ring->conn->serial, req,
				      server->turn.number + 1, .patience = FIRST_PATIENCE };
	pool_mark_old(&server->pool);
}

static void end(struct server *server)
{
	set_reserving(server, false);
	server->turn = (struct turn){ .number = server->turn.number + 1 };
}

static void give_way(struct server *server)
{
	struct turn *turn = &server->turn;

	turn->rests_until = server_now(server) + BACKOFF * turn->patience;
	turn->patience = min_u64(BACKOFF * turn->patience, LONGEST_PATIENCE);
	pool_mark_old(&server->pool);
	set_reserving(server, false);
}

static void schedule_review(struct server *server)
{
	uint64_t due = turn_deadline(&server->turn);

	server->wake_thread |= due && due < server->wake_at;
}

bool turn_review(struct server *server)
{
	struct request *oldest = list_first(&server->memory_waiters, struct request, alloc.link);
	const struct pool *pool = &server->pool;
	struct turn *turn = &server->turn;
	bool was_reserving = turn->reserving;
	uint64_t now;

	if (!turn->size && !oldest)
		return false;
	now = server_now(server);
	if (turn->size && !turn->req && now >= turn->absent_until) {
		end(server);
		/* All get one try before the next turn begins. */
		return true;
	}
	if (!turn->size)
		begin(server, oldest);
	if (now < turn->rests_until ||
	    pool->old_bytes + pool_rounded_size(pool, turn->size) > pool->limit)
		return false;
	if (!was_reserving || pool->used < turn->least_used) {
		turn->least_used = pool->used;
		turn->gives_way_at = now + turn->patience;
		set_reserving(server, true);
		schedule_review(server);
	} else if (now >= turn->gives_way_at) {
		give_way(server);
	}
	return !turn->reserving;
}

uint64_t turn_deadline(const struct turn *turn)
{
	return earlier_deadline(turn->reserving ? turn->gives_way_at : 0,
				turn->req ? 0 : turn->absent_until);
}

static bool is_asked_again(const struct turn *turn, const struct conn *conn, uint64_t size)
{
	return !turn->req && turn->conn == conn->serial && turn->size == (size ?: 1);
}

bool turn_is_for(const struct turn *turn, const struct request *req)
{
	return turn->req == req || is_asked_again(turn, req->ring->conn, req->alloc.size);
}

void turn_leave(struct request *req, int res)
{
	struct server *server = req->ring->server;

	if (!turn_is_for(&server->turn, req))
		return;
	if (res == -ETIMEDOUT) {
		server->turn.req = NULL;
		server->turn.absent_until = server_now(server) + ABSENCE;
		schedule_review(server);
		return;
	}
	end(server);
	/* Those that it held up are to be tried again. */
	server->pool.freed++;
}

void turn_note_refusal(struct conn *conn, uint64_t size)
{
	uint64_t number = conn->server->turn.number;

	if (conn->refused_in_turn != number || size < conn->least_refused)
		conn->least_refused = size;
	conn->refused_in_turn = number;
}

/* A client that was refused as little before is not surprised, and is probably trying again. */
bool turn_refuses(const struct conn *conn, uint64_t size)
{
	const struct turn *turn = &conn->server->turn;

	return turn->reserving && conn->refused_in_turn == turn->number &&
	       size >= conn->least_refused && !is_asked_again(turn, conn, size);
}
