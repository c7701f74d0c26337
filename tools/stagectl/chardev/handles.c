#include "handles.h"

#include <errno.h>
#include <stdlib.h>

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

bool handles_update(struct handles *handles, const struct stage_sqe *sqe, int res, const void *args)
{
	struct lease *lease;

	if (sqe->opcode == STAGE_OP_OPEN && res < 0) {
		handles->count--;
	} else if (sqe->opcode == STAGE_OP_CLOSE && !res) {
		handles->count--;
		orphan_leases(handles, sqe->map);
	} else if (sqe->opcode == STAGE_OP_LEASE && !res) {
		lease = malloc(sizeof(*lease));
		if (!lease)
			return false;
		lease->token = ((const struct stage_lease_record *)args)->token;
		lease->handle = sqe->map;
		TAILQ_INSERT_TAIL(&handles->leases, lease, link);
	} else if (ends_lease(sqe) && (!res || res == -ESTALE)) {
		lease = lease_find(handles, sqe);
		if (lease)
			TAILQ_REMOVE(&handles->leases, lease, link);
		free(lease);
	}
	return true;
}

void handles_destroy(struct handles *handles)
{
	TAILQ_CONCAT(&handles->leases, &handles->orphans, link);
	for (struct lease *lease = TAILQ_FIRST(&handles->leases), *next; lease; lease = next) {
		next = TAILQ_NEXT(lease, link);
		free(lease);
	}
}
