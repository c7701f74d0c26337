#pragma once

#include "server/maps.h"
#include "server/ring/request.h"

/* The engine's verdict on the row that @req has submitted. */
void put_batch_row_ended(struct request *req, int res);
/*
 * Lets the rest of the oldest parked batch in, past the bounds, and others as their turns come.
 * With @poster, only the batches that it has posted. False if there is none.
 */
bool put_batches_force(struct named_map *named, const struct handle *poster);
/*
 * For a server that is about to save its state, where a batch that has begun goes on past the
 * bounds. Lets in the next row of one that is parked. False once none is left.
 */
bool put_batches_finish_begun(struct named_map *named);
