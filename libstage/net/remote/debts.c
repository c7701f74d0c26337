/*
 * A debt is a request that nobody else could make up for: a return, which holds the only copy of
 * its tuple, a posted put, or a writer's word that it has failed.
 *
 * A close waits only for the grace. If debts are unanswered then, the context lingers: its thread
 * carries on alone until they are answered, or the server has been silent for the peer timeout.
 */
#include "net/remote/remote.h"

/* A lingering context keeps its hold until it is freed, so that its goodbye leaves too. */
void debts_update_hold(struct remote *remote)
{
	struct debts *debts = &remote->debts;
	bool holds = debts->lingers ? debts->holds_exit : debts->nr_returns && !remote->ended;

	if (holds || debts->holds_exit)
		library->exit_hold(holds - debts->holds_exit, holds ? debts->until : 0);
	debts->holds_exit = holds;
}

static void renew_patience(struct remote *remote)
{
	remote->debts.until = stage_deadline(remote->peer_timeout);
	debts_update_hold(remote);
}

void debts_note_request(struct remote *remote, struct remote_ring *ring,
			const struct stage_sqe *sqe)
{
	if (opcode_returns(sqe->opcode)) {
		remote->debts.nr_returns++;
		renew_patience(remote);
	} else if (sqe->opcode == STAGE_OP_CLOSE) {
		ring->has_debts |= !!(sqe->flags & STAGE_SQE_WATCHED);
	} else if (opcode_puts(sqe->opcode)) {
		ring->has_debts |= !!(sqe->flags & STAGE_SQE_POSTED);
	}
}

void debts_note_answer(struct remote *remote, struct remote_ring *ring, unsigned int opcode)
{
	bool is_return = opcode_returns(opcode) && remote->debts.nr_returns;

	remote->debts.nr_returns -= is_return;
	ring->has_debts &= !!ring->awaited;
	if (is_return || remote->debts.lingers)
		renew_patience(remote);
}

static bool has_debts(const struct remote *remote)
{
	const struct remote_ring *ring;

	for (uint64_t id = 0; (ring = id_table_next(&remote->rings, &id));)
		if (ring->has_debts)
			return true;
	return remote->debts.nr_returns;
}

bool debts_begin_lingering(struct remote *remote)
{
	if (remote->ended || !has_debts(remote))
		return false;
	library->exit_watch();
	remote->debts.lingers = true;
	renew_patience(remote);
	return true;
}

bool debts_are_over(const struct remote *remote)
{
	return !has_debts(remote) || deadline_passed(remote->debts.until);
}
