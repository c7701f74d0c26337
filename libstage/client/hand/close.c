/* Letting a closed context's buffers do without its pool, its descriptors and its server. */
#include "client/buf.h"
#include "client/gpu/cards.h"

/* Nothing is left to free, but the pages. */
static void free_nothing(struct stage_ctx *ctx)
{
}

static const struct transport no_transport = { .free = free_nothing };

static bool detach(struct hand *hand)
{
	hand_prune_heirs(hand, false);
	if (hand->heir_unreported || !pages_find(hand))
		return false;
	if (!hand->pool_is_private && !pages_copy(hand))
		return false;
	hand->state = hand->pool_is_private ? HAND_KEPT : HAND_COPIED;
	/* The heirs still use the pool, and its server keeps what they hold. */
	if (hand->state == HAND_COPIED)
		hand_prune_heirs(hand, true);
	hand->pool->kept_end = pages_unmap_others(hand);
	return true;
}

void hand_close(struct stage_ctx *ctx)
{
	struct hand *hand = &ctx->hand;
	const struct stage_buf *buf;
	bool can_detach, detached;
	uint64_t nr;

	hands_lock();
	hand_shut_gate(hand);
	nr = load_relaxed(&hand->unlisted);
	/* A proxy has a reference to its host, whose pool it uses. */
	can_detach = hand->base && !nr && load_acquire(&ctx->refs) == 1;
	for_each_in_hand(buf, hand) {
		nr++;
		/* Device memory is the server's for as long as it is used. */
		can_detach &= !buf->on_device;
	}
	hand->closed = true;
	add_fetch(&ctx->refs, nr);
	detached = nr && can_detach && detach(hand);
	hands_unlock();
	if (!detached)
		return;
	ctx_free_gpus(ctx);
	ctx->transport->free(ctx);
	ctx->transport = &no_transport;
}
