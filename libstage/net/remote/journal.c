#include <stdlib.h>

#include "net/remote/remote.h"

void journal_init(struct journal *journal)
{
	*journal = (struct journal){ JOURNAL_DOWN };
	list_init(&journal->sent);
	list_init(&journal->unsent);
	list_init(&journal->open_handles);
	list_init(&journal->stale_handles);
	list_init(&journal->closed_handles);
	hash_init(&journal->by_serial);
	hash_init(&journal->handles);
}

void journal_destroy(struct journal *journal)
{
	remote_free_requests(&journal->sent);
	remote_free_requests(&journal->unsent);
	hash_destroy(&journal->by_serial);
	handles_destroy(journal);
	journal_init(journal);
}

uint32_t journal_new_serial(struct journal *journal)
{
	while (hash_find(&journal->by_serial, ++journal->last_serial))
		;
	return journal->last_serial;
}

void journal_add(struct journal *journal, struct message *request)
{
	request->entry.serial = journal_new_serial(journal);
	hash_add(&journal->by_serial, &request->by_serial, request->entry.serial);
	list_add_tail(&journal->unsent, &request->link);
}

static void forget(struct remote *remote, struct message *request)
{
	if (request->entry.sqe.opcode == STAGE_OP_CLOSE)
		handle_retire(remote, request->entry.sqe.map);
	hash_del(&remote->journal.by_serial, &request->by_serial);
	list_del(&request->link);
	remote_free_request(request);
}

/* Completes a request in the server's place. An error gets this thread's message. */
static void answer(struct remote *remote, struct message *request, int res)
{
	struct remote_ring *ring = id_table_get(&remote->rings, request->entry.ring);
	struct message *result = message_answer_to(request, res, 0);

	remote->lost_a_message |= !result;
	forget(remote, request);
	remote_answer(remote, ring, result);
}

/*
 * A cancel of all leaves the puts, since a program may submit them and close at once. If it names
 * anything that cannot be ended here, the server has to answer it.
 */
static void try_cancel(struct remote *remote, struct message *cancel)
{
	const struct stage_sqe *sqe = &cancel->entry.sqe;
	struct message *request, *next;
	bool all_ended = !cancel->exposed;
	unsigned int nr = 0;

	list_for_each_safe(request, next, &remote->journal.unsent, link) {
		const struct stage_sqe *named = &request->entry.sqe;

		if (request == cancel)
			break;
		if (request->entry.ring != cancel->entry.ring ||
		    !cancel_names(sqe, named->user_data))
			continue;
		if (!request->exposed &&
		    (opcode_only_takes(named->opcode) ||
		     (opcode_puts(named->opcode) && !(sqe->flags & STAGE_SQE_ALL)))) {
			answer(remote, request, -ECANCELED);
			nr++;
		} else {
			all_ended = false;
		}
	}
	if (all_ended)
		answer(remote, cancel, cancel_result(nr));
}

void journal_try_cancel(struct remote *remote)
{
	struct journal *journal = &remote->journal;

	if (journal->state != JOURNAL_UP)
		try_cancel(remote, list_last(&journal->unsent, struct message, link));
}

uint64_t journal_expire(struct remote *remote)
{
	uint64_t now = clock_now(), earliest = 0;
	struct message *request, *next;

	if (!remote->journal.was_lost)
		return 0;
	list_for_each_safe(request, next, &remote->journal.unsent, link) {
		uint64_t deadline = request->exposed ? 0 : request->entry.sqe.deadline;

		if (!deadline || deadline > now)
			earliest = earlier_deadline(earliest, deadline);
		else
			answer(remote, request,
			       fail(-ETIMEDOUT, "timed out: the server at \"%s\" has not come back",
				    remote->ctx->endpoint.text));
	}
	return earliest;
}

/* Suits the request to the current server. */
static int translate(const struct remote *remote, const struct message *request,
		     struct stage_sqe *sqe)
{
	const struct journal *journal = &remote->journal;
	const struct origin *origin = &request->origin;

	*sqe = request->entry.sqe;
	if (opcode_returns(sqe->opcode) && !sqe->map && origin->epoch != journal->epoch) {
		sqe->map = origin->map;
		if (sqe->opcode == STAGE_OP_RETURN) {
			sqe->group = origin->group;
			sqe->value = origin->stamp + UINT64_C(1);
		}
	}
	if (sqe->opcode == STAGE_OP_CLOSE)
		sqe->value += handle_returns_due(remote, sqe->map);
	return sqe->map ? handle_translate(journal, sqe) : 0;
}

static void send_copy(struct remote *remote, struct message *request, struct list *out)
{
	struct stage_sqe sqe;
	int ret = translate(remote, request, &sqe);
	struct message *copy = ret ? NULL : message_copy(request);

	if (!copy) {
		answer(remote, request, ret ?: fail_nomem());
		return;
	}
	copy->entry.sqe = sqe;
	for_each_payload(payload, copy)
		buffer_ref(payload->holder);
	list_add_tail(out, &copy->link);
	request->exposed = true;
	list_del(&request->link);
	list_add_tail(&remote->journal.sent, &request->link);
}

/* One at a time, on any ring: none has anything else on this server yet. */
static void send_reopening(struct remote *remote, struct list *out)
{
	struct journal *journal = &remote->journal;
	struct message *open;

	if (!journal->reopening.ring) {
		journal->reopening.ring = id_table_next(&remote->rings, &(uint64_t){ 0 });
		if (!journal->reopening.ring)
			return;
		journal->reopening.ring->awaited++;
		journal->reopening.serial = journal_new_serial(journal);
	}
	open = handle_reopen(journal);
	remote->lost_a_message |= !open;
	if (!open)
		return;
	open->entry.ring = journal->reopening.ring->id;
	open->entry.serial = journal->reopening.serial;
	open->entry.sqe.arg_off = journal->reopening.ring->arrived;
	list_add_tail(out, &open->link);
	journal->reopening.sent = true;
}

void journal_take(struct remote *remote, struct list *out)
{
	struct journal *journal = &remote->journal;
	struct message *request;

	if (!list_empty(&journal->stale_handles)) {
		if (!journal->reopening.sent && !remote->leaving)
			send_reopening(remote, out);
		return;
	}
	journal->state = JOURNAL_UP;
	while ((request = list_first(&journal->unsent, struct message, link)))
		send_copy(remote, request, out);
}

/* Of a pop's result, and otherwise 0. */
static uint32_t stamp_of(const struct message *result)
{
	const struct stage_cqe *cqe = &result->entry.cqe;
	const char *args = message_args(result);

	if (cqe->opcode != STAGE_OP_POP || cqe->res || !cqe->nr_tensors)
		return 0;
	if (cqe->flags & STAGE_CQE_RECEIPT)
		return ((const struct stage_receipt_record *)(args + cqe_records_end(cqe)))->rank;
	return ((const struct stage_tensor_record *)args)->stamp;
}

int journal_note_result(struct remote *remote, struct message *result)
{
	struct journal *journal = &remote->journal;
	struct hash_node *node = hash_find(&journal->by_serial, result->entry.serial);
	struct message *request = node ? container_of(node, struct message, by_serial) : NULL;
	const struct stage_cqe *cqe = &result->entry.cqe;

	if (journal->reopening.sent && result->entry.serial == journal->reopening.serial) {
		handle_reopened(journal, result);
		journal->reopening.ring = NULL;
		journal->reopening.sent = false;
		return 1;
	}
	if (!request || !request->exposed || request->entry.ring != result->entry.ring)
		return fail(-EPROTO, "the server answered what was not asked");
	if (cqe->opcode == STAGE_OP_OPEN && !cqe->res &&
	    handle_add(journal, &request->entry.sqe, result)) {
		remote->lost_a_message = true;
		return -ENOMEM;
	}
	if (cqe->res == -EIDRM)
		handle_note_removed(journal, request->entry.sqe.map);
	result->origin =
		(struct origin){ result->origin.index, journal->epoch, request->entry.sqe.map,
				 stamp_of(result), request->entry.sqe.group };
	forget(remote, request);
	return 0;
}

void journal_lose(struct journal *journal)
{
	journal->state = JOURNAL_DOWN;
	journal->was_lost = true;
	journal->resuming = journal->reopening.sent = false;
	list_splice_tail(&journal->sent, &journal->unsent);
	list_splice_tail(&journal->unsent, &journal->sent);
}

/* Whether it would do no harm to carry the request out twice, or less than to lose its tuple. */
static bool is_repeatable(unsigned int opcode)
{
	return opcode_only_takes(opcode) || opcode_returns(opcode) || opcode == STAGE_OP_NOP ||
	       opcode == STAGE_OP_CANCEL || opcode == STAGE_OP_CLOSE || opcode == STAGE_OP_STAT ||
	       opcode == STAGE_OP_CONTAINS || opcode == STAGE_OP_KEYS ||
	       opcode == STAGE_OP_CATCH_UP;
}

void journal_learn_fate(struct remote *remote, enum fate fate)
{
	struct message *request, *next;

	list_for_each_safe(request, next, &remote->journal.unsent, link) {
		unsigned int opcode = request->entry.sqe.opcode;
		bool in_doubt = request->exposed &&
				(fate == FATE_UNKNOWN ?
					 !is_repeatable(opcode) :
					 fate == FATE_REPLACED && opcode == STAGE_OP_PUT_BATCH);

		request->exposed = false;
		if (in_doubt)
			answer(remote, request,
			       fail(-EINPROGRESS,
				    "the server at \"%s\" was lost before it answered, and cannot "
				    "tell any more whether the request took effect",
				    remote->ctx->endpoint.text));
		else if (opcode == STAGE_OP_CANCEL)
			try_cancel(remote, request);
	}
}

/* What was queued about rings is out of date: the server hears of all that there are now. */
static void reopen_rings(struct remote *remote)
{
	struct remote_ring *ring;

	remote_free_requests(&remote->outbox);
	for (uint64_t id = 0; (ring = id_table_next(&remote->rings, &id));)
		remote_ask_for_ring(remote, ring);
	remote->journal.state = JOURNAL_REOPENING;
}

void journal_resume(struct remote *remote)
{
	struct remote_ring *ring;

	reopen_rings(remote);
	for (uint64_t id = 0; (ring = id_table_next(&remote->rings, &id));)
		remote_owe_ack(remote, ring);
	remote->journal.resuming = true;
	if (list_empty(&remote->journal.stale_handles))
		remote->journal.state = JOURNAL_UP;
}

void journal_restart(struct remote *remote)
{
	struct journal *journal = &remote->journal;
	struct remote_ring *ring;
	struct message *request;

	reopen_rings(remote);
	journal->epoch++;
	handles_sweep(remote);
	handles_go_stale(journal);
	for (uint64_t id = 0; (ring = id_table_next(&remote->rings, &id));) {
		ring->arrived = 0;
		list_del(&ring->owes_ack);
	}
	list_for_each(request, &journal->unsent, link) {
		request->entry.sqe.arg_off = 0;
		request->entry.flags = 0;
	}
}
