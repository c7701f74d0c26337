/* Undoing the results that never reached their caller. */
#pragma once

#include "server/ring/returns.h"

/*
 * Undoes the untaken results that @cancel names, and turns their CQEs into -ECANCELED. False if
 * that takes a chore: call again until it is done.
 */
bool undo_results(struct server_ring *ring, const struct stage_sqe *cancel);
/* Undoes all of them, for a client that has gone. The caller stops the ring next. */
void undo_at_end(struct server_ring *ring);
/* Drops the references of the tensor records in a read's arguments, which may be shared. */
void reply_drop_refs(struct conn *conn, const struct stage_cqe *cqe, const char *args);
