/* Pops on the fast path. */
#include "server/conn/close.h"
#include "server/fastpath/fastpath.h"
#include "server/ring/park.h"
#include "server/sched/call.h"
#include "server/sched/lock.h"
#include "server/sched/poll.h"

/* Sets *@bucket, if the pop names its key. */
static __hot_inline struct map_entry *find_entry(const struct run *run, int64_t key,
						 struct hash_node ***bucket)
{
	struct map *map = &run->named->map;

	if (run->any_key)
		return fastpath_first_whole(map);
	*bucket = map_bucket(map, key);
	return map_find_in(*bucket, key);
}

static __hot_inline bool park_pop(const struct run *run, const struct stage_sqe *sqe, int64_t key,
				  struct hash_node **bucket)
{
	uint64_t deadline = load_relaxed(&sqe->deadline);
	struct map *map = &run->named->map;
	struct request *req;

	if (run->flags & STAGE_SQE_NOWAIT || handle_has_unreported_deaths(run->handle) ||
	    (deadline && deadline <= server_now(run->ring->server)))
		return false;
	req = request_new(run->ring, STAGE_OP_POP, sqe->user_data, deadline);
	req->handle = run->handle;
	req->read_flags = run->flags;
	req->instead_of_waiting = 0;
	req->max_bytes = 0;
	req->map.op = MAP_POP;
	req->map.any_key = run->any_key;
	req->map.nowait = false;
	req->map.group = MAP_PLAIN;
	req->map.key = key;
	req->map.fields = map->all_fields;
	if (unlikely(!fastpath_park(map, &req->map, bucket))) {
		request_free(run->ring, req);
		return false;
	}
	request_park(req);
	return true;
}

static __hot_inline struct receipt receipt_for_whole(const struct named_map *named, uint8_t group,
						     const struct map_entry *entry)
{
	struct map_receipt place = whole_receipt(&named->map, group, entry);

	return receipt_from_place(named, entry_key(entry), &place);
}

static __hot_inline bool serve_pop(const struct run *run, const struct stage_sqe *sqe)
{
	struct map *map = &run->named->map;
	int64_t key = load_relaxed(&sqe->key);
	struct hash_node **bucket = NULL;
	struct map_entry *entry = find_entry(run, key, &bucket);
	struct stage_cqe cqe = { sqe->user_data, .opcode = STAGE_OP_POP };

	if (!entry)
		return !run->ring->holds_pops && park_pop(run, sqe, key, bucket);
	if (unlikely(!fastpath_is_whole(map, entry) || popper_is_gone(run->ring) ||
		     !pop_values(run->ring, run_all_fields(run), entry->values, &cqe)))
		return false;
	cqe.key = entry_key(entry);
	sign_pop(run->ring, run->named, receipt_for_whole(run->named, MAP_PLAIN, entry), false,
		 &cqe, run->ring->mem.cq_args + cqe.arg_off);
	fastpath_popped(map, entry);
	answer(run->ring, &cqe);
	return true;
}

__flatten void fastpath_pops(const struct run *run, uint32_t end)
{
	if (likely(!(run->flags & STAGE_SQE_RECEIPT)))
		serve_run(*run, end, USES_KEY | USES_FIELDS, serve_pop);
}

static __hot_inline bool serve_pop_with_extras(const struct run *run, const struct stage_sqe *sqe)
{
	struct map *map = &run->named->map;
	int64_t key = load_relaxed(&sqe->key);
	struct map_entry *entry =
		fastpath_find_with_extras(map, run->group, run->any_key ? NULL : &key);
	struct stage_cqe cqe = { sqe->user_data, .opcode = STAGE_OP_POP };

	if (!entry || popper_is_gone(run->ring) ||
	    !copy_values(run->ring, run->one_field ? 1 : fields_for(map, run->group), entry->values,
			 !run->group, sizeof(struct stage_receipt_record), &cqe))
		return false;
	cqe.key = entry_key(entry);
	sign_pop(run->ring, run->named, receipt_for_whole(run->named, run->group, entry),
		 run->flags & STAGE_SQE_RECEIPT, &cqe, run->ring->mem.cq_args + cqe.arg_off);
	fastpath_popped_with_extras(map, run->group, entry);
	answer(run->ring, &cqe);
	return true;
}

__flatten void fastpath_pops_with_extras(const struct run *run, uint32_t end)
{
	serve_run(*run, end, USES_KEY | (run->group ? USES_GROUP : USES_FIELDS),
		  serve_pop_with_extras);
}

static __hot_inline struct stage_tuple *copy_out(const struct named_map *named, uint8_t group,
						 const struct map_entry *entry, uint64_t fields,
						 tuple_maker *make)
{
	const struct receipt receipt = receipt_for_whole(named, group, entry);
	const struct stage_receipt_record record = receipt_to_record(&receipt);
	const struct stage_tensor_record *records[STAGE_MAX_FIELDS];
	unsigned int nr = 0;
	uint32_t len = 0;

	for_each_bit(field, fields) {
		const struct value *value = to_value(entry->values[field]);

		if (value->buffer)
			return NULL;
		records[nr++] = &value->record;
		len += value->record_size;
	}
	return make(entry_key(entry), records, nr, len, &record);
}

static __noinline struct stage_tuple *pop_now_with_extras(struct named_map *named, uint8_t group,
							  const int64_t *key, tuple_maker *make)
{
	struct map *map = &named->map;
	struct map_entry *entry = fastpath_find_with_extras(map, group, key);
	struct stage_tuple *tuple =
		entry ? copy_out(named, group, entry, fields_for(map, group), make) : NULL;

	if (!tuple)
		return NULL;
	for (unsigned int i = 0; group && i < tuple->nr_tensors; i++)
		((struct stage_tensor *)tuple->tensors)[i].flags |= STAGE_TENSOR_SHARED;
	fastpath_popped_with_extras(map, group, entry);
	return tuple;
}

struct stage_tuple *server_pop_for_group_now(struct conn *conn, uint32_t handle, uint8_t group,
					     const int64_t *key, tuple_maker *make)
{
	struct stage_tuple *tuple = NULL;
	struct run run;

	server_lock(conn->server);
	if (!run_begin(&run, conn, handle) && run_has_extras(&run))
		tuple = pop_now_with_extras(run.named, group, key, make);
	server_end_call(conn->server, tuple);
	return tuple;
}

static __hot_inline struct map_entry *find_directly(struct run *run, struct conn *conn,
						    uint32_t handle, const int64_t *key)
{
	struct hash_node **bucket;

	return run_begin(run, conn, handle) ? find_entry(run, key ? *key : 0, &bucket) : NULL;
}

static __hot_inline struct stage_tuple *pop_directly(struct named_map *named,
						     struct map_entry *entry,
						     unsigned int nr_fields, tuple_maker *make)
{
	struct stage_tuple *tuple = copy_out(named, MAP_PLAIN, entry, low_bits(nr_fields), make);

	if (unlikely(!tuple))
		return NULL;
	values_free(named->server, entry->values, nr_fields);
	fastpath_popped(&named->map, entry);
	return tuple;
}

__flatten struct stage_tuple *server_pop_now(struct conn *conn, uint32_t handle, const int64_t *key,
					     tuple_maker *make)
{
	struct server *server = conn->server;
	struct run run = { .any_key = !key };
	struct stage_tuple *tuple = NULL;
	struct map_entry *entry;

	server_lock(server);
	entry = find_directly(&run, conn, handle, key);
	if (!entry && run_has_extras(&run))
		tuple = pop_now_with_extras(run.named, MAP_PLAIN, key, make);
	if (!entry && !tuple && poll_for_pop(server))
		entry = find_directly(&run, conn, handle, key);
	if (entry && fastpath_is_whole(&run.named->map, entry)) {
		unsigned int nr = run_nr_fields(&run);

		prefetch_successors(entry);
		tuple = nr == 1 ? pop_directly(run.named, entry, 1, make) :
				  pop_directly(run.named, entry, nr, make);
	}
	server_end_call(server, tuple);
	return tuple;
}
