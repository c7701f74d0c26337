/* Requests that act on a whole map. */
#include "server/batch/put.h"
#include "server/op/explain.h"
#include "server/op/opdef.h"
#include <string.h>

int op_change(struct request *req, const struct stage_sqe *sqe)
{
	struct named_map *named = req->handle->named;

	if (!named->id)
		return explain_removed(named);
	if (named->server->op_defs[sqe->opcode].drops_keys) {
		named->epoch = ++named->server->last_epoch;
		named->cleared_at = ++named->map.clock;
	}
	named->server->op_defs[sqe->opcode].change(&named->map);
	named->server->map_has_changed = true;
	return 0;
}

int op_finish(struct request *req, const struct stage_sqe *sqe)
{
	struct named_map *named = req->handle->named;

	/*
	 * The end of a stream admits all parked puts, and the engine sees only one row of a batch.
	 */
	if (list_empty(&named->put_batches) ||
	    named->map.finished_writers + 1 != named->map.config.writers)
		return op_change(req, sqe);
	put_batches_force(named, NULL);
	return OP_AGAIN;
}

int op_clear(struct request *req, const struct stage_sqe *sqe)
{
	struct named_map *named = req->handle->named;
	struct late_reply *reply = NULL;
	int ret;

	/* The engine would wait for the last clear too, but with the map busy for everyone. */
	if (named->id && chore_is_due(&named->chore))
		return OP_AGAIN;
	ret = op_change(req, sqe);
	if (ret)
		return ret;
	maps_await(named, &named->cleared, &reply);
	return late_reply_result(reply, req, 0);
}

int op_reset(struct request *req, const struct stage_sqe *sqe)
{
	struct named_map *named = req->handle->named;
	int ret = op_clear(req, sqe);

	if (ret != OP_AGAIN) {
		free(named->abort_message);
		named->abort_message = NULL;
	}
	return ret;
}

int op_abort(struct request *req, const struct stage_sqe *sqe)
{
	struct named_map *named = req->handle->named;

	if (sqe->arg_len > STAGE_MAX_MESSAGE)
		return fail(-E2BIG, "a message is limited to %d bytes (STAGE_MAX_MESSAGE)",
			    STAGE_MAX_MESSAGE);
	/* Keep the first abort's message. Without memory, only that text is lost. */
	if (!named->map.failure && sqe->arg_len)
		named->abort_message = strndup(request_args(req, sqe), sqe->arg_len);
	return op_change(req, sqe);
}
