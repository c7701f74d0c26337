#pragma once

#include "server/ring/request.h"

/* The engine's callbacks, for a read of several keys. */
int batch_gather(struct map *map, struct map_request *read, const struct map_entry *entry);
bool batch_take_at_once(struct map *map, struct map_request *read, uint32_t nr);
/* @values are those of @entry, or stand for them. */
int batch_deliver(struct request *req, const struct map_entry *entry,
		  struct map_value *const *values);
/* Leaves the reply of a read that has succeeded ready to send, and frees the rest. */
void batch_reply(struct request *req);
/* For one that is failing with @res. Gives the error, which differs if it only counts. */
int batch_tell_count(struct request *req, int res);
/* For one that has failed. */
void batch_abandon(struct request *req);
