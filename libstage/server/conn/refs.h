#pragma once

#include "server/conn/conn.h"

/* References past this many are dropped in a chore. */
#define REFS_AT_ONCE SLICE_STEPS

int refs_reserve(struct conn *conn, unsigned int nr);
/* Needs a reservation, and takes over a reference of the caller's. */
uint32_t ref_grant(struct conn *conn, struct buffer *buffer);
/* False if the client holds no such reference. */
bool ref_drop(struct conn *conn, uint32_t ref);
void refs_collect_released(struct conn *conn);
void refs_drop_all(struct conn *conn);
