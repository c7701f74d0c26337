#pragma once

#include "server/conn/conn.h"

struct shelved {
	uint64_t bytes, buffers;
};

void shelves_note_miss(struct conn *conn, uint64_t size);
void shelves_restock(struct conn *conn);
void shelves_take_back(struct conn *conn);
void shelves_take_back_idle(struct conn *conn);
struct shelved shelves_count(const struct conn *conn);
