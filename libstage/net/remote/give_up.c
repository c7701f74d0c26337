/*
 * Giving up requests across a link. The server undoes the results that it has not sent when it
 * hears of that. This side rejects those that arrive later, and sends back those that it has
 * acknowledged already. The client sees -ECANCELED once that is done.
 */
#include <stdlib.h>

#include "io/undo.h"
#include "net/remote/remote.h"

/* Drops the references that the client would have got. */
static void drop_refs(struct remote *remote, const struct stage_cqe *cqe, const char *args)
{
	const struct stage_tensor_record *record = (const void *)args;

	if (cqe->opcode == STAGE_OP_ALLOC)
		local_pool_drop(&remote->pool, ((const struct stage_buffer_record *)args)->ref);
	if (cqe->opcode == STAGE_OP_LEASE)
		record = (const void *)(args + sizeof(struct stage_lease_record));
	for (unsigned int i = 0; i < cqe->nr_tensors; i++, record = record_next(record))
		if (record->ref)
			local_pool_drop(&remote->pool, record->ref);
}

/* The request that undoes a result takes its place in flight, so no bound is passed. */
static void undo(struct remote *remote, struct remote_ring *ring, const struct stage_cqe *cqe,
		 const char *args, const struct origin *origin, bool reject)
{
	struct message *answer =
		message_answer(ENTRY_RESULT, ring->id,
			       (struct stage_cqe){ cqe->user_data, -ECANCELED, cqe->opcode });
	struct entry entry = { .flags = ENTRY_REJECTS };

	if (!reject)
		entry = (struct entry){ .sqe = undoing_request(cqe, args, origin->index) };
	else if (cqe->opcode == STAGE_OP_OPEN)
		handle_forget(&remote->journal, cqe->value);
	entry.sqe.user_data = (uintptr_t)answer;
	if (answer && (reject || entry.sqe.opcode != STAGE_OP_NOP) &&
	    !remote_forward(remote, ring, entry, args, origin))
		list_add_tail(&ring->undoing, &answer->link);
	else
		remote_complete(remote, ring, answer);
	drop_refs(remote, cqe, args);
}

/* Takes them out of the CQ, which the client does not read while it submits. */
static void undo_posted(struct remote *remote, struct remote_ring *ring,
			const struct stage_sqe *cancel)
{
	uint32_t mask = ring->mem.mask, head = load_relaxed(&ring->mem.header->cq_head);
	uint32_t kept = head == ring->cq_tail ? head : first_untaken(&ring->mem, head);

	for (uint32_t index = kept; index != ring->cq_tail; index++) {
		const struct stage_cqe cqe = ring->mem.cqes[index & mask];

		if (give_up_undoes(cancel, &cqe)) {
			undo(remote, ring, &cqe, ring->mem.cq_args + cqe.arg_off,
			     &ring->origins[index & mask], false);
			continue;
		}
		if (kept != index) {
			ring->mem.cqes[kept & mask] = cqe;
			ring->origins[kept & mask] = ring->origins[index & mask];
			ring->cq_args.starts[kept & mask] = ring->cq_args.starts[index & mask];
		}
		kept++;
	}
	ring->cq_tail = kept;
	store_release(&ring->mem.header->cq_tail, kept);
}

static void undo_unposted(struct remote *remote, struct remote_ring *ring, struct message *result,
			  bool reject)
{
	list_del(&result->link);
	undo(remote, ring, &result->entry.cqe, message_args(result), &result->origin, reject);
	free(result);
}

int remote_give_up(struct remote *remote, struct remote_ring *ring, const struct stage_sqe *cancel)
{
	struct entry entry = { ENTRY_REQUEST, ring->id, .sqe = *cancel };
	struct message *result, *next, *record;
	int ret;

	undo_posted(remote, ring, cancel);
	list_for_each_safe(result, next, &ring->backlog, link)
		if (give_up_undoes(cancel, &result->entry.cqe))
			undo_unposted(remote, ring, result, false);

	record = message_plain(&entry, NULL);
	if (!record)
		return fail_nomem();
	/* The record's address tells this cancel's answer from all others. */
	entry.sqe.user_data = (uintptr_t)record;
	ret = remote_forward(remote, ring, entry, NULL, NULL);
	if (ret)
		free(record);
	else
		list_add_tail(&ring->give_ups, &record->link);
	return ret;
}

static struct message *take_by_address(struct list *list, uint64_t address)
{
	struct message *message;

	list_for_each(message, list, link) {
		if ((uintptr_t)message == address) {
			list_del(&message->link);
			break;
		}
	}
	return message;
}

int remote_sift(struct remote *remote, struct remote_ring *ring, struct message *result)
{
	struct stage_cqe *cqe = &result->entry.cqe;
	struct message *own = take_by_address(&ring->undoing, cqe->user_data);

	if (own) {
		remote_complete(remote, ring, own);
		free(result);
		return 0;
	}
	list_for_each(own, &ring->give_ups, link) {
		if (give_up_undoes(&own->entry.sqe, cqe)) {
			undo_unposted(remote, ring, result, remote->acks);
			return remote->acks;
		}
	}
	/* A cancel is answered after all that it names. */
	own = take_by_address(&ring->give_ups, cqe->user_data);
	if (own)
		cqe->user_data = own->entry.sqe.user_data;
	free(own);
	remote_complete(remote, ring, result);
	return 0;
}
