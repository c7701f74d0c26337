/* Puts on the fast path. */
#include "server/conn/close.h"
#include "server/fastpath/fastpath.h"
#include "server/fastpath/small_record.h"
#include "server/ring/park.h"
#include "server/sched/call.h"
#include "server/sched/lock.h"

struct put {
	uint64_t user_data;
	int64_t key;
	const char *args;
	uint32_t len;
};

static inline void acknowledge(const struct run *run, const struct put *put)
{
	if (run->ring)
		answer(run->ring, &(struct stage_cqe){ put->user_data, .opcode = STAGE_OP_PUT,
						       .key = put->key });
}

static __noinline struct value *read_any_value(struct handle *handle, unsigned int index,
					       const char *args, uint32_t len)
{
	struct value *value;

	return value_read(handle, index, args, len, &value) ? NULL : value;
}

static __hot_inline struct value *read_value(const struct run *run, unsigned int index,
					     const char *args, uint32_t len)
{
	const struct stage_field_record *field = &run->named->desc->fields[index];
	struct server *server = run->named->server;
	struct small_record record;
	struct value *value;

	if (unlikely(!small_record_find(&record, field, index, args, len)))
		return read_any_value(run->handle, index, args, len);
	value = value_new(server, record.size, record.nbytes);
	if (unlikely(!value))
		return NULL;
	if (unlikely(!small_record_copy(&value->record, &record, field, index))) {
		value_free(server, value);
		return NULL;
	}
	value->charge = value_size(record.size) + run->named->entry_share;
	pool_charge_anyway(&server->pool, value->charge);
	return value;
}

/* True if all of a put's values are sound and fit in the map. Otherwise it keeps none. */
static __hot_inline bool read_values(const struct run *run, const struct put *put,
				     struct map_value **values, unsigned int nr_fields,
				     uint64_t *bytes)
{
	struct named_map *named = run->named;
	struct pool *pool = &named->server->pool;
	unsigned int nr = 0;
	uint32_t done = 0;

	/* With this much room in the pool, no charge below can fail. */
	if (unlikely(!pool_has_room(pool, MAX_RECORDS_SIZE)))
		return false;
	for (*bytes = 0; nr < nr_fields; nr++) {
		struct value *value = read_value(run, nr, put->args + done, put->len - done);

		if (unlikely(!value))
			goto refuse;
		values[nr] = &value->head;
		*bytes += value->head.nbytes;
		done += value->record_size;
	}
	if (likely(done == put->len && fastpath_has_room(&named->map, *bytes)))
		return true;
refuse:
	values_free(named->server, values, nr);
	return false;
}

static __hot_inline bool store(const struct run *run, const struct put *put,
			       struct hash_node **bucket, bool extras)
{
	struct map *map = &run->named->map;
	struct map_entry *entry =
		fastpath_has_room(map, 0) ? entry_new_in(map, bucket, put->key) : NULL;
	uint64_t bytes;

	if (unlikely(!entry))
		return false;
	if (unlikely(!read_values(run, put, entry->values, run_nr_fields(run), &bytes))) {
		entry_free(map, entry);
		return false;
	}
	if (extras)
		fastpath_stored_with_extras(map, entry, run->any_key, bytes);
	else
		fastpath_stored(map, entry, run->any_key, bytes);
	acknowledge(run, put);
	return true;
}

/* These two write a put's records to @reader's CQ, and fill in @cqe. */
static __hot_inline bool relay_small(const struct run *run, const struct put *put,
				     struct server_ring *reader, struct stage_cqe *cqe,
				     uint64_t *bytes)
{
	const struct stage_field_record *field = run->named->desc->fields;
	unsigned int nr = run_nr_fields(run);
	uint32_t off = cq_find_args(reader, put->len), done = 0;

	if (unlikely(off == ARG_FIFO_FULL))
		return false;
	*bytes = 0;
	for (unsigned int i = 0; i < nr; i++, field++) {
		struct small_record record;

		if (!small_record_find(&record, field, i, put->args + done, put->len - done) ||
		    !small_record_copy((void *)(reader->mem.cq_args + off + done), &record, field,
				       i))
			return false;
		done += record.size;
		*bytes += record.nbytes;
	}
	if (unlikely(done != put->len || !fastpath_has_room(&run->named->map, *bytes)))
		return false;
	cqe->nr_tensors = nr;
	cqe->arg_off = off;
	cqe->arg_len = done;
	return true;
}

static __noinline bool relay_any(struct run run, struct put put, struct server_ring *reader,
				 struct stage_cqe *cqe, uint64_t *bytes)
{
	struct map_value *values[STAGE_MAX_FIELDS];
	unsigned int nr = run.named->map.config.nr_fields;

	if (!read_values(&run, &put, values, nr, bytes))
		return false;
	if (pop_values(reader, run.named->map.all_fields, values, cqe))
		return true;
	values_free(reader->server, values, nr);
	return false;
}

/* Completes the put, and with its tuple the pop that has this @user_data on the ring @reader. */
static __hot_inline bool relay(const struct run *run, const struct put *put,
			       struct server_ring *reader, uint64_t user_data, uint64_t *bytes)
{
	struct stage_cqe cqe = { user_data, .opcode = STAGE_OP_POP, .key = put->key };

	if (unlikely(!list_empty(&reader->backlog)))
		return false;
	if (unlikely(!relay_small(run, put, reader, &cqe, bytes))) {
		/* Copies, so that the compiler can keep the originals in registers. */
		struct stage_cqe its_cqe = cqe;
		uint64_t its_bytes;

		if (!relay_any(*run, *put, reader, &its_cqe, &its_bytes))
			return false;
		cqe = its_cqe;
		*bytes = its_bytes;
	}
	acknowledge(run, put);
	sign_pop(reader, run->named,
		 receipt_of(run->named, put->key, next_rank(&run->named->map, put->key)), false,
		 &cqe, reader->mem.cq_args + cqe.arg_off);
	answer(reader, &cqe);
	return true;
}

static __hot_inline bool hand_over(const struct run *run, const struct put *put,
				   struct request *pop)
{
	struct server_ring *reader = pop->ring;
	uint64_t bytes;

	if (unlikely(pop->max_bytes || pop->read_flags & STAGE_SQE_RECEIPT || reader->stopped ||
		     give_up_is_pending(reader) || popper_is_gone(reader)) ||
	    !relay(run, put, reader, pop->cqe.user_data, &bytes))
		return false;
	fastpath_handed_over(&run->named->map, &pop->map, put->key, run->any_key, bytes);
	request_unpark(pop);
	request_free(reader, pop);
	ring_mark_unpublished(reader);
	return true;
}

/* Gives a put that nobody waits for to the next pop on show, if that would take it from the map. */
static __hot_inline bool pair(const struct run *run, const struct put *put)
{
	const struct pairing *pairing = run->pairing;
	struct server_ring *reader = pairing->reader;
	const struct stage_sqe *pop = &reader->mem.sqes[reader->sq_head & reader->mem.mask];
	struct map *map = &run->named->map;
	uint64_t bytes;

	if (reader->sq_head == reader->sq_tail || *(const sqe_lead *)pop != pairing->lead ||
	    pop->fields != run_all_fields(run) ||
	    sqe_sets_unused(pop, pairing->any_key, USES_KEY | USES_FIELDS) ||
	    (pairing->any_key ? !!fastpath_first_whole(map) : pop->key != put->key) ||
	    !relay(run, put, reader, pop->user_data, &bytes))
		return false;
	reader->sq_head++;
	fastpath_passed_through(map, put->key, run->any_key, bytes);
	return true;
}

static __hot_inline bool put_now(const struct run *run, struct put *put, bool extras)
{
	struct map *map = &run->named->map;
	struct hash_node **bucket;
	struct map_request *read;
	struct map_entry *entry;

	if (run->any_key)
		put->key = fastpath_auto_key(map);
	bucket = map_bucket(map, put->key);
	entry = map_find_in(bucket, put->key);
	if (extras)
		return fastpath_may_store_with_extras(map, put->key, entry) &&
		       store(run, put, bucket, true);
	if (fastpath_nobody_waits(map, entry))
		return (run->pairing && pair(run, put)) || store(run, put, bucket, false);
	read = fastpath_waiting_pop(map, entry);
	return read && hand_over(run, put, to_request(read));
}

static __hot_inline bool serve(const struct run *run, const struct stage_sqe *sqe, bool extras)
{
	const struct ring_mem *mem = &run->ring->mem;
	uint32_t off = load_relaxed(&sqe->arg_off);
	struct put put = { sqe->user_data, load_relaxed(&sqe->key), mem->sq_args + off,
			   load_relaxed(&sqe->arg_len) };

	if (unlikely(!args_lie_in_ring(run->ring, off, put.len)))
		return false;
	return put_now(run, &put, extras);
}

static __hot_inline bool serve_put(const struct run *run, const struct stage_sqe *sqe)
{
	return serve(run, sqe, false);
}

static __hot_inline bool serve_put_with_extras(const struct run *run, const struct stage_sqe *sqe)
{
	return serve(run, sqe, true);
}

static __noinline __flatten void puts_with_pairing(struct run run, uint32_t end,
						   const struct pairing *pairing)
{
	run.pairing = pairing;
	serve_run(run, end, USES_KEY | USES_FIELDS | USES_ARGS, serve_put);
}

__flatten void fastpath_puts(const struct run *run, uint32_t end)
{
	const struct pairing *pairing = &run->ring->server->polling.pairing;
	struct run copy = *run;

	/* As a constant, this leaves the pairing out of the loop below. */
	copy.pairing = NULL;
	if (pairing->named == copy.named)
		puts_with_pairing(copy, end, pairing);
	else
		serve_run(copy, end, USES_KEY | USES_FIELDS | USES_ARGS, serve_put);
}

__flatten void fastpath_puts_with_extras(const struct run *run, uint32_t end)
{
	if (!run->group)
		serve_run(*run, end, USES_KEY | USES_FIELDS | USES_ARGS, serve_put_with_extras);
}

static __noinline bool put_now_with_extras(struct conn *conn, uint32_t handle, bool any_key,
					   int64_t *key, const void *records, uint32_t len)
{
	struct put put = { .key = *key, .args = records, .len = len };
	struct run run = { .any_key = any_key };
	bool done =
		!run_begin(&run, conn, handle) && run_has_extras(&run) && put_now(&run, &put, true);

	*key = put.key;
	return done;
}

__flatten bool server_put_now(struct conn *conn, uint32_t handle, bool any_key, int64_t *key,
			      const void *records, uint32_t len)
{
	struct put put = { .key = *key, .args = records, .len = len };
	struct run run = { .any_key = any_key };
	bool done;

	server_lock(conn->server);
	if (unlikely(!run_begin(&run, conn, handle))) {
		done = put_now_with_extras(conn, handle, any_key, key, records, len);
	} else if (run_nr_fields(&run) == 1) {
		run.one_field = true;
		done = put_now(&run, &put, false);
		*key = put.key;
	} else {
		done = put_now(&run, &put, false);
		*key = put.key;
	}
	server_end_call(conn->server, false);
	return done;
}
