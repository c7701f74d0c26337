#include "net/wire/frame.h"

#include <stdlib.h>

#include "core/description.h"

_Static_assert(sizeof(struct entry) % STAGE_ARG_ALIGN == 0, "arguments follow an entry");

static int malformed(const char *fault)
{
	return fail(-EPROTO, "a frame is malformed: %s", fault);
}

/* Adds the tensor records in @args to @shape. Returns their number, or -EPROTO. */
static int measure_records(const char *args, uint32_t len, struct entry_shape *shape)
{
	int nr = 0;

	for (uint32_t at = shape->first_record; at < len; nr++) {
		const struct stage_tensor_record *record = (const void *)(args + at);

		if (nr == STAGE_MAX_FIELDS)
			return malformed("there are too many tensors");
		if (!record_measure(record, len - at, STAGE_MAX_INLINE) || record->segment)
			return malformed(
				"a tensor's record is cut short, past a limit, or in device memory");
		shape->nr_payloads += !!record->ref;
		if (record->ref && is_attached(record->nbytes))
			shape->attached += align_up(record->nbytes, STAGE_ARG_ALIGN);
		at += record_size(record);
	}
	return nr;
}

static bool is_description(const struct description *desc, uint32_t len)
{
	struct description *copy;
	bool valid;

	if (len < description_size(1) || len > MAX_DESCRIPTION || !desc->map.nr_fields)
		return false;
	copy = calloc(1, len + DESCRIPTION_END);
	valid = copy && !description_check(memcpy(copy, desc, len), len);
	free(copy);
	return valid;
}

/* Results get the full checks here, because the client trusts what is in its CQ. */
static int measure_result(const struct stage_cqe *cqe, const char *args, struct entry_shape *shape)
{
	bool is_lease = cqe->opcode == STAGE_OP_LEASE;
	const struct stage_tensor_record *record;
	int nr = 0;

	if (cqe->res >= 0 && (opcode_is_read(cqe->opcode) || cqe->opcode == STAGE_OP_PUT_BATCH)) {
		shape->first_record = is_lease ? sizeof(struct stage_lease_record) : 0;
		nr = measure_records(args, cqe_records_end(cqe), shape);
		if (!nr && cqe->opcode != STAGE_OP_PUT_BATCH)
			return malformed("a read has no tensor");
	}
	if (nr < 0)
		return nr;
	if (nr != cqe->nr_tensors)
		return malformed("a result miscounts its tensors");
	for (record = (const void *)(args + shape->first_record); nr--;
	     record = record_next(record))
		if (record_check(record))
			return malformed("a tensor's dtype and shape disagree with its size");
	if (cqe->res == -EREMOTE)
		return malformed("a result asks for device memory to be mapped");
	if (cqe->res < 0 && cqe->arg_len && args[cqe->arg_len - 1])
		return malformed("an error's text has no end");
	if (cqe->res >= 0 && cqe->opcode == STAGE_OP_OPEN &&
	    !is_description((const void *)args, cqe->arg_len))
		return malformed("a map's record has the wrong size");
	return 0;
}

/* The arguments of all other requests are opaque here. */
static bool carries_tensors(unsigned int opcode)
{
	return opcode_puts(opcode) || opcode == STAGE_OP_ACK || opcode_returns(opcode);
}

int entry_measure(const struct entry *entry, const void *args, struct entry_shape *shape)
{
	*shape = (struct entry_shape){ entry_arg_len(entry) };
	if (entry_arg_len(entry) > MAX_ARGS)
		return malformed("an entry's arguments are too long");
	if (entry_has_cqe(entry))
		return measure_result(&entry->cqe, args, shape);
	if (entry->type != ENTRY_REQUEST || !carries_tensors(entry->sqe.opcode))
		return 0;
	shape->first_record = 0;
	return measure_records(args, sqe_records_end(&entry->sqe), shape) < 0 ? -EPROTO : 0;
}

int entry_parse(const void *data, size_t len, struct entry_shape *shape)
{
	const struct entry *entry = data;
	bool has_ring;

	if (len < sizeof(*entry) || len < entry_size(entry))
		return malformed("an entry is cut short");
	if (!entry->type || entry->type >= NR_ENTRY_TYPES ||
	    entry->flags & ~(ENTRY_WITHHELD | ENTRY_REJECTS))
		return malformed("an entry is of no known type");
	has_ring = (entry->type >= ENTRY_REQUEST && entry->type <= ENTRY_CLOSE_RING) ||
		   entry->type == ENTRY_ACK;
	if (has_ring ? entry->ring - 1 >= STAGE_MAX_RINGS : entry->ring)
		return malformed("an entry's ring is out of range");
	if (entry_measure(entry, entry + 1, shape))
		return -EPROTO;
	if (len - entry_size(entry) < shape->attached)
		return malformed("an attachment is cut short");
	return (int)(entry_size(entry) + shape->attached);
}
