/* Allocating buffers: from a shelf if the server has stocked one, and otherwise by a request. */
#include <stdlib.h>

#include "client/call.h"
#include "client/ring/result.h"

/* The ids of handles, of which each may be 0. */
struct purpose {
	uint32_t on_card; /* the buffer is on this map's GPU */
	uint32_t for_put; /* a wait for memory ends with this map */
};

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

static int ask_server(struct stage_ctx *ctx, struct purpose purpose, uint64_t size,
		      const struct stage_opts *opts, struct stage_buffer_record *record)
{
	struct call call;
	int ret;

	if (opts->flags & STAGE_NO_ASK && ctx->peer_timeout && ctx->features & STAGE_FEAT_GIVE_UP)
		return fail(-EAGAIN, "the server would have to be asked for a buffer");
	ret = call_begin(&call, ctx, opts);
	if (ret)
		return ret;
	call.sqe->map = purpose.on_card;
	call.sqe->key = purpose.for_put;
	call.sqe->value = size;
	call.sqe->flags = purpose.on_card ? 0 : opts->flags & STAGE_WAIT;
	call.sqe->deadline = opts->deadline;
	prep_finish(call.sqe, STAGE_OP_ALLOC, NULL);
	ret = call_run(&call);
	if (!ret)
		*record = *(const struct stage_buffer_record *)cqe_args(call.ring, call.cqe);
	call_end(&call);
	return ret;
}

/* A forked child must not wait for memory that it is itself keeping. */
static __cold int ask_as_heir(struct stage_ctx *ctx, struct purpose purpose, uint64_t size,
			      const struct stage_opts *opts, struct stage_buffer_record *record)
{
	struct stage_opts at_once = *opts;
	int ret = -ENOMEM;

	at_once.flags &= ~STAGE_WAIT;
	if (!load_relaxed(&ctx->mem->header.memory_reserved))
		ret = ask_server(ctx, purpose, size, &at_once, record);
	if (ret != -ENOMEM)
		return ret;
	hands_copy_inherited();
	return ask_server(ctx, purpose, size, opts, record);
}

static int ask(struct stage_ctx *ctx, struct purpose purpose, uint64_t size,
	       const struct stage_opts *opts, struct stage_buffer_record *record)
{
	if (!purpose.on_card && opts->flags & STAGE_WAIT && fork_generation &&
	    hands_have_inherited())
		return ask_as_heir(ctx, purpose, size, opts, record);
	return ask_server(ctx, purpose, size, opts, record);
}

static inline int buf_alloc(struct stage_ctx *ctx, struct purpose purpose, size_t size,
			    const struct stage_opts *opts, struct stage_buffer_record *record,
			    struct stage_buf **bufp)
{
	struct stage_buf *buf = malloc(sizeof(*buf));
	int ret = 0;

	if (unlikely(!buf))
		return fail_nomem();
	if (unlikely(purpose.on_card || !take_shelved(ctx, size, record)))
		ret = ask(ctx, purpose, size, opts, record);
	if (unlikely(ret)) {
		free(buf);
		return ret;
	}
	buf_init(buf, ctx, record->ref, record->offset, size);
	*bufp = buf;
	return 0;
}

int buf_alloc_in_map(struct stage_map *map, size_t size, const struct stage_opts *opts,
		     struct stage_buffer_record *record, struct stage_buf **bufp)
{
	return buf_alloc(map->ctx, (struct purpose){ .on_card = map->id }, size, opts, record,
			 bufp);
}

int buf_alloc_for(struct stage_ctx *ctx, size_t size, const struct stage_opts *opts,
		  struct stage_buf **bufp)
{
	struct stage_buffer_record record;

	return ctx_check(ctx) ?: buf_alloc(ctx, (struct purpose){ 0 }, size, opts, &record, bufp);
}

int buf_alloc_for_put(const struct stage_map *map, size_t size, const struct stage_opts *opts,
		      struct stage_buf **bufp)
{
	struct stage_ctx *ctx = map->ctx;
	struct purpose purpose = { .for_put = ctx->features & STAGE_FEAT_GIVE_UP ? map->id : 0 };
	struct stage_buffer_record record;

	return ctx_check(ctx) ?: buf_alloc(ctx, purpose, size, opts, &record, bufp);
}

static int read_opts(struct stage_opts *opts, const struct stage_opts *given)
{
	int ret = opts_read(opts, given, STAGE_WAIT | STAGE_NO_ASK, false);

	if (!ret)
		opts->flags |= nowait_unless_told(opts);
	return ret;
}

int stage_buf_alloc(struct stage_ctx *ctx, size_t size, const struct stage_opts *given,
		    struct stage_buf **bufp)
{
	struct stage_opts opts;

	return read_opts(&opts, given) ?: buf_alloc_for(ctx, size, &opts, bufp);
}

int stage_buf_alloc_for(struct stage_map *map, size_t size, const struct stage_opts *given,
			struct stage_buf **bufp)
{
	struct stage_opts opts;
	int ret = map ? read_opts(&opts, given) : fail(-EINVAL, "the map is NULL");

	return ret ?: buf_alloc_for_put(map, size, &opts, bufp);
}

int stage_prep_buf_alloc(struct stage_sqe *sqe, size_t size)
{
	if (!claim_pending_sqe(sqe))
		return prep_refuse(sqe);
	if (!(pending_sqe_ring(sqe)->ctx->features & STAGE_FEAT_GIVE_UP))
		return fail(-EOPNOTSUPP, "the server is too old to allocate on a ring");
	sqe->value = size;
	prep_finish(sqe, STAGE_OP_ALLOC, NULL);
	return 0;
}

int stage_cqe_take_buf(struct stage_ring *ring, const struct stage_cqe *cqe,
		       struct stage_buf **bufp)
{
	const struct stage_buffer_record *record;
	int ret = cqe_check(ring, cqe);
	struct stage_buf *buf;

	if (ret)
		return ret;
	if (cqe->opcode != STAGE_OP_ALLOC)
		return fail(-EINVAL, "the completion is not that of an allocation");
	buf = malloc(sizeof(*buf));
	if (!buf)
		return fail_nomem();
	record = cqe_args(ring, cqe);
	buf_init(buf, ring->ctx, record->ref, record->offset, cqe->value);
	ring_mark_taken(ring);
	*bufp = buf;
	return 0;
}
