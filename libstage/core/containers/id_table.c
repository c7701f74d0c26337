#include "core/containers/id_table.h"

#include <stdlib.h>
#include <string.h>

#include "core/error.h"

int id_table_reserve(struct id_table *table, uint32_t nr)
{
	struct id_slot *slots;
	uint32_t size;

	if (likely(table->count + nr <= table->size))
		return 0;
	size = round_up_pow2(max_u64(table->count + nr, 16));
	slots = reallocarray(table->slots, size, sizeof(*slots));
	if (!slots)
		return fail_nomem();
	memset(slots + table->size, 0, (size - table->size) * sizeof(*slots));
	table->slots = slots;
	table->size = size;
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
