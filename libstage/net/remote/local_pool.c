#include "net/remote/local_pool.h"

#include <inttypes.h>

#define SMALLEST_DEFAULT (64 << 20)

int local_pool_init(struct local_pool *local, uint64_t limit)
{
	uint64_t least = min_u64(limit ?: SMALLEST_DEFAULT, STAGE_MAX_POOL);
	/* Map at least the default size, since results may go past a lower limit. */
	uint64_t size = min_u64(max_u64(limit, pool_default_limit()), STAGE_MAX_POOL);
	int ret;

	/* Halve the size where address space is short, as under ulimit -v or Valgrind. */
	while ((ret = pool_init(&local->pool, size, &local->records)) && size > least)
		size = max_u64(size / 2, least);
	local->pool.limit = limit ? least : size;
	ret = ret ?: shm_create(&local->shm, "libstage-context", sizeof(struct ctx_mem));
	if (ret < 0)
		return ret;
	fd_close(ret);
	return 0;
}

void local_pool_destroy(struct local_pool *local)
{
	for (uint64_t ref = 0; id_table_next(&local->refs, &ref);)
		local_pool_drop(local, ref);
	id_table_destroy(&local->refs);
	pool_destroy(&local->pool);
	shm_unmap(&local->shm);
	recycler_empty(&local->records);
}

int local_pool_alloc(struct local_pool *local, uint64_t size, struct stage_buffer_record *record)
{
	struct pool *pool = &local->pool;
	struct buffer *buffer;
	int ret;

	local_pool_collect(local);
	if (size > STAGE_MAX_POOL)
		return fail(-E2BIG, "%" PRIu64 " bytes are past the limit of STAGE_MAX_POOL", size);
	if (local->refs.count == STAGE_MAX_REFS)
		return fail(-E2BIG, "this context has STAGE_MAX_REFS buffers in hand");
	ret = id_table_reserve(&local->refs, 1) ?: pool_alloc(pool, size, &buffer);
	if (ret == -ENOSPC)
		error_set("the pool of this remote context cannot supply %" PRIu64
			  " bytes: %" PRIu64 " are in use, of a limit of %" PRIu64,
			  size, pool->used, pool->limit);
	if (!ret)
		*record = (struct stage_buffer_record){ buffer->offset,
							id_table_add(&local->refs, buffer) };
	return ret;
}

int local_pool_alloc_anyway(struct local_pool *local, uint64_t size,
			    struct stage_buffer_record *record)
{
	int ret;

	local->pool.grace = 4 * STAGE_MAX_POOL;
	ret = local_pool_alloc(local, size, record);
	local->pool.grace = 0;
	return ret == -ENOSPC ? -ENOMEM : ret;
}

void local_pool_drop(struct local_pool *local, uint32_t ref)
{
	struct buffer *buffer = id_table_get(&local->refs, ref);

	id_table_del(&local->refs, ref);
	buffer_unref(buffer);
}

void local_pool_collect(struct local_pool *local)
{
	struct ctx_mem *mem = local_pool_mem(local);

	if (!load_relaxed(&mem->header.released))
		return;
	/* Acquires the links, and the client's last accesses to the buffers. */
	for (uint32_t ref = exchange(&mem->header.released, 0); ref;
	     ref = load_relaxed(&mem->links[ref]))
		local_pool_drop(local, ref);
}

struct buffer *local_pool_get(struct local_pool *local, const struct stage_tensor_record *record)
{
	struct buffer *buffer = id_table_get(&local->refs, record->ref);

	if (!buffer || record->nbytes > buffer->size ||
	    record->offset - buffer->offset > buffer->size - record->nbytes)
		return NULL;
	buffer_ref(buffer);
	return buffer;
}
