#pragma once

#include "server/maps.h"

struct handle {
	uint32_t id;
	bool watched;
	struct named_map *named;
	struct conn *conn;
	uint64_t deaths_reported;
	uint64_t returns_due; /* if not 0, it has been closed, and lasts only for those */
	struct list link;
	struct list requests; /* parked */
};

int handle_open(struct conn *conn, struct named_map *named, bool watched, struct handle **handlep);
void handle_close(struct handle *handle);
/* If the handle is watched, tells the map's readers that its writer has died. */
void handle_report_failure(struct handle *handle);
/* Closes the handles of a closed connection. False if the slice ends first. */
bool handles_close_slice(struct conn *conn);
/* Counts one unreported death as reported, and returns the process. */
const struct peer *handle_take_death(struct handle *handle);

/* An id's high bits are a serial number, so that a stale one does not reach another map. */
#define HANDLE_INDEX_BITS 19

static inline struct handle *handle_find(const struct conn *conn, uint32_t id)
{
	struct handle *handle = id_table_get(&conn->handles, id & low_bits(HANDLE_INDEX_BITS));

	return handle && handle->id == id ? handle : NULL;
}

static inline bool handle_has_unreported_deaths(const struct handle *handle)
{
	return handle->deaths_reported != handle->named->nr_deaths;
}
