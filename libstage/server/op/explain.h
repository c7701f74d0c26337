#pragma once

#include "server/handle.h"
#include "server/ring/request.h"

/* Why a put or a read waits, as an enum stage_wait_reason, and the fields that its key lacks. */
int explain_wait(const struct request *req, uint64_t *missing);
/* Sets the message for the engine's verdict on a put or a read. -EOWNERDEAD needs @dead. */
void explain_failure(const struct request *req, int res, const struct peer *dead);
int explain_removed(const struct named_map *named);
