/* A tensor in the server's keeping: its record, just as a completion will carry it. */
#ifndef SERVER_VALUE_H
#define SERVER_VALUE_H

#include "server/maps.h"

struct value {
	struct map_value head;
	struct buffer *buffer; /* NULL if the payload follows the record */
	uint32_t record_size;
	uint32_t charge; /* against the pool's limit */
	struct stage_tensor_record record;
};

static inline struct value *to_value(struct map_value *head)
{
	return container_of(head, struct value, head);
}

/* Copies and checks the record for @field that starts the @len shared bytes at @args. */
int value_read(struct handle *handle, unsigned int field, const char *args, uint32_t len,
	       struct value **valuep);
void value_free(struct server *server, struct value *value);

#endif
