#pragma once

#include "server/conn/conn.h"

struct shelved {
	uint64_t bytes, buffers;
};

/* False for large buffers of a server that does not spin, which gives up latency to use less. */
bool shelves_may_stock(const struct server *server, uint64_t size);
void shelves_note_miss(struct conn *conn, uint64_t size);
void shelves_restock(struct conn *conn);
void shelves_take_back(struct conn *conn);
void shelves_take_back_idle(struct conn *conn);
struct shelved shelves_count(const struct conn *conn);
