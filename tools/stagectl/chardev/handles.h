/*
 * The device's two rules about handles that the server does not have: a file has a bounded number,
 * and a lease belongs to the handle that took it.
 */
#pragma once

#include <stage.h>
#include <sys/queue.h>

#define MAX_HANDLES 1024

struct lease {
	TAILQ_ENTRY(lease) link;
	uint64_t token;
	uint32_t handle;
};

struct handles {
	unsigned int count; /* with the opens in flight */
	/* The second list has those whose handle is closed, until they have been nacked. */
	TAILQ_HEAD(lease_list, lease) leases, orphans;
};

/* The lease that an ack, a nack or a renewal names, or NULL unless the request's handle has it. */
struct lease *lease_find(const struct handles *handles, const struct stage_sqe *sqe);
/* Records what a request's result @res, with its @args, did. False if memory is short. */
bool handles_update(struct handles *handles, const struct stage_sqe *sqe, int res,
		    const void *args);
/* Whether the @len bytes of unchecked arguments are a batch with the token of a lease. */
bool batch_has_leases(const void *args, size_t len);
void handles_destroy(struct handles *handles);

static inline bool names_lease(const struct stage_sqe *sqe)
{
	return sqe->opcode == STAGE_OP_ACK || sqe->opcode == STAGE_OP_NACK ||
	       sqe->opcode == STAGE_OP_RENEW;
}
