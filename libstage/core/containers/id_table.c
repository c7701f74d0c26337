#include "core/containers/id_table.h"

#include <stdlib.h>

#include "core/error.h"

int id_table_reserve(struct id_table *table, uint32_t nr)
{
	struct id_slot *slots;
	uint32_t room;

	if (likely(table->count + nr <= table->room))
		return 0;
	room = round_up_pow2(max_u64(table->count + nr, 16));
	/* A large block is remapped and not copied, and its new pages are not touched here. */
	slots = reallocarray(table->slots, room, sizeof(*slots));
	if (!slots)
		return fail_nomem();
	table->slots = slots;
	table->room = room;
	return 0;
}

void id_table_destroy(struct id_table *table)
{
	free(table->slots);
}

void *id_table_next(const struct id_table *table, uint64_t *cursor)
{
	while (*cursor < table->size) {
		void *item = table->slots[(*cursor)++].item;

		if (item)
			return item;
	}
	return NULL;
}
