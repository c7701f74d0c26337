#include "handles.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* Past the record that carries a batch, and its one dimension. */
#define BATCH_OFFSET (sizeof(struct stage_tensor_record) + STAGE_ARG_ALIGN)

struct lease *lease_find(const struct handles *handles, const struct stage_sqe *sqe)
{
	struct lease *lease = TAILQ_FIRST(&handles->leases);

	while (lease && (lease->token != sqe->value || (sqe->map && lease->handle != sqe->map)))
		lease = TAILQ_NEXT(lease, link);
	return lease;
}

static void orphan_leases(struct handles *handles, uint32_t handle)
{
	for (struct lease *lease = TAILQ_FIRST(&handles->leases), *next; lease; lease = next) {
		next = TAILQ_NEXT(lease, link);
		if (lease->handle != handle)
			continue;
		TAILQ_REMOVE(&handles->leases, lease, link);
		TAILQ_INSERT_TAIL(&handles->orphans, lease, link);
	}
}

static const struct stage_batch_record *batch_in(const void *args)
{
	return (const void *)((const char *)args + BATCH_OFFSET);
}

bool batch_has_leases(const void *args, size_t len)
{
	const struct stage_batch_record *batch = batch_in(args);
	struct stage_receipt_record receipt;
	size_t at;

	if (len < BATCH_OFFSET + sizeof(*batch) || !batch->receipts_off)
		return false;
	at = BATCH_OFFSET + (size_t)batch->receipts_off;
	for (uint32_t i = 0; i < batch->nr_keys && at + sizeof(receipt) <= len; i++) {
		memcpy(&receipt, (const char *)args + at, sizeof(receipt));
		if (receipt.token)
			return true;
		at += sizeof(receipt);
	}
	return false;
}

static bool add_lease(struct lease_list *list, uint32_t handle, uint64_t token)
{
	struct lease *lease = malloc(sizeof(*lease));

	if (!lease)
		return false;
	lease->token = token;
	lease->handle = handle;
	TAILQ_INSERT_TAIL(list, lease, link);
	return true;
}

static void free_leases(struct lease_list *list)
{
	for (struct lease *lease = TAILQ_FIRST(list), *next; lease; lease = next) {
		next = TAILQ_NEXT(lease, link);
		free(lease);
	}
}

/* Adds all or none. */
static bool add_batch(struct handles *handles, uint32_t handle,
		      const struct stage_batch_record *batch)
{
	const struct stage_receipt_record *receipts =
		(const void *)((const char *)batch + batch->receipts_off);
	struct lease_list added = TAILQ_HEAD_INITIALIZER(added);

	for (uint32_t i = 0; i < batch->nr_keys; i++) {
		if (!add_lease(&added, handle, receipts[i].token)) {
			free_leases(&added);
			return false;
		}
	}
	TAILQ_CONCAT(&handles->leases, &added, link);
	return true;
}

bool handles_update(struct handles *handles, const struct stage_sqe *sqe, int res, const void *args)
{
	struct lease *lease;

	if (sqe->opcode == STAGE_OP_OPEN && res < 0) {
		handles->count--;
	} else if (sqe->opcode == STAGE_OP_CLOSE && !res) {
		handles->count--;
		orphan_leases(handles, sqe->map);
	} else if (sqe->opcode == STAGE_OP_LEASE && !res) {
		return add_lease(&handles->leases, sqe->map,
				 ((const struct stage_lease_record *)args)->token);
	} else if (sqe->opcode == STAGE_OP_LEASE_BATCH && !res) {
		return add_batch(handles, sqe->map, batch_in(args));
	} else if (names_lease(sqe) &&
		   (res == -ESTALE || (!res && sqe->opcode != STAGE_OP_RENEW))) {
		lease = lease_find(handles, sqe);
		if (lease)
			TAILQ_REMOVE(&handles->leases, lease, link);
		free(lease);
	}
	return true;
}

void handles_destroy(struct handles *handles)
{
	free_leases(&handles->leases);
	free_leases(&handles->orphans);
}
