/* Small reusable ids, from 1 up, for objects that clients name. Any number is safe to look up. */
#pragma once

#include "core/util.h"

struct id_slot {
	void *item;
	uint32_t next_free;
};

/* All zeros is an empty table. */
struct id_table {
	struct id_slot *slots;	    /* id N is at N - 1 */
	uint32_t room, size, count; /* slots allocated, ever used, and in use */
	uint32_t first_free;
};

/* Makes sure that the next @nr additions succeed. 0 or -ENOMEM. */
int id_table_reserve(struct id_table *table, uint32_t nr);
void id_table_destroy(struct id_table *table);
/* The first item with an id above *@cursor, which becomes that id; NULL past the last. */
void *id_table_next(const struct id_table *table, uint64_t *cursor);

/* Needs id_table_reserve() first. No id exceeds the table's peak number of items. */
static inline uint32_t id_table_add(struct id_table *table, void *item)
{
	uint32_t id = table->first_free;

	if (likely(id))
		table->first_free = table->slots[id - 1].next_free;
	else
		id = ++table->size;
	table->count++;
	table->slots[id - 1].item = item;
	return id;
}

static inline void *id_table_get(const struct id_table *table, uint32_t id)
{
	return id - 1 < table->size ? table->slots[id - 1].item : NULL;
}

static inline void id_table_del(struct id_table *table, uint32_t id)
{
	table->slots[id - 1] = (struct id_slot){ .next_free = table->first_free };
	table->first_free = id;
	table->count--;
}
