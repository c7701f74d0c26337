#pragma once

#include "server/ring/request.h"

/* Delivers a key as empty buffers in the pool. Once one has been, download_start() must follow. */
int download_deliver(struct request *req, const struct map_entry *entry);
void download_start(struct request *req);
