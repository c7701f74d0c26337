#include "wire.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

_Static_assert(sizeof(struct stage_sqe) + WIRE_MAX_PAYLOAD +
			       STAGE_MAX_FIELDS *
				       (sizeof(struct stage_tensor_record) +
					STAGE_MAX_DIMS * sizeof(int64_t) + STAGE_ARG_ALIGN) <=
		       WIRE_MAX_TRANSFER,
	       "the largest payload fits, however many fields and dimensions it has");

ssize_t wire_read_entry(const char *data, size_t len, struct entry *entry)
{
	size_t size;

	if (len < sizeof(entry->sqe))
		return -EINVAL;
	memcpy(&entry->sqe, data, sizeof(entry->sqe));
	if (entry->sqe.arg_len > WIRE_MAX_TRANSFER - sizeof(entry->sqe))
		return -E2BIG;
	entry->args = data + sizeof(entry->sqe);
	size = sizeof(entry->sqe) + wire_pad(entry->sqe.arg_len);
	return size <= len ? (ssize_t)size : -EINVAL;
}

static bool all_zero(const void *data, size_t len)
{
	const char *bytes = data;

	while (len && !bytes[len - 1])
		len--;
	return !len;
}

static bool text_is_padded(const char *text, size_t size)
{
	size_t len = strnlen(text, size);

	return len < size && all_zero(text + len, size - len);
}

static bool read_field(const struct stage_field_record *record, struct stage_field *field)
{
	bool shaped = record->flags == STAGE_FIELD_SHAPED;

	*field = (struct stage_field){
		.name = record->name,
		.shape = shaped ? (const int64_t *)record->shape : NULL,
		.ndim = record->ndim,
		.dtype = record->dtype,
	};
	return (shaped || !record->flags) && record->ndim <= STAGE_MAX_DIMS &&
	       text_is_padded(record->name, sizeof(record->name)) &&
	       all_zero(record->resv, sizeof(record->resv)) &&
	       all_zero(record->shape + record->ndim,
			(STAGE_MAX_DIMS - record->ndim) * sizeof(int64_t));
}

size_t wire_map_size(const struct stage_map_desc *desc)
{
	return sizeof(struct stage_map_record) +
	       desc->nr_fields * sizeof(struct stage_field_record);
}

const char *wire_read_map(const struct entry *entry, struct wire_map *map)
{
	const struct stage_map_record *record = (const void *)entry->args;
	const struct stage_field_record *fields;

	if (entry->sqe.arg_len < sizeof(*record))
		return "the map's record is cut short";
	map->name = record->name;
	map->desc = (struct stage_map_desc){
		.size = sizeof(map->desc),
		.fields = map->fields,
		.nr_fields = record->nr_fields,
		.flags = record->flags,
		.capacity = record->capacity,
		.memory_limit = record->memory_limit,
		.writers = record->writers,
		.device = record->device,
	};
	if (record->nr_fields > STAGE_MAX_FIELDS || entry->sqe.arg_len != wire_map_size(&map->desc))
		return "the arguments are not a map's record and one for each of its fields";
	if (!text_is_padded(record->name, sizeof(record->name)) ||
	    !text_is_padded(record->device, sizeof(record->device)) ||
	    !all_zero(record->resv, sizeof(record->resv)) || record->ordinal_tag ||
	    !all_zero(record->uuid, sizeof(record->uuid)))
		return "the map's record is malformed";
	if (!record->nr_fields && (record->device[0] || record->capacity || record->memory_limit ||
				   record->writers || record->flags))
		return "a map needs at least one field";
	fields = (const void *)(record + 1);
	for (uint32_t i = 0; i < record->nr_fields; i++)
		if (!read_field(&fields[i], &map->fields[i]))
			return "a field's record is malformed";
	return NULL;
}

void wire_write_map(void *dst, const struct stage_map_desc *desc)
{
	struct stage_map_record *record = dst;
	struct stage_field_record *fields = (void *)(record + 1);

	snprintf(record->device, sizeof(record->device), "%s", desc->device);
	record->capacity = desc->capacity;
	record->memory_limit = desc->memory_limit;
	record->writers = desc->writers;
	record->flags = desc->flags;
	record->nr_fields = desc->nr_fields;
	for (uint32_t i = 0; i < desc->nr_fields; i++) {
		const struct stage_field *field = &desc->fields[i];

		snprintf(fields[i].name, sizeof(fields[i].name), "%s", field->name ?: "");
		fields[i].dtype = field->dtype;
		if (!field->shape)
			continue;
		fields[i].ndim = field->ndim;
		fields[i].flags = STAGE_FIELD_SHAPED;
		memcpy(fields[i].shape, field->shape, field->ndim * sizeof(int64_t));
	}
}

static size_t payload_offset(uint32_t ndim)
{
	return sizeof(struct stage_tensor_record) + wire_pad(ndim * sizeof(int64_t));
}

static size_t tensor_size(const struct stage_tensor *tensor)
{
	return payload_offset(tensor->ndim) + wire_pad(tensor->nbytes);
}

static bool is_empty(const struct stage_tensor *tensor)
{
	for (uint32_t dim = 0; dim < tensor->ndim; dim++)
		if (!tensor->shape[dim])
			return true;
	return false;
}

static const char *read_tensor(const char *args, size_t len, int field, struct stage_tensor *tensor)
{
	const struct stage_tensor_record *record = (const void *)args;

	if (len < sizeof(*record))
		return "a tensor's record is missing";
	if (record->field != field || record->flags || record->ref || record->offset ||
	    record->segment || record->cuda_ordinal)
		return "a tensor's record is out of order, refers to a buffer or sets what is reserved";
	if (record->nbytes > len || payload_offset(record->ndim) + wire_pad(record->nbytes) > len)
		return "a tensor's record is cut short";
	*tensor = (struct stage_tensor){
		.data = (void *)(args + payload_offset(record->ndim)),
		.shape = (const void *)(record + 1),
		.nbytes = record->nbytes,
		.ndim = record->ndim,
		.dtype = record->dtype,
	};
	/* The library would work out a size of 0 from the shape, and read that much. */
	return tensor->nbytes || is_empty(tensor) ? NULL : "a tensor's record leaves out its size";
}

const char *wire_read_tensors(const struct entry *entry, struct stage_tensor *tensors)
{
	size_t len = entry->sqe.arg_len, used = 0;

	for (uint64_t fields = entry->sqe.fields; fields; fields &= fields - 1) {
		const char *fault = read_tensor(entry->args + used, len - used,
						__builtin_ctzll(fields), tensors);

		if (fault)
			return fault;
		used += tensor_size(tensors++);
	}
	return used == len ? NULL : "the put has more arguments than fields";
}

size_t wire_tuple_size(const struct stage_tuple *tuple)
{
	size_t size = 0;

	for (uint32_t i = 0; i < tuple->nr_tensors; i++)
		size += tensor_size(&tuple->tensors[i]);
	return size;
}

void wire_write_tuple(char *dst, const struct stage_tuple *tuple)
{
	for (uint32_t i = 0; i < tuple->nr_tensors; i++) {
		const struct stage_tensor *tensor = &tuple->tensors[i];
		const struct stage_tensor_record record = {
			.dtype = tensor->dtype,
			.ndim = tensor->ndim,
			.field = tensor->field,
			.nbytes = tensor->nbytes,
		};

		memcpy(dst, &record, sizeof(record));
		memcpy(dst + sizeof(record), tensor->shape, tensor->ndim * sizeof(int64_t));
		memcpy(dst + payload_offset(tensor->ndim), tensor->data, tensor->nbytes);
		dst += tensor_size(tensor);
	}
}
