/*
 * Keys on their way back to their map, after a read that is undone.
 *
 * A pop removes its key at once, and keeps only a receipt. The tuple itself is still whole in the
 * completion, and is read back from there, with all the checks of a put.
 */
#pragma once

#include "server/handle.h"
#include "server/ring/request.h"

/*
 * These two put back what the @len shared bytes at @args hold. Unless @seen, the client never
 * looked at that.
 */
int return_pop(struct conn *conn, const struct receipt *receipt, const char *args, uint32_t len,
	       bool seen);
/* @named may be NULL. Unless @seen, it also drops the references of the batch's runs. */
int return_batch(struct conn *conn, struct named_map *named, const char *args, uint32_t len,
		 bool seen);
/* For a batch that was not seen, from an engine's callback: it leaves the work to a chore. */
void return_batch_later(struct conn *conn, const char *args, uint32_t len);
/* Only drops those references. */
void batch_drop_refs(struct conn *conn, const char *args, uint32_t len);
/* Puts back, and takes over, the values of @put. Its fields and bytes are set too. */
int return_values(struct server *server, const struct receipt *receipt, uint64_t missing,
		  struct map_request *put);
/* The engine's env->may_return(). */
bool returns_are_pending(struct map *map);

/* NULL if the map has since been cleared or removed, which would have dropped the key. */
static inline struct named_map *receipt_map(struct server *server, const struct receipt *receipt)
{
	struct named_map *named = id_table_get(&server->maps, receipt->map);

	return named && named->epoch == receipt->epoch ? named : NULL;
}

static inline struct receipt receipt_of(const struct named_map *named, int64_t key, int64_t rank)
{
	return (struct receipt){ key, rank, named->id, named->epoch };
}

static inline struct receipt receipt_from_place(const struct named_map *named, int64_t key,
						const struct map_receipt *place)
{
	return (struct receipt){ key,	      place->rank,	 named->id,   named->epoch,
				 place->born, place->deliveries, place->group };
}

/* With all that the engine knows of the key that it is delivering. */
static inline struct receipt receipt_for(const struct request *req, const struct map_entry *entry)
{
	const struct named_map *named = req->handle->named;
	struct map_receipt place = map_receipt_of(&named->map, &req->map, entry);

	return receipt_from_place(named, (int64_t)entry->by_key.key, &place);
}

/* An earlier server's receipt is good for this server's map too, until that is cleared. */
struct receipt receipt_from_record(const struct named_map *named, uint8_t group, int64_t key,
				   const struct stage_receipt_record *record);

/* Call just before a pop's or a lease's completion is counted. */
static __hot_inline void keep_receipt(struct server_ring *ring, struct receipt receipt)
{
	struct receipt *to = &ring->receipts[ring->completed & ring->mem.mask];

	/* Member by member: a wider copy of a receipt that has just been built would stall. */
	to->key = receipt.key;
	to->rank = receipt.rank;
	to->map = receipt.map;
	to->epoch = receipt.epoch;
	to->born = receipt.born;
	to->deliveries = receipt.deliveries;
	to->group = receipt.group;
}

static inline struct stage_receipt_record receipt_to_record(const struct receipt *receipt)
{
	return (struct stage_receipt_record){ 0, receipt->rank, receipt->born, receipt->deliveries,
					      receipt->epoch };
}

/*
 * Keeps a pop's receipt, and tells its reader what stage_return() will need. @args hold the tensor
 * records, and room for a receipt's record if that is @wanted.
 *
 * A whole pop of a map without options does with less. Its stamp is the low half of the engine's
 * clock: its rank if that is one, and otherwise the last clear. See receipt_from_stamp().
 */
static __hot_inline void sign_pop(struct server_ring *ring, const struct named_map *named,
				  struct receipt receipt, bool wanted, struct stage_cqe *cqe,
				  char *args)
{
	struct stage_tensor_record *first = (void *)args;

	keep_receipt(ring, receipt);
	if (wanted) {
		*(struct stage_receipt_record *)(args + cqe->arg_len) = receipt_to_record(&receipt);
		cqe->arg_len += sizeof(struct stage_receipt_record);
		cqe->flags |= STAGE_CQE_RECEIPT;
	} else if (likely(!(cqe->flags & STAGE_CQE_DEVICE))) {
		first->stamp = named->map.config.flags & STAGE_MAP_ORDERED || receipt.rank < 0 ?
				       named->cleared_at :
				       (uint64_t)receipt.rank;
	}
}

/*
 * The last rank that the map has given out with that low half. A restored map counts on from the
 * ranks of an earlier server. In a new map those come out below zero, at the front.
 */
static inline int64_t rank_from_stamp(const struct named_map *named, uint32_t stamp)
{
	uint64_t last = named->map.clock - 1;

	return (int64_t)(last - (uint32_t)(last - stamp));
}

/* Once the clock has wrapped, a stamp seems later than it was. So no tuple is dropped wrongly. */
static inline struct receipt receipt_from_stamp(const struct named_map *named, int64_t key,
						uint32_t stamp)
{
	int64_t when = (int64_t)(named->map.clock - (uint32_t)(named->map.clock - stamp));
	struct receipt receipt = receipt_of(
		named, key,
		named->map.config.flags & STAGE_MAP_ORDERED ? key : rank_from_stamp(named, stamp));

	if (named->cleared_at && when < (int64_t)named->cleared_at)
		receipt.map = 0;
	return receipt;
}

/* Whether a give-up may be among the requests that have not been started. */
static inline bool give_up_is_pending(const struct server_ring *ring)
{
	return load_relaxed(&ring->mem.claims->give_up_end) - ring->sq_head - 1 <= ring->mem.mask;
}
