/* A tensor in the server's keeping: its record, just as a completion will carry it. */
#pragma once

#include "core/record.h"
#include "server/conn/refs.h"
#include "server/handle.h"
#include "server/quota.h"

/* More than the server's records of any one put. */
#define MAX_RECORDS_SIZE (128 << 10)

struct value {
	struct map_value head;
	struct buffer *buffer; /* NULL if the payload follows the record */
	uint16_t record_size;
	bool unseen;	 /* no client can look at its part of the buffer, whoever has a reference */
	uint8_t quota;	 /* that it counts against, or 0 */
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

/*
 * Finds the buffer in which @nbytes lie from the record's offset on. If that is on the GPU of
 * @named, which may be NULL, it says so in the record.
 */
int record_find_buffer(const struct conn *conn, const struct named_map *named,
		       struct stage_tensor_record *record, uint64_t nbytes,
		       struct buffer **bufferp);
/* Counts a new value against the pool. */
int value_charge(struct named_map *named, struct value *value);

/* Room for a key's values with empty ones among them. */
struct stand_ins {
	struct map_value *values[STAGE_MAX_FIELDS];
	struct {
		struct value value;
		int64_t shape[2];
	} empty[STAGE_MAX_FIELDS];
};

__cold struct map_value *const *values_stand_in(struct stand_ins *room,
						struct map_value *const *values, uint64_t fields,
						uint64_t missing);

/* Copies the record that starts the @len shared bytes at @args. Returns its size, or 0. */
static inline uint32_t record_copy_head(struct stage_tensor_record *head, const char *args,
					uint32_t len)
{
	if (len < sizeof(*head))
		return 0;
	memcpy(head, args, sizeof(*head));
	compiler_barrier();
	return record_measure(head, len, STAGE_MAX_INLINE);
}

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
	value->unseen = false;
	value->quota = 0;
	value->charge = 0;
	return value;
}

static inline void value_free(struct server *server, struct value *value)
{
	if (unlikely(value->quota))
		quota_uncharge(server, value);
	if (value->buffer)
		buffer_unref(value->buffer);
	pool_uncharge(&server->pool, value->charge);
	recycler_free(&server->records, value, value_size(value->record_size));
}

static inline void put_drop_values(struct server *server, struct map_request *put)
{
	for (struct map_value *head; (head = put->values);) {
		put->values = head->next;
		value_free(server, to_value(head));
	}
}

/* Whether others may hold the bytes that a read is about to give. */
static inline bool value_is_shared(const struct value *value, bool popped)
{
	return !popped || (value->buffer && value->buffer->refs > 1 && !value->unseen);
}

/* What the records of some values take: bytes of a reply, and references to buffers. */
struct reply_size {
	uint32_t len, nr_refs;
};

static __hot_inline struct reply_size values_measure(struct map_value *const *values,
						     uint64_t fields)
{
	struct reply_size size = { 0 };

	for_each_bit(field, fields) {
		size.len += to_value(values[field])->record_size;
		size.nr_refs += !!to_value(values[field])->buffer;
	}
	return size;
}

/*
 * Writes a read's records to @dst, and describes them in @cqe. Their references go to @conn, which
 * has reserved them with refs_reserve().
 */
static __hot_inline void values_write(struct map_value *const *values, uint64_t fields, bool popped,
				      struct conn *conn, struct stage_cqe *cqe, char *dst)
{
	for_each_bit(field, fields) {
		struct value *value = to_value(values[field]);
		struct stage_tensor_record *record =
			memcpy(dst, &value->record, value->record_size);
		struct buffer *buffer = value->buffer;

		dst += value->record_size;
		cqe->nr_tensors++;
		if (value_is_shared(value, popped))
			record->flags = value->record.flags | STAGE_TENSOR_SHARED;
		if (!buffer)
			continue;
		value->unseen = false;
		buffer_ref(buffer);
		record->ref = ref_grant(conn, buffer);
		cqe->flags |= STAGE_CQE_REFS;
	}
}

static inline void values_free(struct server *server, struct map_value *const *values,
			       unsigned int nr)
{
	for (unsigned int i = 0; i < nr; i++)
		value_free(server, to_value(values[i]));
}
