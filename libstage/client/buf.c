#include "client/buf.h"

#include <stdlib.h>

void ref_release(struct stage_ctx *ctx, uint32_t ref)
{
	struct ctx_mem *mem = ctx->mem;
	uint32_t top = load_relaxed(&mem->header.released);

	/*
	 * Each reference has its own link, so this queue is never full, and a process killed midway
	 * leaves it whole. Sequential consistency releases the link and the last accesses to the
	 * buffer, and makes this the waker's half of announce_sleep().
	 */
	do
		store_relaxed(&mem->links[ref], top);
	while (!__atomic_compare_exchange_n(&mem->header.released, &top, ref, true,
					    __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
	if (unlikely(__atomic_load_n(&mem->header.server_asleep, __ATOMIC_SEQ_CST)) &&
	    claim_wakeup(&mem->header.server_asleep))
		ctx->transport->released(ctx);
}

void buf_init(struct stage_buf *buf, struct stage_ctx *ctx, uint32_t ref, uint64_t offset,
	      size_t size)
{
	*buf = (struct stage_buf){ ctx, ctx->pool + offset, size, 1, ref, .origin = ctx->pool };
	add_fetch(&ctx->refs, 1);
}

static inline bool unref_is_last(uint64_t *count)
{
	/* The only user need not count down. Acquire puts others' accesses before the free. */
	return load_acquire(count) == 1 || !add_fetch(count, -1);
}

void block_unref(struct block *block)
{
	if (unref_is_last(&block->users))
		free(block);
}

void *stage_buf_data(const struct stage_buf *buf)
{
	return buf->data;
}

size_t stage_buf_size(const struct stage_buf *buf)
{
	return buf->size;
}

struct stage_buf *stage_buf_ref(struct stage_buf *buf)
{
	add_fetch(&buf->refs, 1);
	return buf;
}

void buf_free(struct stage_buf *buf)
{
	struct stage_ctx *ctx = buf->ctx;

	ref_release(ctx, buf->ref);
	if (buf->block)
		block_unref(buf->block);
	else
		free(buf);
	ctx_unref(ctx);
}

void stage_buf_release(struct stage_buf *buf)
{
	if (!buf || ctx_inherited(buf->ctx) || !unref_is_last(&buf->refs))
		return;
	if (unlikely(buf->streams))
		buf_release_after_streams(buf);
	else
		buf_free(buf);
}
