#pragma once

#include "server/ring/request.h"

/* Sets the copy of a put whose values have been read. One of the other two must follow. */
int upload_prepare(struct request *req);
void upload_start(struct request *req);
void upload_abandon(struct request *req);
