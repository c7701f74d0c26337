/* A client's references to buffers. It knows them by number, and the server keeps the counts. */
#include "server/conn/refs.h"

/* Mapping every link would cost the server 64 MiB of address space for each client. */
static __cold int map_more_links(struct conn *conn, uint32_t nr_refs)
{
	int ret = shm_remap(&conn->shm, ctx_mem_size(round_up_pow2(max_u64(nr_refs, 4096))));

	conn->mem = (void *)conn->shm.base;
	return ret;
}

int refs_reserve(struct conn *conn, unsigned int nr)
{
	server_assert_locked(conn->server);
	if (unlikely(conn->refs.count + nr > STAGE_MAX_REFS))
		return fail(-E2BIG, "a context is limited to %d buffers in hand (STAGE_MAX_REFS)",
			    STAGE_MAX_REFS);
	if (unlikely(ctx_mem_size(conn->refs.count + nr) > conn->shm.size) &&
	    map_more_links(conn, conn->refs.count + nr))
		return -ENOMEM;
	return id_table_reserve(&conn->refs, nr);
}

uint32_t ref_grant(struct conn *conn, struct buffer *buffer)
{
	server_assert_locked(conn->server);
	conn->ref_bytes += buffer->zone ? buffer->size : 0;
	return id_table_add(&conn->refs, buffer);
}

bool ref_drop(struct conn *conn, uint32_t ref)
{
	struct buffer *buffer = id_table_get(&conn->refs, ref);

	server_assert_locked(conn->server);
	if (unlikely(!buffer))
		return false;
	id_table_del(&conn->refs, ref);
	conn->ref_bytes -= buffer->zone ? buffer->size : 0;
	buffer_unref(buffer);
	return true;
}

/* True if it has left some for later. Each step ends a reference, so even a forged cycle ends. */
static bool drop_released(struct conn *conn, uint32_t ref)
{
	uint32_t left = REFS_AT_ONCE;

	for (; ref && left && ref_drop(conn, ref); left--)
		ref = load_relaxed(&conn->mem->links[ref]);
	if (unlikely(ref && left))
		conn_break(conn);
	conn->next_released = left ? 0 : ref;
	return !left;
}

/* Acquires the links, and the client's last accesses to the buffers. */
static uint32_t take_released(const struct conn *conn)
{
	return exchange(&conn->mem->header.released, 0);
}

static void go_on_releasing(struct chore *chore)
{
	struct conn *conn = container_of(chore, struct conn, releasing);

	slice_spend(&conn->server->slice, REFS_AT_ONCE);
	/* Nobody has collected what was released meanwhile. */
	if (drop_released(conn, conn->next_released) || drop_released(conn, take_released(conn)))
		chore_add(conn->server, chore, go_on_releasing);
}

void refs_collect_released(struct conn *conn)
{
	server_assert_locked(conn->server);
	if (!conn->mem || !load_relaxed(&conn->mem->header.released) ||
	    chore_is_due(&conn->releasing))
		return;
	if (unlikely(drop_released(conn, take_released(conn))))
		chore_add(conn->server, &conn->releasing, go_on_releasing);
}

/* The references of a connection that is gone. */
struct remains {
	struct chore chore;
	struct server *server;
	struct id_table refs;
	uint64_t cursor;
};

static void drop_remains(struct chore *chore)
{
	struct remains *remains = container_of(chore, struct remains, chore);

	while (slice_step(&remains->server->slice)) {
		struct buffer *buffer = id_table_get(&remains->refs, ++remains->cursor);

		if (buffer)
			buffer_unref(buffer);
		if (remains->cursor == remains->refs.size) {
			id_table_destroy(&remains->refs);
			free(remains);
			return;
		}
	}
	chore_add(remains->server, chore, drop_remains);
}

void refs_drop_all(struct conn *conn)
{
	struct server *server = conn->server;
	bool later = conn->refs.size > REFS_AT_ONCE && !server->stopping;
	struct remains *remains = later ? malloc(sizeof(*remains)) : NULL;

	chore_del(&conn->releasing);
	if (remains) {
		*remains = (struct remains){ .server = server, .refs = conn->refs };
		conn->refs = (struct id_table){ 0 };
		chore_init(&remains->chore);
		chore_add(server, &remains->chore, drop_remains);
	}
	for (uint64_t ref = 0; id_table_next(&conn->refs, &ref);)
		ref_drop(conn, ref);
}
