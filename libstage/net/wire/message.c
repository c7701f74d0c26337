#include "net/wire/message.h"

#include <stdlib.h>
#include <string.h>

#include "core/batch.h"

struct message *message_alloc(size_t len, uint32_t nr_payloads)
{
	size_t size = offsetof(struct message, entry) + align_up(len, STAGE_ARG_ALIGN);
	struct message *message = malloc(size + nr_payloads * sizeof(struct payload));

	if (!message)
		return NULL;
	memset(message, 0, offsetof(struct message, entry));
	list_init(&message->link);
	message->payloads = (void *)((char *)message + size);
	return message;
}

struct message *message_new(const struct entry *entry, const void *args,
			    const struct entry_shape *shape, size_t attached)
{
	struct message *message = message_alloc(entry_size(entry) + attached, shape->nr_payloads);
	size_t len = entry_arg_len(entry), padded = align_up(len, STAGE_ARG_ALIGN);
	struct stage_tensor_record *record;

	if (!message)
		return NULL;
	message->entry = *entry;
	if (len)
		memcpy(message_args(message), args, attached ? padded + attached : len);
	memset(message_args(message) + len, 0, padded - len);

	record = (void *)(message_args(message) + shape->first_record);
	for (; message->nr_payloads < shape->nr_payloads; record = record_next(record)) {
		if (!record->ref)
			continue;
		message->payloads[message->nr_payloads++] = (struct payload){ record };
		if (is_attached(record->nbytes))
			continue;
		message->nr_separate++;
		message->separate_bytes += record->nbytes;
	}
	return message;
}

struct message *message_copy(const struct message *message)
{
	size_t size = entry_size(&message->entry);
	struct message *copy = message_alloc(size, message->nr_payloads);

	if (!copy)
		return NULL;
	memcpy(&copy->entry, &message->entry, size);
	copy->nr_separate = message->nr_separate;
	copy->separate_bytes = message->separate_bytes;
	for_each_payload(payload, message) {
		char *record =
			message_args(copy) + ((char *)payload->record - message_args(message));

		copy->payloads[copy->nr_payloads++] =
			(struct payload){ (void *)record, payload->data, payload->holder };
	}
	return copy;
}

/* The batch's rows are gathered from their buffers into one payload. */
static struct message *message_of_batch(struct entry entry,
					const struct stage_tensor_record *record, const char *pool)
{
	const char *batch = record->ref ? pool + record->offset : record_payload(record);
	uint64_t size = batch_flatten(NULL, batch, pool);
	struct message *message;
	struct payload *payload;

	entry.cqe.arg_len = record_head_size(1);
	message = message_alloc(entry_size(&entry) + size, 1);
	if (!message)
		return NULL;
	message->entry = entry;
	payload = &message->payloads[message->nr_payloads++];
	*payload = (struct payload){ (void *)message_args(message),
				     message_args(message) + entry.cqe.arg_len };
	carrier_init(payload->record, size);
	payload->record->ref = REF_PAYLOAD;
	batch_flatten(payload->data, batch, pool);
	message->nr_separate = !is_attached(size);
	message->separate_bytes = message->nr_separate ? size : 0;
	return message;
}

struct message *message_of_result(const struct entry *entry, const void *args, char *pool)
{
	struct entry_shape shape;
	struct message *message;

	if (!entry->cqe.res && opcode_reads_batch(entry->cqe.opcode))
		return message_of_batch(*entry, args, pool);
	message = entry_measure(entry, args, &shape) ? NULL : message_new(entry, args, &shape, 0);
	if (!message)
		return NULL;
	for_each_payload(payload, message)
		payload->data = pool + payload->record->offset;
	return message;
}

struct message *message_plain(const struct entry *entry, const void *args)
{
	return message_new(entry, args, &(struct entry_shape){ 0 }, 0);
}

struct message *message_answer(enum entry_type type, uint32_t ring, struct stage_cqe cqe)
{
	const char *text = stage_last_error();
	struct entry entry = { type, ring };

	cqe.arg_len = cqe.res < 0 && cqe.res != -ECANCELED ? strlen(text) + 1 : 0;
	entry.cqe = cqe;
	return message_plain(&entry, text);
}

struct message *message_answer_to(const struct message *request, int res, uint8_t cqe_flags)
{
	const struct stage_sqe *sqe = &request->entry.sqe;
	struct message *result = message_answer(
		ENTRY_RESULT, request->entry.ring,
		(struct stage_cqe){ sqe->user_data, res, sqe->opcode, cqe_flags, .key = sqe->key });

	if (result)
		result->entry.serial = request->entry.serial;
	return result;
}

/*
 * The server lets the records of a put that waits pass the pool's limit, unless the pool is past it
 * already. So a put without payloads needs one byte: getting that shows that the pool is not. A
 * posted put has an overdraft instead.
 */
uint64_t message_room(const struct message *message)
{
	const struct stage_sqe *sqe = &message->entry.sqe;
	uint64_t size = 0;

	if (!message->nr_payloads)
		return opcode_puts(sqe->opcode) && sqe->flags & STAGE_SQE_WAIT &&
		       !(sqe->flags & STAGE_SQE_POSTED);

	for_each_payload(payload, message)
		size = align_up(size, COLUMN_ALIGN) + payload->record->nbytes;
	return size;
}

void message_place_payloads(struct message *message, const struct stage_buffer_record *room)
{
	uint64_t at = 0;

	for_each_payload(payload, message) {
		payload->record->ref = room->ref;
		payload->record->offset = room->offset + at;
		at = align_up(at + payload->record->nbytes, COLUMN_ALIGN);
	}
}

void messages_free(struct list *list)
{
	while (!list_empty(list))
		free(message_pop(list));
}
