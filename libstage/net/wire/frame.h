/*
 * What a link's carrier moves. A frame is one tagged message that holds a batch of entries.
 *
 * An entry is a struct entry, then its arguments as in a ring, then its attachments, each padded to
 * STAGE_ARG_ALIGN. A tensor that lies in a buffer has REF_PAYLOAD for its reference and no offset.
 * Its payload is an attachment if it is small, and otherwise a tagged message of its own.
 *
 * Frames, and such payloads, are numbered in the order that they are sent, and a tag is made from
 * the number. A request's deadline is the time that remains. A result's arg_off is the index of its
 * completion on the server's ring, for STAGE_OP_RETURN.
 *
 * Under ABLE_ACK, the client tells how many of each ring's results have reached it: in every
 * request's arg_off, and in an ENTRY_ACK when it has got one that took something. The gateway
 * undoes what is unacknowledged when the client goes. For sessions, see gateway/session.c.
 */
#pragma once

#include <string.h>

#include "core/record.h"
#include "io/undo.h"
#include "net/module.h"

enum entry_type {
	ENTRY_READY = 1,       /* under ucx://, the first entry in each direction */
	ENTRY_REQUEST = 2,     /* ring, sqe */
	ENTRY_RESULT = 3,      /* ring, cqe */
	ENTRY_OPEN_RING = 4,   /* ring: a number that is free, sqe.value: its entries */
	ENTRY_RING_OPENED = 5, /* ring, cqe: res with a message, or value: its id in statistics */
	ENTRY_CLOSE_RING = 6,  /* ring, which has nothing in flight */
	ENTRY_GOODBYE = 7,     /* the last entry; its receiver hangs up */
	ENTRY_SEND = 8, /* sqe.value: the number of the first payload that an entry withheld */
	ENTRY_DROP = 9, /* the same, for payloads that are no longer wanted */
	ENTRY_ACK = 10, /* ring, sqe.arg_off: how many of its results have arrived */
	/*
	 * sqe.key: which gateway, sqe.value: which of its sessions, or 0, sqe.fields: 1 if its
	 * server began with the state of an earlier one
	 */
	ENTRY_SESSION = 11,
	ENTRY_RESUMED = 12, /* the client has repeated all that it may have to */
	NR_ENTRY_TYPES,
};

/* The entry's separate payloads stay with the sender until ENTRY_SEND asks for them. */
#define ENTRY_WITHHELD BIT(0)
/* The last result that this request acknowledges came too late, and is to be undone. */
#define ENTRY_REJECTS BIT(1)

struct entry {
	uint32_t type;
	uint32_t ring; /* from 1 to STAGE_MAX_RINGS */
	uint32_t flags;
	uint32_t serial; /* in a session, of a ring's opening, or of a request and its result */
	union {
		struct stage_sqe sqe;
		struct stage_cqe cqe;
	};
};

#define REF_PAYLOAD 1

#define MAX_ATTACHMENT 4096
/* Enough for the arguments of any request or result, and small enough for any idle ring. */
#define MAX_ARGS  (60 << 10)
#define MAX_FRAME (sizeof(struct entry) + MAX_ARGS + STAGE_MAX_FIELDS * MAX_ATTACHMENT)

/* Where an entry's tensor records are, and what follows from them. */
struct entry_shape {
	uint32_t first_record; /* offset in the arguments, or their length if there is none */
	uint32_t nr_payloads;
	uint32_t attached; /* bytes, with padding */
};

/* Checks that @args are what the entry says. 0 or -EPROTO. */
int entry_measure(const struct entry *entry, const void *args, struct entry_shape *shape);
/* Checks the entry that @data begins with, and returns its whole size or -EPROTO. */
int entry_parse(const void *data, size_t len, struct entry_shape *shape);

/* Whether the gateway keeps this result until it is acknowledged, even outside a session. */
static inline bool result_needs_ack(const struct stage_cqe *cqe)
{
	return !cqe->res && (cqe->nr_tensors || opcode_only_takes(cqe->opcode));
}

static inline bool opcode_puts(unsigned int opcode)
{
	return opcode == STAGE_OP_PUT || opcode == STAGE_OP_PUT_BATCH;
}

static inline bool opcode_returns(unsigned int opcode)
{
	return opcode == STAGE_OP_RETURN || opcode == STAGE_OP_RETURN_BATCH;
}

static inline bool request_returns_through(const struct stage_sqe *sqe, uint32_t handle)
{
	return opcode_returns(sqe->opcode) && sqe->map == handle;
}

/* For pool memory. A return that finds none even past the limit would otherwise lose its tuple. */
static inline bool request_waits_for_room(const struct stage_sqe *sqe)
{
	return sqe->flags & STAGE_SQE_WAIT || opcode_returns(sqe->opcode);
}

/* A client that gets copies cannot map the card, even if it sees the same UUID. */
static inline void hide_card(struct stage_map_record *map)
{
	memset(map->uuid, 0, sizeof(map->uuid));
}

static inline bool entry_has_cqe(const struct entry *entry)
{
	return entry->type == ENTRY_RESULT || entry->type == ENTRY_RING_OPENED;
}

static inline uint32_t entry_arg_len(const struct entry *entry)
{
	return entry_has_cqe(entry) ? entry->cqe.arg_len : entry->sqe.arg_len;
}

/* The size of an entry and its arguments, without its attachments. */
static inline size_t entry_size(const struct entry *entry)
{
	return sizeof(*entry) + align_up(entry_arg_len(entry), STAGE_ARG_ALIGN);
}

static inline bool is_attached(uint64_t size)
{
	return size <= MAX_ATTACHMENT;
}
