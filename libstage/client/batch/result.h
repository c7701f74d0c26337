#pragma once

#include "client/map.h"
#include "client/ring/ring.h"

/* Gives back the references inside a batch that nobody took. */
void batch_drop_unseen(struct stage_ring *ring, const struct stage_cqe *cqe);
/* As stage_cqe_take_batch(), but it makes no columns. */
int batch_take_rows(struct stage_ring *ring, const struct stage_cqe *cqe,
		    struct stage_batch **batchp);
/* Queues the return of @batch. The caller has set the map, if there is one. */
int prep_returned_batch(struct stage_sqe *sqe, const struct stage_batch *batch);
/* The leases of a batch have consecutive tokens. 0 if it has none. */
uint64_t batch_first_token(const struct stage_batch *batch);
