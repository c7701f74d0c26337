/*
 * Keeping what a forked child inherited. Each fork makes an heir (io/heir.h) for each context with
 * buffers in hand, and buf.c defers the release of a buffer that an heir holds. The server is told
 * too, since the child may outlive its parent.
 */
#include <stdlib.h>

#include "client/buf.h"
#include "io/heir.h"

/* A closed context with less than this in hand gets no heir, which would cost a descriptor. */
#define WORTH_AN_HEIR (16 << 20)

void hand_prune_heirs(struct hand *hand, bool all)
{
	struct heir *heir, *next;

	list_for_each_safe(heir, next, &hand->heirs, link) {
		if (!all && !heir_has_ended(heir))
			continue;
		list_del(&heir->link);
		heir_destroy(heir);
		free(heir);
	}
	if (list_empty(&hand->heirs))
		hand->heir_unreported = false;
}

bool hand_heir_holds(struct hand *hand, uint32_t ref)
{
	const struct heir *heir;

	list_for_each(heir, &hand->heirs, link)
		if (heir_holds(heir, ref))
			return true;
	return false;
}

/* Without an heir, nothing would tell when the child has finished with them. */
static void keep_for_good(struct hand *hand)
{
	struct stage_buf *buf;

	for_each_in_hand(buf, hand)
		if (buf_is_heritable(buf))
			add_fetch(&buf->refs, 1);
}

static void make_heir(struct stage_ctx *ctx)
{
	struct hand *hand = &ctx->hand;
	struct stage_buf *buf;
	uint32_t nr_refs = 0;
	uint64_t bytes = 0;
	struct heir *heir;

	for_each_in_hand(buf, hand) {
		if (!buf_is_heritable(buf))
			continue;
		nr_refs = buf->ref + 1;
		bytes += buf->size;
	}
	/* Its pages are then all freed together, with their last mapping. */
	hand->shared_for_good |= hand->state == HAND_KEPT && bytes < WORTH_AN_HEIR;
	if (!nr_refs || hand->shared_for_good)
		return;
	heir = malloc(sizeof(*heir));
	if (!heir || heir_create(heir, nr_refs, &hand->next_holders)) {
		free(heir);
		keep_for_good(hand);
		return;
	}
	for_each_in_hand(buf, hand) {
		if (!buf_is_heritable(buf) || buf->ref >= nr_refs)
			continue;
		((uint32_t *)hand->next_holders.base)[buf->ref] = 1;
		buf->bequeathed = true;
	}
	list_add_tail(&hand->heirs, &heir->link);
	if (hand->state == HAND_ATTACHED && ctx->transport->report_heir)
		hand->heir_unreported |= !ctx->transport->report_heir(ctx, heir->fd);
}

/* In a child, for all that it still holds. */
static void count_holder(struct hand *hand, int change)
{
	struct stage_buf *buf;

	for_each_in_hand(buf, hand)
		if (buf->bequeathed && !buf->deferred)
			add_fetch((uint32_t *)hand->holders.base + buf->ref, change);
}

static void before_fork(void)
{
	struct stage_ctx *ctx;

	hands_lock();
	list_for_each(ctx, &hands, hand.link) {
		struct hand *hand = &ctx->hand;

		/* A grandchild joins the heir that its parent belongs to. */
		if (hand->holders.base)
			count_holder(hand, 1);
		if (ctx_inherited(ctx) || hand->state == HAND_COPIED)
			continue;
		hand_shut_gate(hand);
		hand_prune_heirs(hand, false);
		make_heir(ctx);
	}
}

static void in_parent(void)
{
	struct stage_ctx *ctx;

	list_for_each(ctx, &hands, hand.link) {
		shm_unmap(&ctx->hand.next_holders);
		if (!ctx->hand.closed)
			hand_open_gate(&ctx->hand);
	}
	hands_unlock();
}

static void in_child(void)
{
	struct stage_ctx *ctx;

	list_for_each(ctx, &hands, hand.link) {
		struct hand *hand = &ctx->hand;

		if (hand->next_holders.base)
			hand->holders = hand->next_holders;
		hand->next_holders.base = NULL;
		hand->pool_fd = -1;
	}
	hands_unlock();
}

bool hands_have_inherited(void)
{
	const struct stage_ctx *ctx;
	bool have = false;

	hands_lock();
	list_for_each(ctx, &hands, hand.link)
		have |= !!ctx->hand.holders.base;
	hands_unlock();
	return have;
}

void hands_copy_inherited(void)
{
	struct stage_ctx *ctx;

	hands_lock();
	list_for_each(ctx, &hands, hand.link) {
		struct hand *hand = &ctx->hand;

		if (!hand->holders.base || hand->unlisted || !pages_find(hand) || !pages_copy(hand))
			continue;
		hand->state = HAND_COPIED;
		count_holder(hand, -1);
		shm_unmap(&hand->holders);
	}
	hands_unlock();
}

static void install(void)
{
	/* The descriptors' handlers come first, so that before_fork() can still make one. */
	fd_lock();
	fd_unlock();
	pthread_atfork(before_fork, in_parent, in_child);
}

void hand_open(struct stage_ctx *ctx)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct hand *hand = &ctx->hand;

	if (!hand->pool)
		return;
	pthread_once(&once, install);
	hands_lock();
	hand->base = hand->pool->base;
	hand->size = hand->pool->size;
	list_add_tail(&hands, &hand->link);
	hands_unlock();
}

void hand_destroy(struct stage_ctx *ctx)
{
	struct hand *hand = &ctx->hand;

	if (hand->base) {
		hands_lock();
		list_del(&hand->link);
		hand_prune_heirs(hand, true);
		hands_unlock();
	}
	if (hand->state != HAND_ATTACHED)
		pages_unmap(hand);
	free(hand->runs);
	hand_free_table(hand);
}
