#pragma once

#include "server/ring/request.h"

/* Answers a read with empty buffers in the pool. If it succeeds, download_start() must follow. */
int download_deliver(struct request *req, const struct map_entry *entry);
void download_start(struct request *req);
