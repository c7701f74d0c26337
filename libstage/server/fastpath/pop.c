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
	req->map.key = key;
	req->map.fields = map->all_fields;
	if (unlikely(!fastpath_park(map, &req->map, bucket))) {
		request_free(run->ring, req);
		return false;
	}
	request_park(req);
	return true;
}

static __hot_inline bool serve_pop(const struct run *run, const struct stage_sqe *sqe)
{
	struct map *map = &run->named->map;
	int64_t key = load_relaxed(&sqe->key);
	struct hash_node **bucket = NULL;
	struct map_entry *entry = find_entry(run, key, &bucket);
	struct stage_cqe cqe = { sqe->user_data, .opcode = STAGE_OP_POP,
				 .flags = run->named->clears };

	if (!entry)
		return park_pop(run, sqe, key, bucket);
	if (unlikely(!fastpath_is_whole(map, entry) || popper_is_gone(run->ring) ||
		     !pop_values(run->ring, map->all_fields, entry->values, &cqe)))
		return false;
	cqe.key = entry_key(entry);
	keep_receipt(run->ring, receipt_of(run->named, cqe.key, entry->by_rank.rank));
	fastpath_popped(map, entry);
	answer(run->ring, &cqe);
	return true;
}

void fastpath_pops(const struct run *run, uint32_t end)
{
	serve_run(*run, end, USES_KEY | USES_FIELDS, serve_pop);
}

static inline struct stage_tuple *copy_out(struct map *map, struct map_entry *entry,
					   tuple_maker *make)
{
	const struct stage_tensor_record *records[STAGE_MAX_FIELDS];
	unsigned int nr = map->config.nr_fields;
	uint32_t len = 0;

	for (unsigned int i = 0; i < nr; i++) {
		const struct value *value = to_value(entry->values[i]);

		if (value->buffer)
			return NULL;
		records[i] = &value->record;
		len += value->record_size;
	}
	return make(entry_key(entry), records, nr, len, to_named(map)->clears);
}

static __hot_inline struct map_entry *find_directly(struct run *run, struct conn *conn,
						    uint32_t handle, const int64_t *key)
{
	struct hash_node **bucket;

	return run_begin(run, conn, handle) ? find_entry(run, key ? *key : 0, &bucket) : NULL;
}

struct stage_tuple *server_pop_now(struct conn *conn, uint32_t handle, const int64_t *key,
				   tuple_maker *make)
{
	struct server *server = conn->server;
	struct run run = { .any_key = !key };
	struct stage_tuple *tuple = NULL;
	struct map_entry *entry;

	server_lock(server);
	entry = find_directly(&run, conn, handle, key);
	if (!entry && poll_for_pop(server))
		entry = find_directly(&run, conn, handle, key);
	if (entry && fastpath_is_whole(&run.named->map, entry))
		tuple = copy_out(&run.named->map, entry, make);
	if (tuple) {
		server->last_direct_pop = receipt_of(run.named, tuple->key, entry->by_rank.rank);
		values_free(server, entry->values, tuple->nr_tensors);
		fastpath_popped(&run.named->map, entry);
	}
	server_end_call(server, tuple);
	return tuple;
}
