/* A reconnecting client's handles keep their ids, and stand for one on each server in turn. */
#include <stdlib.h>

#include "io/undo.h"
#include "net/remote/remote.h"

struct lasting_handle {
	struct hash_node by_id;
	struct list link, closed_link;
	uint32_t on_server;
	bool on_gpu;
	bool removed;	      /* a server has said so of its map */
	struct message *open; /* has the live description, so that it can create the map anew */
	int error;	      /* of its last reopening */
	char *reason;
};

static struct lasting_handle *find(const struct journal *journal, uint32_t id)
{
	struct hash_node *node = hash_find(&journal->handles, id);

	return node ? container_of(node, struct lasting_handle, by_id) : NULL;
}

static struct stage_map_record *record_of(const struct message *open)
{
	return (void *)message_args(open);
}

int handle_add(struct journal *journal, const struct stage_sqe *request, struct message *result)
{
	struct stage_map_record *map = record_of(result);
	struct stage_cqe *cqe = &result->entry.cqe;
	const struct entry open = {
		ENTRY_REQUEST, .sqe = { STAGE_OP_OPEN, .flags = request->flags & STAGE_SQE_WATCHED,
					.value = request->value, .arg_len = cqe->arg_len }
	};
	struct lasting_handle *handle = calloc(1, sizeof(*handle));

	if (!handle)
		return fail_nomem();
	list_init(&handle->closed_link);
	handle->on_server = cqe->value;
	handle->on_gpu = !all_zero(map->uuid, sizeof(map->uuid));
	hide_card(map);
	handle->open = message_plain(&open, map);
	if (!handle->open) {
		free(handle);
		return fail_nomem();
	}
	do
		cqe->value = ++journal->last_handle;
	while (!cqe->value || find(journal, cqe->value));
	hash_add(&journal->handles, &handle->by_id, cqe->value);
	list_add_tail(&journal->open_handles, &handle->link);
	return 0;
}

void handle_forget(struct journal *journal, uint32_t id)
{
	struct lasting_handle *handle = find(journal, id);

	if (!handle)
		return;
	hash_del(&journal->handles, &handle->by_id);
	list_del(&handle->link);
	list_del(&handle->closed_link);
	free(handle->open);
	free(handle->reason);
	free(handle);
}

/* Counts the tuples and batches of a handle that may go back, apart from those of one server. */
struct census {
	uint32_t handle;
	uint32_t but_epoch; /* no server has 0 */
	uint32_t nr;
};

static void count_origin(struct census *census, const struct origin *origin)
{
	census->nr += origin->map == census->handle && origin->epoch != census->but_epoch;
}

static void count_result(struct census *census, const struct stage_cqe *cqe,
			 const struct origin *origin)
{
	if (!cqe->res && (cqe->opcode == STAGE_OP_POP || opcode_reads_batch(cqe->opcode)))
		count_origin(census, origin);
}

static void count_untaken(struct census *census, const struct remote *remote)
{
	const struct remote_ring *ring;
	const struct message *result;

	for (uint64_t id = 0; (ring = id_table_next(&remote->rings, &id));) {
		for (uint32_t i = load_relaxed(&ring->mem.header->cq_head); i != ring->cq_tail; i++)
			count_result(census, &ring->mem.cqes[i & ring->mem.mask],
				     &ring->origins[i & ring->mem.mask]);
		list_for_each(result, &ring->backlog, link)
			count_result(census, &result->entry.cqe, &result->origin);
	}
}

static void count_returns(struct census *census, const struct list *requests)
{
	const struct message *request;

	list_for_each(request, requests, link) {
		if (request_returns_through(&request->entry.sqe, 0))
			count_origin(census, &request->origin);
		else
			census->nr += request_returns_through(&request->entry.sqe, census->handle);
	}
}

/* The server that gave a tuple needs no handle to take it back. */
uint32_t handle_returns_due(const struct remote *remote, uint32_t id)
{
	struct census census = { id, remote->journal.epoch };

	count_untaken(&census, remote);
	count_returns(&census, &remote->journal.unsent);
	return census.nr;
}

void handles_sweep(struct remote *remote)
{
	struct journal *journal = &remote->journal;
	struct lasting_handle *handle, *next;

	list_for_each_safe(handle, next, &journal->closed_handles, closed_link) {
		struct census census = { handle->by_id.key };

		count_untaken(&census, remote);
		count_returns(&census, &journal->sent);
		count_returns(&census, &journal->unsent);
		if (!census.nr)
			handle_forget(journal, census.handle);
	}
}

void handle_retire(struct remote *remote, uint32_t id)
{
	struct lasting_handle *handle = find(&remote->journal, id);

	if (handle && list_empty(&handle->closed_link)) {
		handle->open->entry.sqe.flags &= ~STAGE_SQE_WATCHED;
		list_add_tail(&remote->journal.closed_handles, &handle->closed_link);
	}
	handles_sweep(remote);
}

int handle_translate(const struct journal *journal, struct stage_sqe *sqe)
{
	const struct lasting_handle *handle = find(journal, sqe->map);

	if (!handle)
		return fail(-EINVAL, "%#x is not an open map handle", sqe->map);
	if (handle->error == -EIDRM)
		return fail(-EIDRM, "map \"%s\" has been removed", record_of(handle->open)->name);
	if (handle->error)
		return fail(handle->error, "map \"%s\" could not be opened on the new server: %s",
			    record_of(handle->open)->name, handle->reason ?: "");
	if (handle->on_gpu && opcode_is_read(sqe->opcode) && !(sqe->flags & STAGE_SQE_TO_HOST))
		return fail(-ENODEV,
			    "map \"%s\" is on a GPU: a context that reconnects reads it with "
			    "STAGE_TO_HOST",
			    record_of(handle->open)->name);
	sqe->map = handle->on_server;
	return 0;
}

void handle_note_removed(struct journal *journal, uint32_t id)
{
	struct lasting_handle *handle = find(journal, id);

	if (handle)
		handle->removed = true;
}

void handles_go_stale(struct journal *journal)
{
	struct lasting_handle *handle, *next;

	list_for_each_safe(handle, next, &journal->open_handles, link) {
		list_del(&handle->link);
		if (handle->removed)
			handle->error = -EIDRM;
		else
			list_add_tail(&journal->stale_handles, &handle->link);
	}
}

static struct lasting_handle *first_stale(const struct journal *journal)
{
	return list_first(&journal->stale_handles, struct lasting_handle, link);
}

struct message *handle_reopen(const struct journal *journal)
{
	return message_copy(first_stale(journal)->open);
}

void handle_reopened(struct journal *journal, const struct message *result)
{
	struct lasting_handle *handle = first_stale(journal);
	const struct stage_cqe *cqe = &result->entry.cqe;

	handle->on_server = cqe->value;
	handle->error = cqe->res;
	free(handle->reason);
	handle->reason = cqe->res ? strndup(message_args(result), cqe->arg_len) : NULL;
	list_del(&handle->link);
	list_add_tail(&journal->open_handles, &handle->link);
}

static void forget_one(struct hash_node *node, void *journal)
{
	handle_forget(journal, node->key);
}

void handles_destroy(struct journal *journal)
{
	hash_walk(&journal->handles, forget_one, journal);
	hash_destroy(&journal->handles);
}
