#pragma once

#include "server/conn/conn.h"

/* The first two take the lock. A segment that a client has asked for lasts until it hangs up. */
int segment_export(struct conn *conn, uint32_t id, struct stage_segment_record *record, int *fd);
int segment_confirm(struct conn *conn, uint32_t id);
bool segment_is_imported(const struct conn *conn, uint32_t id);
void segments_forget(struct conn *conn);
