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

void refs_collect_released(struct conn *conn)
{
	struct ctx_mem *mem = conn->mem;
	uint32_t ref;

	server_assert_locked(conn->server);
	if (!mem || !load_relaxed(&mem->header.released))
		return;
	/* Acquires the links, and the client's last accesses to the buffers. */
	ref = exchange(&mem->header.released, 0);
	/* Each step ends a reference, so not even a forged cycle goes on for long. */
	while (ref && ref_drop(conn, ref))
		ref = load_relaxed(&mem->links[ref]);
	if (unlikely(ref))
		conn_break(conn);
}

void refs_drop_all(struct conn *conn)
{
	for (uint64_t ref = 0; id_table_next(&conn->refs, &ref);)
		ref_drop(conn, ref);
}
