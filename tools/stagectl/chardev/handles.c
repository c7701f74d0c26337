#include "handles.h"

#include <errno.h>
#include <stdlib.h>

int handle_new(struct handles *handles, struct handle **handlep)
{
	struct handle *handle;
	uint32_t slot = 0;

	while (slot < MAX_HANDLES && handles->slots[slot])
		slot++;
	if (slot == MAX_HANDLES)
		return -E2BIG;
	handle = calloc(1, sizeof(*handle));
	if (!handle)
		return -ENOMEM;
	handles->serial = handles->serial % (UINT32_MAX / MAX_HANDLES) + 1;
	handle->id = handles->serial * MAX_HANDLES + slot;
	TAILQ_INIT(&handle->leases);
	handles->slots[slot] = handle;
	*handlep = handle;
	return 0;
}

struct handle *handle_by_id(const struct handles *handles, uint32_t id)
{
	struct handle *handle = handles->slots[id % MAX_HANDLES];

	return handle && handle->id == id && handle->map && !handle->closing ? handle : NULL;
}

void handle_release(struct handles *handles, struct handle *handle)
{
	for (struct lease *lease = TAILQ_FIRST(&handle->leases), *next; lease; lease = next) {
		next = TAILQ_NEXT(lease, link);
		stage_nack(handle->map, lease->token);
		free(lease);
	}
	stage_map_close(handle->map);
	handles->slots[handle->id % MAX_HANDLES] = NULL;
	free(handle);
}

void handles_release_all(struct handles *handles)
{
	for (int slot = 0; slot < MAX_HANDLES; slot++)
		if (handles->slots[slot])
			handle_release(handles, handles->slots[slot]);
}

struct lease *lease_find(const struct handle *handle, uint64_t token)
{
	struct lease *lease = TAILQ_FIRST(&handle->leases);

	while (lease && lease->token != token)
		lease = TAILQ_NEXT(lease, link);
	return lease;
}

void lease_forget(struct handle *handle, struct lease *lease)
{
	TAILQ_REMOVE(&handle->leases, lease, link);
	free(lease);
}
