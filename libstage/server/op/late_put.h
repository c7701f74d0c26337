/* The server's side of a late put. See server/gateway.h. */
#pragma once

#include "server/ring/request.h"

int op_late_put(struct request *req, const struct stage_sqe *sqe);
/* For the engine's answer. True if it was admitted, and so is not to be finished yet. */
bool late_put_ends_wait(struct request *req, int res);
