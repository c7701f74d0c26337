/* The kinds of opcodes, which results a give-up undoes, and the request that undoes each. */
#pragma once

#include "io/ring_mem.h"

static inline bool opcode_reads_batch(unsigned int opcode)
{
	return opcode == STAGE_OP_POP_BATCH || opcode == STAGE_OP_LEASE_BATCH;
}

/* Whether it pops or leases. */
static inline bool opcode_takes_keys(unsigned int opcode)
{
	return opcode == STAGE_OP_POP || opcode == STAGE_OP_LEASE || opcode_reads_batch(opcode);
}

static inline bool opcode_is_read(unsigned int opcode)
{
	return opcode == STAGE_OP_GET || opcode_takes_keys(opcode);
}

/* Whether all that such a request does is to give its caller something, which can be taken back. */
static inline bool opcode_only_takes(unsigned int opcode)
{
	return opcode_is_read(opcode) || opcode == STAGE_OP_OPEN || opcode == STAGE_OP_ALLOC;
}

/* These two give the length of an entry's arguments without a receipt. */
static inline uint32_t cqe_records_end(const struct stage_cqe *cqe)
{
	uint32_t receipt = cqe->flags & STAGE_CQE_RECEIPT ? sizeof(struct stage_receipt_record) : 0;

	return cqe->arg_len - min_u64(cqe->arg_len, receipt);
}

static inline uint32_t sqe_records_end(const struct stage_sqe *sqe)
{
	uint32_t receipt = sqe->flags & STAGE_SQE_RECEIPT ? sizeof(struct stage_receipt_record) : 0;

	return sqe->arg_len - min_u64(sqe->arg_len, receipt);
}

static inline bool cancel_names(const struct stage_sqe *cancel, uint64_t user_data)
{
	return cancel->flags & STAGE_SQE_ALL || cancel->value == user_data;
}

static inline bool give_up_undoes(const struct stage_sqe *cancel, const struct stage_cqe *cqe)
{
	return cancel_names(cancel, cqe->user_data) && !cqe->res && opcode_only_takes(cqe->opcode);
}

/* The index of the oldest completion whose result has not reached the caller. */
static inline uint32_t first_untaken(const struct ring_mem *mem, uint32_t cq_head)
{
	return cq_head + (load_relaxed(&mem->claims->cq_taken) == cq_head + 1);
}

/* @index is that of @cqe on the server. A nop if there are only references to drop. */
static inline struct stage_sqe undoing_request(const struct stage_cqe *cqe, const void *args,
					       uint32_t index)
{
	const struct stage_lease_record *lease = args;

	if (cqe->opcode == STAGE_OP_POP)
		return (struct stage_sqe){ STAGE_OP_RETURN, .key = cqe->key, .value = index,
					   .arg_len = cqe_records_end(cqe) };
	if (cqe->opcode == STAGE_OP_LEASE)
		return (struct stage_sqe){ STAGE_OP_NACK, .flags = STAGE_SQE_UNDELIVERED,
					   .value = lease->token };
	if (opcode_reads_batch(cqe->opcode))
		return (struct stage_sqe){ STAGE_OP_RETURN_BATCH, .arg_len = cqe->arg_len };
	if (cqe->opcode == STAGE_OP_OPEN)
		return (struct stage_sqe){ STAGE_OP_CLOSE, .map = cqe->value };
	return (struct stage_sqe){ STAGE_OP_NOP };
}
