/* A tensor in the server's keeping: its record, just as a completion will carry it. */
#ifndef SERVER_VALUE_H
#define SERVER_VALUE_H

#include "core/record.h"
#include "server/conn/refs.h"
#include "server/handle.h"

/* More than the server's records of any one put. */
#define MAX_RECORDS_SIZE (128 << 10)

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

static inline size_t value_size(uint32_t record_size)
{
	return offsetof(struct value, record) + record_size;
}

/* Leaves the record unwritten. NULL without memory. */
static inline struct value *value_new(struct server *server, uint32_t record_size, uint64_t nbytes)
{
	struct value *value = recycler_alloc(&server->records, value_size(record_size));

	if (unlikely(!value))
		return NULL;
	value->head.nbytes = nbytes;
	value->head.next = NULL;
	value->buffer = NULL;
	value->record_size = record_size;
	value->charge = 0;
	return value;
}

static inline void value_free(struct server *server, struct value *value)
{
	if (value->buffer)
		buffer_unref(value->buffer);
	pool_uncharge(&server->pool, value->charge);
	recycler_free(&server->records, value, value_size(value->record_size));
}

/* Writes a reader's record, and returns its CQE's flags. A buffer needs refs_reserve() first. */
static inline uint8_t value_write(const struct value *value, void *dst, struct conn *conn,
				  bool popped)
{
	struct stage_tensor_record *record = memcpy(dst, &value->record, value->record_size);
	struct buffer *buffer = value->buffer;

	if (!popped || (buffer && buffer->refs > 1))
		record->flags = STAGE_TENSOR_SHARED;
	if (!buffer)
		return 0;
	buffer_ref(buffer);
	record->ref = ref_grant(conn, buffer);
	return STAGE_CQE_REFS;
}

#endif
