/* Quotas: how much of the pool the values of one container's maps may keep. */
#pragma once

#include "server/maps.h"

struct value;

struct quota {
	uint64_t limit, used, refusals;
	struct hash buffers; /* those that its values name, each of which counts once */
	char container[STAGE_MAX_NAME + 1];
};

/* Call quotas_destroy() even if this fails. */
int quotas_init(struct server *server, const struct stage_open_opts *opts);
void quotas_destroy(struct server *server);

/* Maps and values name their quota by a number, counted from 1. Returns 0 if the map has none. */
uint8_t quota_of_map(const struct server *server, const char *name);

/* Counts @value, with its buffer, whatever the limit. 0, or -ENOMEM for a buffer of the pool. */
int quota_charge(struct server *server, uint8_t number, struct value *value);
void quota_uncharge(struct server *server, struct value *value);

int quota_check_slowly(const struct named_map *named);

/* -EDQUOT if the values of a put, which have been counted, take the container past its limit. */
static inline int quota_check(const struct named_map *named)
{
	return unlikely(named->quota) ? quota_check_slowly(named) : 0;
}
