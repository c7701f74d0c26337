#include "client/buf.h"

#include <stdlib.h>

#include "client/call.h"
#include "client/gpu/gpu.h"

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

void block_unref(struct block *block)
{
	/* The last user need not announce it. Acquire puts others' accesses before the free. */
	if (load_acquire(&block->users) == 1 || !add_fetch(&block->users, -1))
		free(block);
}

/* Other threads take from the shelf too, and the server may clear it at any moment. */
static bool take_from_shelf(struct stage_shelf *shelf, uint64_t size,
			    struct stage_buffer_record *record)
{
	uint32_t head = load_acquire(&shelf->head);

	/* Once a buffer is seen there, the size cannot change without failing the swap. */
	while (load_acquire(&shelf->tail) != head && load_relaxed(&shelf->size) == size) {
		const struct stage_buffer_record *slot = &shelf->slots[head % STAGE_SHELF_SLOTS];

		record->offset = load_relaxed(&slot->offset);
		record->ref = load_relaxed(&slot->ref);
		if (compare_exchange(&shelf->head, &head, head + 1))
			return true;
	}
	return false;
}

static bool take_shelved(struct stage_ctx *ctx, uint64_t size, struct stage_buffer_record *record)
{
	struct stage_shelf *shelves = ctx->mem->header.shelves;

	if (size > STAGE_MAX_POOL)
		return false;
	size = shelf_size(size);
	for (int i = 0; i < STAGE_NR_SHELVES; i++)
		if (load_relaxed(&shelves[i].size) == size)
			return take_from_shelf(&shelves[i], size, record);
	return false;
}

static int ask_server(struct stage_ctx *ctx, uint32_t map, uint64_t size,
		      const struct stage_opts *opts, struct stage_buffer_record *record)
{
	struct call call;
	int ret = call_begin(&call, ctx);

	if (ret)
		return ret;
	call.sqe->map = map;
	call.sqe->value = size;
	prep_finish(call.sqe, STAGE_OP_ALLOC, opts);
	ret = call_run(&call);
	if (!ret)
		*record = *(const struct stage_buffer_record *)cqe_args(call.ring, call.cqe);
	call_end(&call);
	return ret;
}

static inline int buf_alloc(struct stage_ctx *ctx, uint32_t map, size_t size,
			    const struct stage_opts *opts, struct stage_buffer_record *record,
			    struct stage_buf **bufp)
{
	struct stage_buf *buf = malloc(sizeof(*buf));
	int ret = 0;

	if (unlikely(!buf))
		return fail_nomem();
	if (unlikely(map || !take_shelved(ctx, size, record)))
		ret = ask_server(ctx, map, size, opts, record);
	if (unlikely(ret)) {
		free(buf);
		return ret;
	}
	buf_init(buf, ctx, record->ref, record->offset, size);
	*bufp = buf;
	return 0;
}

int buf_alloc_in_map(struct stage_map *map, size_t size, struct stage_buffer_record *record,
		     struct stage_buf **bufp)
{
	return buf_alloc(map->ctx, map->id, size, NULL, record, bufp);
}

int stage_buf_alloc(struct stage_ctx *ctx, size_t size, const struct stage_opts *given,
		    struct stage_buf **bufp)
{
	struct stage_buffer_record record;
	struct stage_opts opts;
	int ret = ctx_check(ctx) ?: opts_read(&opts, given, STAGE_WAIT, false);

	return ret ?: buf_alloc(ctx, 0, size, &opts, &record, bufp);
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
	if (!buf || ctx_inherited(buf->ctx))
		return;
	/* As in block_unref(). */
	if (load_acquire(&buf->refs) != 1 && add_fetch(&buf->refs, -1))
		return;
	if (unlikely(buf->streams))
		buf_release_after_streams(buf);
	else
		buf_free(buf);
}
