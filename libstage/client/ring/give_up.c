/* Giving up requests without an answer. See struct stage_ring_claims for the server's part. */
#include "client/batch/result.h"
#include "client/prep/put.h"
#include "client/ring/result.h"
#include "io/undo.h"

static bool server_undoes(const struct stage_ring *ring)
{
	return ring->ctx->features & STAGE_FEAT_GIVE_UP;
}

static bool is_claimed(const struct stage_ring *ring, uint32_t index)
{
	return (int32_t)(load_relaxed(&ring->mem.claims->sq_claimed) - index) > 0;
}

/* True if the request with that @index will never be carried out. */
static bool withdraw(struct stage_ring *ring, uint32_t index)
{
	struct stage_sqe *sqe = &ring->mem.sqes[index & ring->mem.mask];

	/* An old server refuses the flag, which stops a read too, but tells of no claims. */
	if (server_undoes(ring) ? is_claimed(ring, index) : !opcode_only_takes(sqe->opcode))
		return false;
	store_relaxed(&sqe->flags, sqe->flags | STAGE_SQE_WITHDRAWN);
	full_barrier();
	return server_undoes(ring) && !is_claimed(ring, index);
}

/* Looks on from the last that it found, so that giving up a batch in order takes linear time. */
static bool withdraw_named(struct stage_ring *ring, uint64_t user_data, uint32_t end)
{
	uint32_t head = load_acquire(&ring->mem.header->sq_head), nr = end - head;
	uint32_t index = ring->withdraw_from - head < nr ? ring->withdraw_from : head;

	for (; nr; nr--, index = index + 1 == end ? head : index + 1) {
		const struct stage_sqe *sqe = &ring->mem.sqes[index & ring->mem.mask];

		if (sqe->user_data == user_data && sqe->opcode != STAGE_OP_CANCEL) {
			ring->withdraw_from = index + 1;
			return withdraw(ring, index);
		}
	}
	return false;
}

void ring_withdraw_puts(struct stage_ring *ring)
{
	for (uint32_t index = load_acquire(&ring->mem.header->sq_head); index != ring->sq_tail;
	     index++) {
		unsigned int opcode = ring->mem.sqes[index & ring->mem.mask].opcode;

		if (opcode == STAGE_OP_PUT || opcode == STAGE_OP_PUT_BATCH)
			withdraw(ring, index);
	}
}

/* Hides the completions from the first that @cancel will undo, until the server has started it. */
static void hide_results(struct stage_ring *ring, const struct stage_sqe *cancel)
{
	uint32_t end = ring->cq_head + ring_ready(ring);
	uint32_t index = first_untaken(&ring->mem, ring->cq_head);

	if (ring->cq_head == end)
		index = end;
	while (index != end && !give_up_undoes(cancel, &ring->mem.cqes[index & ring->mem.mask]))
		index++;
	ring->cq_tail = index;
	ring->giving_up = true;
	store_relaxed(&ring->mem.claims->give_up_end, ring->sq_tail);
}

int ring_queue_give_up(struct stage_ring *ring, uint16_t flags, uint64_t target, uint64_t user_data)
{
	int ret = ring_queue_cancel(ring, flags | (server_undoes(ring) ? STAGE_SQE_GIVE_UP : 0),
				    target, user_data);

	if (!ret && server_undoes(ring))
		hide_results(ring, &(struct stage_sqe){ .flags = flags, .value = target });
	return ret;
}

int stage_ring_give_up(struct stage_ring *ring, uint64_t target, uint64_t user_data)
{
	uint32_t end = ring->sq_tail;
	int ret = ctx_check(ring->ctx) ?: ring_queue_give_up(ring, 0, target, user_data);
	bool withdrawn;

	if (ret)
		return ret;
	withdrawn = withdraw_named(ring, target, end);
	ret = stage_ring_submit(ring);
	return ret < 0 ? ret : withdrawn;
}

int ring_give_up_all(struct stage_ring *ring)
{
	int ret = ctx_check(ring->ctx) ?: ring_queue_give_up(ring, STAGE_SQE_ALL, 0, 0);

	if (!ret)
		stage_ring_submit(ring);
	return ret;
}

/* An old server gets what is nearest: a put, which needs the map, or a nack that counts. */
static void suit_old_server(const struct stage_ring *ring, struct stage_sqe *undo)
{
	undo->flags = 0;
	if (undo->opcode == STAGE_OP_RETURN)
		*undo = (struct stage_sqe){ ring->last_map ? STAGE_OP_RETURN : STAGE_OP_NOP,
					    .map = ring->last_map };
	/* It ends a closing context's leases itself, once no other ring can pop their keys. */
	if (undo->opcode == STAGE_OP_NACK && ring->ctx->close_by)
		undo->opcode = STAGE_OP_NOP;
}

/* Marks a success seen, and queues what undoes it. */
static void undo_result(struct stage_ring *ring, const struct stage_cqe *cqe)
{
	struct stage_sqe undo = undoing_request(cqe, cqe_args(ring, cqe), ring->cq_head), *sqe;
	const struct stage_buffer_record *buffer = cqe_args(ring, cqe);
	uint32_t index = ring->cq_head;
	struct stage_tuple *tuple = NULL;
	struct stage_batch *batch = NULL;

	if (!server_undoes(ring))
		suit_old_server(ring, &undo);
	if (cqe->opcode == STAGE_OP_ALLOC)
		ref_release(ring->ctx, buffer->ref);
	if (undo.opcode == STAGE_OP_RETURN)
		stage_cqe_take(ring, cqe, &tuple);
	if (undo.opcode == STAGE_OP_RETURN_BATCH)
		batch_take_rows(ring, cqe, &batch);
	stage_ring_cqe_seen(ring);
	if (undo.opcode == STAGE_OP_NACK || undo.opcode == STAGE_OP_CLOSE)
		ring_queue_raw(ring, &undo, NULL);
	if (tuple && (sqe = ring_get_any_sqe(ring))) {
		sqe->map = undo.map;
		sqe->value = undo.value;
		prep_popped_tuple(sqe, tuple);
	}
	if (batch && (sqe = ring_get_any_sqe(ring))) {
		/* Such a transport may have to tell a new server which map that was. */
		sqe->value = ring->ctx->flat_batches ? index : 0;
		prep_returned_batch(sqe, batch);
	}
	stage_tuple_release(tuple);
	stage_batch_release(batch);
}

void ring_discard_head(struct stage_ring *ring, const struct stage_cqe *cqe)
{
	if (!cqe->res && opcode_only_takes(cqe->opcode) &&
	    first_untaken(&ring->mem, ring->cq_head) == ring->cq_head)
		undo_result(ring, cqe);
	else
		stage_ring_cqe_seen(ring);
}

int ring_drain(struct stage_ring *ring, struct patience patience)
{
	while (stage_ring_in_flight(ring)) {
		const struct stage_cqe *cqe;
		int ret = ring_await(ring, patience, &cqe);

		if (ret)
			return ret;
		ring_discard_head(ring, cqe);
	}
	return 0;
}
