#include "server/ring/undo.h"

#include "io/undo.h"
#include "server/op/opdef.h"
#include "server/ring/complete.h"
#include "server/value.h"

/* Looking at this many CQEs counts as a step. */
#define LOOKS_PER_STEP 32

void reply_drop_refs(struct conn *conn, const struct stage_cqe *cqe, const char *args)
{
	uint32_t skip = cqe->opcode == STAGE_OP_LEASE ? sizeof(struct stage_lease_record) : 0;
	uint32_t end = max_u64(cqe_records_end(cqe), skip);
	struct stage_tensor_record head;

	for (uint32_t at = skip, size; (size = record_copy_head(&head, args + at, end - at));
	     at += size)
		ref_drop(conn, head.ref);
}

/* @cqe is a private copy of the completion with that @index. Its arguments may be shared. */
static void undo(struct server_ring *ring, uint32_t index, const struct stage_cqe *cqe,
		 const char *args)
{
	union {
		struct stage_buffer_record buffer;
		struct stage_lease_record lease;
	} lead;
	const struct receipt *receipt = &ring->receipts[index & ring->mem.mask];
	struct conn *conn = ring->conn;

	if (cqe->arg_len < sizeof(lead))
		return;
	memcpy(&lead, args, sizeof(lead));
	if (cqe->opcode == STAGE_OP_POP) {
		return_pop(conn, receipt, args, cqe_records_end(cqe), false);
	} else if (opcode_reads_batch(cqe->opcode)) {
		return_batch(conn, NULL, args, cqe->arg_len, false);
	} else if (cqe->opcode == STAGE_OP_LEASE) {
		struct named_map *named = receipt_map(ring->server, receipt);
		struct map_lease *lease =
			named ? map_find_lease(&named->map, lead.lease.token) : NULL;

		if (lease)
			map_undo_lease(lease);
	} else if (cqe->opcode == STAGE_OP_OPEN) {
		struct handle *handle = handle_find(conn, cqe->value);

		if (handle)
			handle_close(handle);
	} else if (cqe->opcode == STAGE_OP_ALLOC) {
		ref_drop(conn, lead.buffer.ref);
	}
	if (cqe->nr_tensors)
		reply_drop_refs(conn, cqe, args);
}

static struct stage_cqe cancelled(const struct stage_cqe *cqe)
{
	return (struct stage_cqe){ cqe->user_data, -ECANCELED, cqe->opcode };
}

/*
 * Takes a step of the chore for the result with that @index, if the slice has one left. The
 * result's map is held from here on, so that no reader finds only some of its keys back.
 */
static bool chore_step(struct server_ring *ring, uint32_t index, const struct stage_cqe *cqe)
{
	struct server *server = ring->server;
	struct named_map *named = receipt_map(server, &ring->receipts[index & ring->mem.mask]);

	if (!slice_step(&server->slice))
		return false;
	if (named && opcode_takes_keys(cqe->opcode))
		named->held_until = server->undo_rounds + 1;
	ring->next_undone = index + 1;
	return true;
}

/* These two return false if they are @in_chore and its slice is over. */
static bool undo_posted(struct server_ring *ring, const struct stage_sqe *cancel, bool in_chore)
{
	uint32_t index = first_untaken(&ring->mem, load_acquire(&ring->mem.header->cq_head));
	uint32_t end = ring->cq_tail;

	if (index - ring->cq_head > end - ring->cq_head)
		return true;
	for (; index != end; index++) {
		struct stage_cqe *slot = &ring->mem.cqes[index & ring->mem.mask], cqe;

		if (in_chore && (int32_t)(index - ring->next_undone) < 0)
			continue;
		cqe = *slot;
		compiler_barrier();
		if (!give_up_undoes(cancel, &cqe) ||
		    !args_lie_in_ring(ring, cqe.arg_off, cqe.arg_len))
			continue;
		if (in_chore && !chore_step(ring, index, &cqe))
			return false;
		undo(ring, index, &cqe, ring->mem.cq_args + cqe.arg_off);
		*slot = cancelled(&cqe);
	}
	return true;
}

static bool undo_backlog(struct server_ring *ring, const struct stage_sqe *cancel, bool in_chore)
{
	uint32_t index = ring->cq_tail;
	struct request *req;

	list_for_each(req, &ring->backlog, link) {
		bool undoes = give_up_undoes(cancel, &req->cqe);

		if (undoes && req->state == REQUEST_UNFILLED) {
			/* Its copy from a GPU undoes it on ending. */
			req->cqe.res = -ECANCELED;
		} else if (undoes && req->state == REQUEST_BACKLOGGED) {
			if (in_chore && !chore_step(ring, index, &req->cqe))
				return false;
			undo(ring, index, &req->cqe, req->spilled_args);
			req->cqe = cancelled(&req->cqe);
			free(req->spilled_args);
			req->spilled_args = NULL;
		}
		index++;
	}
	return true;
}

static void undo_slice(struct chore *chore)
{
	struct server_ring *ring = container_of(chore, struct server_ring, undoing);
	struct server *server = ring->server;

	if (!undo_posted(ring, &ring->undone_by, true) ||
	    !undo_backlog(ring, &ring->undone_by, true)) {
		chore_add(server, chore, undo_slice);
		return;
	}
	if (!--server->nr_undoing)
		server->undo_rounds++;
	if (ring->stopped)
		cq_discard_backlog(ring);
}

/* An upper bound. A result in the backlog counts as a step, whether @cancel names it or not. */
static uint32_t steps_to_undo(const struct server_ring *ring, const struct stage_sqe *cancel)
{
	const struct ring_mem *mem = &ring->mem;
	uint32_t posted =
		min_u64(ring->cq_tail - load_relaxed(&mem->header->cq_head), mem->mask + 1);
	uint32_t steps = (uint32_t)ring->completed - ring->cq_tail;

	if (cancel->flags & STAGE_SQE_ALL)
		return steps + posted;
	for (uint32_t index = ring->cq_tail - posted; index != ring->cq_tail; index++)
		steps += load_relaxed(&mem->cqes[index & mem->mask].user_data) == cancel->value;
	return steps + posted / LOOKS_PER_STEP;
}

/* False, and nothing is spent, if the slice has fewer than @steps left. */
static bool spend_whole(struct slice *slice, uint32_t steps)
{
	if (steps && (uint64_t)slice->spent + steps > slice->size)
		return false;
	slice_spend(slice, steps);
	return true;
}

/* If the chore is under way, it starts again for @cancel. */
static void postpone(struct server_ring *ring, const struct stage_sqe *cancel)
{
	ring->undo_postponed = true;
	ring->undone_by = *cancel;
	ring->next_undone = ring->cq_head;
	ring->server->nr_undoing += !chore_is_due(&ring->undoing);
	chore_add(ring->server, &ring->undoing, undo_slice);
}

bool undo_results(struct server_ring *ring, const struct stage_sqe *cancel)
{
	server_assert_locked(ring->server);
	if (chore_is_due(&ring->undoing))
		return false;
	if (!ring->undo_postponed &&
	    !spend_whole(&ring->server->slice, steps_to_undo(ring, cancel))) {
		postpone(ring, cancel);
		return false;
	}
	/* After the chore, this finds only what has completed since. */
	ring->undo_postponed = false;
	undo_posted(ring, cancel, false);
	undo_backlog(ring, cancel, false);
	return true;
}

void undo_at_end(struct server_ring *ring)
{
	static const struct stage_sqe all = { .flags = STAGE_SQE_ALL };

	/* First, so that no key that is put back goes to this ring again. */
	ring->stopped = true;
	if (!load_relaxed(&ring->mem.claims->undo_at_end))
		return;
	/* A give-up that has not ended may have named only some of the results. */
	if (ring->undo_postponed)
		postpone(ring, &all);
	else
		undo_results(ring, &all);
}
