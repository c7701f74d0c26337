#pragma once

#include "server/conn/conn.h"

/*
 * Serves a slice of the rings that have @serve_at_end set. False if work is left, and none of them
 * may be stopped yet.
 */
bool last_requests_serve(struct conn *conn);
