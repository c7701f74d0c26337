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

static int find_buffer(const struct conn *conn, const struct stage_tensor_record *record,
		       struct buffer **bufferp)
{
	struct buffer *buffer = id_table_get(&conn->refs, record->ref);

	if (unlikely(!buffer))
		return fail(-EINVAL, "%u is not a reference to a buffer", record->ref);
	if (unlikely(record->nbytes > buffer->size ||
		     record->offset - buffer->offset > buffer->size - record->nbytes))
		return fail(-EINVAL, "the tensor does not lie within its buffer");
	if (unlikely(record->offset & (dtype_infos[record->dtype].align - 1)))
		return fail(-EINVAL, "the tensor is not aligned for %s",
			    stage_dtype_name(record->dtype));
	*bufferp = buffer;
	return 0;
}

static __cold int place_on_device(const struct named_map *named, struct value *value)
{
	const struct gpu_segment *segment = buffer_segment(value->buffer);

	if (!named->gpu || segment->pool != &named->gpu->pool ||
	    value->record.dtype == STAGE_STRING) {
		value->buffer = NULL;
		return fail(-EINVAL, "its buffer is on another device than the field");
	}
	value->record.segment = segment->id;
	value->record.cuda_ordinal = named->gpu->ordinal;
	return 0;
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
	if (!ret && head.ref)
		ret = find_buffer(handle->conn, &head, &value->buffer);
	if (value->buffer && unlikely(!value->buffer->zone))
		ret = place_on_device(named, value);
	if (unlikely(ret)) {
		value_free(server, value);
		return field_blame(named->desc, field, ret);
	}
	if (value->buffer)
		buffer_ref(value->buffer);

	/* Each value pays its share of its key's entry, so that readers need never pay. */
	ret = memory_charge(server, value_size(size) + named->entry_share);
	if (likely(!ret))
		value->charge = value_size(size) + named->entry_share;
	if (unlikely(named->quota) && !ret)
		ret = quota_charge(server, named->quota, value);
	if (unlikely(ret)) {
		value_free(server, value);
		return ret;
	}
	*valuep = value;
	return 0;
}
