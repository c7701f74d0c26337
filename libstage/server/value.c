#include <inttypes.h>
#include <string.h>

#include "core/record.h"
#include "server/conn/memory.h"
#include "server/gpu/gpu.h"
#include "server/value.h"

static int check_tensor(const struct stage_field_record *field,
			const struct stage_tensor_record *record)
{
	int ret = record_check(record);

	if (ret || (record->dtype == field->dtype && !field->flags))
		return ret;
	return field_check_tensor(field, record->dtype, record_shape(record), record->ndim);
}

static __cold int place_on_device(const struct named_map *named, struct buffer *buffer,
				  struct stage_tensor_record *record)
{
	const struct gpu_segment *segment = buffer_segment(buffer);

	if (!named || !named->gpu || segment->pool != &named->gpu->pool ||
	    record->dtype == STAGE_STRING)
		return fail(-EINVAL, "its buffer is on another device than the field");
	record->segment = segment->id;
	record->cuda_ordinal = named->gpu->ordinal;
	return 0;
}

int record_find_buffer(const struct conn *conn, const struct named_map *named,
		       struct stage_tensor_record *record, uint64_t nbytes, struct buffer **bufferp)
{
	struct buffer *buffer = id_table_get(&conn->refs, record->ref);

	if (unlikely(!buffer))
		return fail(-EINVAL, "%u is not a reference to a buffer", record->ref);
	if (unlikely(nbytes > buffer->size ||
		     record->offset - buffer->offset > buffer->size - nbytes))
		return fail(-EINVAL, "the tensor does not lie within its buffer");
	if (unlikely(record->offset & (dtype_infos[record->dtype].align - 1)))
		return fail(-EINVAL, "the tensor is not aligned for %s",
			    stage_dtype_name(record->dtype));
	if (unlikely(!buffer->zone) && place_on_device(named, buffer, record))
		return -EINVAL;
	*bufferp = buffer;
	return 0;
}

int value_charge(struct named_map *named, struct value *value)
{
	/* Each value pays its share of its key's entry, so that readers need never pay. */
	uint32_t charge = value_size(value->record_size) + named->entry_share;
	int ret = memory_charge(named->server, charge);

	if (unlikely(ret))
		return ret;
	value->charge = charge;
	return unlikely(named->quota) ? quota_charge(named->server, named->quota, value) : 0;
}

struct map_value *const *values_stand_in(struct stand_ins *room, struct map_value *const *values,
					 uint64_t fields, uint64_t missing)
{
	for_each_bit(field, fields & ~missing)
		room->values[field] = values[field];
	for_each_bit(field, missing) {
		struct value *empty = memset(&room->empty[field], 0, sizeof(room->empty[0]));

		empty->record_size = record_head_size(1);
		empty->record =
			(struct stage_tensor_record){ STAGE_UINT8, 1, field, STAGE_TENSOR_MISSING };
		room->values[field] = &empty->head;
	}
	return room->values;
}

int value_read(struct handle *handle, unsigned int field, const char *args, uint32_t len,
	       struct value **valuep)
{
	struct named_map *named = handle->named;
	struct server *server = named->server;
	struct stage_tensor_record head;
	struct value *value;
	uint32_t size;
	int ret;

	if (unlikely(len < sizeof(head)))
		return field_blame(named->desc, field, fail(-EINVAL, "its record is missing"));
	memcpy(&head, args, sizeof(head));
	compiler_barrier();
	size = record_measure(&head, len, STAGE_MAX_INLINE);
	if (unlikely(!size || !record_suits_put(&head, field)))
		return field_blame(named->desc, field, fail(-EINVAL, "its record is malformed"));

	value = value_new(server, size, head.nbytes);
	if (unlikely(!value))
		return fail_nomem();
	value->unseen = head.flags & STAGE_TENSOR_COPY;
	head.flags = 0;
	value->record = head;
	memcpy(record_shape(&value->record), args + sizeof(head), size - sizeof(head));

	ret = check_tensor(&named->desc->fields[field], &value->record);
	if (!ret && head.ref && likely(!handle->conn->reads_late_put))
		ret = record_find_buffer(handle->conn, named, &value->record, head.nbytes,
					 &value->buffer);
	if (unlikely(ret)) {
		value_free(server, value);
		return field_blame(named->desc, field, ret);
	}
	if (value->buffer)
		buffer_ref(value->buffer);
	ret = value_charge(named, value);
	if (unlikely(ret)) {
		value_free(server, value);
		return ret;
	}
	*valuep = value;
	return 0;
}
