#include "client/buf.h"

#include <stdlib.h>
#include <unistd.h>

#include "threads/thread.h"

/* Between looks at the heirs, in microseconds. Their end sends no event. */
#define FIRST_PAUSE   1000
#define LONGEST_PAUSE 128000

/* Under hands_lock(): 1 more than the fork generation in which watch_heirs() runs, or 0. */
static unsigned int watching;

void ref_release(struct stage_ctx *ctx, uint32_t ref)
{
	struct ctx_mem *mem = ctx->mem;
	uint32_t top = load_relaxed(&mem->header.released);

	/* The server drops them all with the connection. */
	if (unlikely(load_relaxed(&ctx->keeps_refs)))
		return;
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
	struct stage_buf **slot = hand_slot(&ctx->hand, ref);

	*buf = (struct stage_buf){ ctx, ctx->pool + offset, size, 1, ref, .origin = ctx->pool };
	if (likely(slot))
		store_release(slot, buf);
	else
		hand_add_slowly(&ctx->hand, buf, ref);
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

void stage_buf_mark_copy(struct stage_buf *buf)
{
	buf_mark_copy(buf);
}

/* Before the server hears of it, since it may then grant the same reference again. */
static inline void leave_hand(struct stage_buf *buf)
{
	if (unlikely(buf->unlisted))
		add_fetch(&buf->ctx->hand.unlisted, -1);
	else
		store_relaxed(hand_slot(&buf->ctx->hand, buf->ref), NULL);
}

static inline void free_struct(struct stage_buf *buf)
{
	if (buf->block)
		block_unref(buf->block);
	else
		free(buf);
}

/* Under hands_lock(), which it gives up. */
static void finish_release(struct stage_buf *buf)
{
	struct stage_ctx *ctx = buf->ctx;
	bool counted = ctx->hand.closed;

	leave_hand(buf);
	if (ctx->hand.state == HAND_ATTACHED)
		ref_release(ctx, buf->ref);
	else
		pages_release(&ctx->hand, buf);
	hands_unlock();
	free_struct(buf);
	if (counted)
		ctx_unref(ctx);
}

/* Unlinks the deferred buffers that no heir holds, onto *@ready. True if others are left. */
static bool sift_deferred(struct hand *hand, struct stage_buf **ready)
{
	hand_prune_heirs(hand, false);
	for (struct stage_buf **link = &hand->deferred, *buf; (buf = *link);) {
		if (hand_heir_holds(hand, buf->ref)) {
			link = &buf->next_deferred;
			continue;
		}
		*link = buf->next_deferred;
		buf->next_deferred = *ready;
		*ready = buf;
	}
	return hand->deferred;
}

/* Runs for as long as any release is deferred. */
static void *watch_heirs(void *unused)
{
	bool more = true;

	for (uint64_t pause = FIRST_PAUSE; more; pause = min_u64(2 * pause, LONGEST_PAUSE)) {
		struct stage_buf *ready = NULL, *buf;
		struct stage_ctx *ctx;

		usleep(pause);
		more = false;
		hands_lock();
		list_for_each(ctx, &hands, hand.link)
			if (!ctx_inherited(ctx) && ctx->hand.deferred)
				more |= sift_deferred(&ctx->hand, &ready);
		if (!more)
			watching = 0;
		hands_unlock();
		while ((buf = ready)) {
			ready = buf->next_deferred;
			hands_lock();
			finish_release(buf);
		}
	}
	return NULL;
}

static __cold void release_slowly(struct stage_buf *buf)
{
	struct hand *hand = &buf->ctx->hand;
	pthread_t thread;

	hands_lock();
	if (buf->bequeathed)
		hand_prune_heirs(hand, false);
	if (!buf->bequeathed || !hand_heir_holds(hand, buf->ref)) {
		finish_release(buf);
		return;
	}
	buf->deferred = true;
	buf->next_deferred = hand->deferred;
	hand->deferred = buf;
	/* If the thread cannot start, the next deferred release tries again. */
	if (watching != fork_generation + 1 &&
	    !thread_start(&thread, "stage-heirs", watch_heirs, NULL)) {
		watching = fork_generation + 1;
		pthread_detach(thread);
	}
	hands_unlock();
}

void buf_free(struct stage_buf *buf)
{
	struct stage_ctx *ctx = buf->ctx;
	bool fast = !(add_fetch(&ctx->hand.gate, 1) & GATE_SHUT) && !buf->bequeathed;

	if (likely(fast)) {
		leave_hand(buf);
		ref_release(ctx, buf->ref);
	}
	add_fetch(&ctx->hand.gate, -1);
	if (likely(fast))
		free_struct(buf);
	else
		release_slowly(buf);
}

/* Only the parent can give it back, and it does once no heir holds it. */
static __cold void release_inherited(struct stage_buf *buf)
{
	struct hand *hand = &buf->ctx->hand;

	if (buf->on_device)
		return;
	hands_lock();
	leave_hand(buf);
	if (hand->state == HAND_COPIED)
		pages_release(hand, buf);
	else if (buf->bequeathed && hand->holders.base)
		add_fetch((uint32_t *)hand->holders.base + buf->ref, -1);
	hands_unlock();
	free_struct(buf);
}

void stage_buf_release(struct stage_buf *buf)
{
	if (!buf || !unref_is_last(&buf->refs))
		return;
	if (ctx_inherited(buf->ctx))
		release_inherited(buf);
	else if (unlikely(buf->streams))
		buf_release_after_streams(buf);
	else
		buf_free(buf);
}
