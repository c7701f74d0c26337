#pragma once

#include "server/maps.h"
#include "server/ring/request.h"

/* Called at the end of an upload. If @res is an error, this thread's message says why. */
typedef void upload_done_fn(void *owner, int res);

/* Sets the copy of a put whose values have been read. One of the next four must follow. */
int upload_prepare(struct named_map *named, struct map_request *put);
/* Finishes @req at the end. */
void upload_start(struct request *req);
/* The same for a request that has been offloaded already, or is NULL. */
void upload_start_offloaded(struct map_request *put, struct request *req);
void upload_start_for(struct map_request *put, upload_done_fn *done, void *owner);
void upload_abandon(struct map_request *put);
/* Moves to the GPU the values of a tuple that is in no map. False if no upload has begun. */
bool upload_returned(struct named_map *named, struct map_request *put, upload_done_fn *done,
		     void *owner);
