/* The parser of network frames. All that it accepts can be copied and walked within its bounds. */
#include <stdlib.h>
#include <string.h>

#include "fuzz/fuzz.h"
#include "net/wire/message.h"

static void check_message(const struct entry *entry, const struct entry_shape *shape)
{
	struct message *message = message_new(entry, entry + 1, shape, shape->attached);
	struct entry_shape again;
	uint64_t attached = 0;

	REQUIRE(message && message->nr_payloads <= STAGE_MAX_FIELDS);
	for_each_payload(payload, message) {
		const struct stage_tensor_record *record = payload->record;

		REQUIRE((char *)record_next(record) <=
			message_args(message) + entry_arg_len(entry));
		REQUIRE(record->ref && record->nbytes <= STAGE_MAX_POOL);
		attached +=
			is_attached(record->nbytes) ? align_up(record->nbytes, STAGE_ARG_ALIGN) : 0;
	}
	REQUIRE(attached == shape->attached);
	REQUIRE(!entry_measure(&message->entry, message_args(message), &again));
	REQUIRE(!memcmp(shape, &again, sizeof(again)));
	free(message);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	/* A copy, which is aligned as a frame is. */
	char *frame = malloc(size ?: 1);
	struct entry_shape shape;
	int len;

	REQUIRE(frame);
	memcpy(frame, data, size);
	for (size_t at = 0; (len = entry_parse(frame + at, size - at, &shape)) > 0; at += len) {
		REQUIRE((size_t)len <= size - at && (size_t)len <= MAX_FRAME &&
			len % STAGE_ARG_ALIGN == 0);
		check_message((const void *)(frame + at), &shape);
	}
	REQUIRE(len == -EPROTO);
	free(frame);
	return 0;
}
