#pragma once

#include "client/ring/ring.h"

const struct stage_tensor_record *cqe_first_record(const struct stage_ring *ring,
						   const struct stage_cqe *cqe);
/* Gives back the references of a result that nobody took. */
void cqe_drop_refs(struct stage_ring *ring, const struct stage_cqe *cqe);
/* Makes sure that the ring's next stage_cqe_take() cannot run out of memory. */
int ring_reserve_tuple(struct stage_ring *ring);
/* As cqe_check(), for a read. It imports what one under STAGE_IMPORT_FIRST has asked for. */
int cqe_check_read(struct stage_ring *ring, const struct stage_cqe *cqe);

/* What a return needs to know of a tuple. */
struct tuple_origin {
	bool from_get, returned, has_receipt;
	uint32_t stamp; /* if it has none */
	struct stage_receipt_record receipt;
};

struct tuple_origin *tuple_origin(const struct stage_tuple *tuple);
/* Copies those of @tensors that have no buffer, and references the others'. NULL without memory. */
struct stage_tuple *tuple_from_row(int64_t key, const struct stage_tensor *tensors, unsigned int nr,
				   const struct stage_receipt_record *receipt);
/* A tuple_maker. */
struct stage_tuple *tuple_from_small_records(int64_t key,
					     const struct stage_tensor_record *const *records,
					     unsigned int nr, uint32_t len,
					     const struct stage_receipt_record *receipt);

/* Checks that @cqe is the oldest unseen one, that it succeeded, and that its result is there. */
static inline int cqe_check(struct stage_ring *ring, const struct stage_cqe *cqe)
{
	if (unlikely(!cqe || cqe != ring_head(ring)))
		return ctx_check_owner(ring->ctx) ?:
			       fail(-EINVAL, "that is not the ring's oldest unseen completion");
	if (unlikely(cqe->res < 0))
		return stage_cqe_result(ring, cqe);
	return unlikely(ring->head_taken) ? fail(-EINVAL, "the result has been taken already") : 0;
}
