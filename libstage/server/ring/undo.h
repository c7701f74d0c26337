/*
 * Undoing the results that never reached their caller.
 *
 * A pop removes its key at once, and keeps only a receipt. The tuple itself is still whole in the
 * unseen completion, and is read back from there, with all the checks of a put.
 */
#pragma once

#include "server/maps.h"
#include "server/ring/request.h"

/*
 * Undoes the untaken results that @cancel names, and turns their CQEs into -ECANCELED. False if
 * that takes a chore: call again until it is done.
 */
bool undo_results(struct server_ring *ring, const struct stage_sqe *cancel);
/* Undoes all of them, for a client that has gone. The caller stops the ring next. */
void undo_at_end(struct server_ring *ring);
/*
 * Puts back the tensors whose records are the @len shared bytes at @args. Unless @seen, the
 * client never looked at them.
 */
int undo_pop(struct conn *conn, const struct receipt *receipt, const char *args, uint32_t len,
	     bool seen);
/* Puts back, and takes over, the values of @put. Its fields and bytes are set too. */
int undo_values(struct server *server, const struct receipt *receipt, struct map_request *put);
/* Tries again the tuples whose keys had been put anew, and drops those whose maps have gone. */
void undo_retry_displaced(struct server *server);

static inline struct receipt receipt_of(const struct named_map *named, int64_t key, int64_t rank)
{
	return (struct receipt){ key, rank, named->id, named->epoch };
}

/* Call just before a pop's or a lease's completion is counted. */
static inline void keep_receipt(struct server_ring *ring, struct receipt receipt)
{
	ring->receipts[ring->completed & ring->mem.mask] = receipt;
}

/* Whether a give-up may be among the requests that have not been started. */
static inline bool give_up_is_pending(const struct server_ring *ring)
{
	return load_relaxed(&ring->mem.claims->give_up_end) - ring->sq_head - 1 <= ring->mem.mask;
}
