/*
 * Buffers allocated ahead of a client's need, so that a steady stream never waits for one.
 *
 * They lie in shared memory and not in the client's own, so the server can take them back from a
 * client that is idle or stopped. A shelf grows deeper each time that it is found empty.
 */
#include "server/conn/shelf.h"
#include "server/conn/refs.h"
#include "threads/copy.h"

#define SHELF_BYTES (16 << 20)
#define MIN_DEPTH   4 /* that even the largest buffers may reach */
#define LARGE_BYTES (2 << 20)

static struct stage_shelf *shared_shelf(const struct conn *conn, size_t index)
{
	return &conn->mem->header.shelves[index];
}

/* A forged head can only make the shelf look full. */
static uint32_t on_shelf(const struct shelf *shelf, uint32_t head)
{
	return min_u64(shelf->tail - head, shelf->depth);
}

static void take_back(struct conn *conn, size_t index)
{
	struct shelf *shelf = &conn->shelves[index];
	uint32_t head = exchange(&shared_shelf(conn, index)->head, shelf->tail);

	if (shelf->tail - head > shelf->depth)
		conn_break(conn);
	else
		for (; head != shelf->tail; head++)
			ref_drop(conn, shelf->refs[head % STAGE_SHELF_SLOTS]);
	shelf->size = 0;
	/* Clear the size, or the client would stop here when that size is on another shelf. */
	store_relaxed(&shared_shelf(conn, index)->size, 0);
	shelf->depth = 0;
	conn->stocked &= ~BIT(index);
}

void shelves_take_back(struct conn *conn)
{
	server_assert_locked(conn->server);
	for_each_bit(index, conn->stocked)
		take_back(conn, index);
}

void shelves_take_back_idle(struct conn *conn)
{
	server_assert_locked(conn->server);
	for_each_bit(index, conn->stocked) {
		struct shelf *shelf = &conn->shelves[index];
		uint32_t head = load_relaxed(&shared_shelf(conn, index)->head);

		if (head == shelf->idle_head)
			take_back(conn, index);
		shelf->idle_head = head;
	}
}

static size_t least_needed(const struct conn *conn)
{
	size_t victim = 0;

	for (size_t index = 0; index < STAGE_NR_SHELVES; index++) {
		const struct shelf *shelf = &conn->shelves[index], *best = &conn->shelves[victim];

		/* Prefer an unstocked shelf: one that is in use has no recent miss either. */
		if (!shelf->depth != !best->depth ? !shelf->depth :
						    shelf->last_miss < best->last_miss)
			victim = index;
	}
	return victim;
}

bool shelves_may_stock(const struct server *server, uint64_t size)
{
	return size < LARGE_BYTES || !server->spin.disabled;
}

static uint64_t greatest_depth(uint64_t size)
{
	/* A buffer of such a size would leave the cache while it waited behind others. */
	if (size >= PARALLEL_COPY_MIN && size <= CACHED_COPY_MAX)
		return 1;
	return min_u64(max_u64(SHELF_BYTES / size, MIN_DEPTH), STAGE_SHELF_SLOTS);
}

void shelves_note_miss(struct conn *conn, uint64_t size)
{
	struct shelf *shelf;
	size_t index = 0;

	server_assert_locked(conn->server);
	size = shelf_size(size);
	while (index < STAGE_NR_SHELVES && conn->shelves[index].size != size)
		index++;
	if (index < STAGE_NR_SHELVES) {
		shelf = &conn->shelves[index];
		shelf->depth = min_u64(shelf->depth * 2 ?: 1, greatest_depth(size));
		shelf->idle_head = shelf->tail - STAGE_SHELF_SLOTS - 1;
		conn->stocked |= BIT(index);
	} else {
		/* On the first request for a size, remember it but stock nothing. */
		index = least_needed(conn);
		take_back(conn, index);
		shelf = &conn->shelves[index];
		shelf->size = size;
		store_relaxed(&shared_shelf(conn, index)->size, size);
	}
	shelf->last_miss = ++conn->misses;
}

/* Allocates ahead only while the pool is at most half full. */
static bool stock_one(struct conn *conn, size_t index)
{
	struct shelf *shelf = &conn->shelves[index];
	struct stage_shelf *shared;
	struct pool *pool = &conn->server->pool;
	uint32_t slot = shelf->tail % STAGE_SHELF_SLOTS;
	struct buffer *buffer;

	if (pool->used + shelf->size > pool->limit / 2 || refs_reserve(conn, 1) ||
	    pool_alloc(pool, shelf->size, &buffer))
		return false;
	shared = shared_shelf(conn, index);
	shelf->refs[slot] = ref_grant(conn, buffer);
	store_relaxed(&shared->slots[slot].offset, buffer->offset);
	store_relaxed(&shared->slots[slot].ref, shelf->refs[slot]);
	shelf->tail++;
	return true;
}

void shelves_restock(struct conn *conn)
{
	server_assert_locked(conn->server);
	if (!list_empty(&conn->server->memory_waiters) || conn->server->turn.size)
		return;
	for_each_bit(index, conn->stocked) {
		struct shelf *shelf = &conn->shelves[index];
		/* Acquires the client's reads of the slots that are about to be rewritten. */
		uint32_t head = load_acquire(&shared_shelf(conn, index)->head), tail = shelf->tail;

		while (on_shelf(shelf, head) < shelf->depth && stock_one(conn, index))
			;
		/* Releases the slots and the size. */
		if (shelf->tail != tail)
			store_release(&shared_shelf(conn, index)->tail, shelf->tail);
	}
}

struct shelved shelves_count(const struct conn *conn)
{
	struct shelved sum = { 0 };

	server_assert_locked(conn->server);
	for_each_bit(index, conn->stocked) {
		const struct shelf *shelf = &conn->shelves[index];
		uint64_t nr = on_shelf(shelf, load_relaxed(&shared_shelf(conn, index)->head));

		sum.buffers += nr;
		sum.bytes += nr * pool_rounded_size(&conn->server->pool, shelf->size);
	}
	return sum;
}
