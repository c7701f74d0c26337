/* What the two files of STAGE_OP_STAT share. These return as an opcode's handler does. */
#pragma once

#include <string.h>

#include "server/maps.h"
#include "server/ring/complete.h"

/* The first member of each record is its size. */
static inline int send_record(struct request *req, void *record, uint32_t size)
{
	void *reply = reply_reserve(req, size);

	if (!reply)
		return fail_nomem();
	memcpy(record, &size, sizeof(size));
	memcpy(reply, record, size);
	return 0;
}

/* In stat_map.c. */
int stat_map(struct request *req, const struct named_map *named);
int stat_next_group(struct request *req, struct server *server, uint64_t *cursor);
int stat_wait(struct request *req, const struct request *parked);
