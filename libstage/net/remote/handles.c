/* A reconnecting client's handles keep their ids, and stand for one on each server in turn. */
#include <stdlib.h>

#include "net/remote/journal.h"

struct lasting_handle {
	struct hash_node by_id;
	struct list link;
	uint32_t on_server;
	bool on_gpu;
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
	free(handle->open);
	free(handle->reason);
	free(handle);
}

int handle_translate(const struct journal *journal, struct stage_sqe *sqe)
{
	const struct lasting_handle *handle = find(journal, sqe->map);

	if (!handle)
		return fail(-EINVAL, "%#x is not an open map handle", sqe->map);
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
