/* Allocating buffers: from a shelf if the server has stocked one, and otherwise by a request. */
#include <stdlib.h>

#include "client/call.h"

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

/* A forked child must not wait for memory that it is itself keeping. */
static __cold int ask_as_heir(struct stage_ctx *ctx, uint64_t size, const struct stage_opts *opts,
			      struct stage_buffer_record *record)
{
	int ret = ask_server(ctx, 0, size, STAGE_OPTS(stage_opts, .deadline = opts->deadline),
			     record);

	if (ret != -ENOMEM)
		return ret;
	hands_copy_inherited();
	return ask_server(ctx, 0, size, opts, record);
}

static int ask(struct stage_ctx *ctx, uint32_t map, uint64_t size, const struct stage_opts *opts,
	       struct stage_buffer_record *record)
{
	if (opts && opts->flags & STAGE_WAIT && fork_generation && hands_have_inherited())
		return ask_as_heir(ctx, size, opts, record);
	return ask_server(ctx, map, size, opts, record);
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
		ret = ask(ctx, map, size, opts, record);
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
