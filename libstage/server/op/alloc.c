/* Requests for a buffer, in the pool or on a map's GPU. */
#include "server/conn/memory.h"
#include "server/gpu/memory.h"
#include <inttypes.h>

#include "server/op/opdef.h"

static int alloc_for_return(struct request *req, uint64_t size)
{
	struct buffer *buffer;
	int ret = memory_alloc_for_return(req->ring->server, size, &buffer);

	return ret ?: memory_grant(req, buffer);
}

int op_alloc(struct request *req, const struct stage_sqe *sqe)
{
	const struct handle *putting = NULL;
	uint64_t size = sqe->value;

	if (size > STAGE_MAX_POOL)
		return fail(-E2BIG, "%" PRIu64 " bytes are past the limit of STAGE_MAX_POOL", size);
	if (sqe->key > 0 && sqe->key <= UINT32_MAX)
		putting = handle_find(req->ring->conn, sqe->key);
	if (sqe->key && !putting)
		return fail(-EINVAL, "%#" PRIx64 " is not an open map handle", (uint64_t)sqe->key);
	req->cqe.value = size;
	if (req->handle)
		return gpu_memory_request(req, size);
	if (sqe->flags & STAGE_SQE_UNDELIVERED)
		return alloc_for_return(req, size);
	req->alloc.named = putting ? putting->named : NULL;
	return memory_request(req, size, sqe->flags & STAGE_SQE_WAIT);
}
