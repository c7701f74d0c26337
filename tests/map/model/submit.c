/* Does to the real map what the model is told. */
#include <stdio.h>

#include "map/model/run.h"
#include "server/sched/chore.h"
#include "server/sched/lock.h"

void open_map(TH_CASE, struct run *run, const struct model_options *options)
{
	struct stage_field fields[MODEL_FIELDS];
	struct stage_group groups[MODEL_GROUPS] = { { "a" }, { "b" }, { "c" } };
	struct stage_map_desc desc = {
		.size = sizeof(desc),
		.fields = fields,
		.nr_fields = count_bits(options->all_fields),
		.flags = options->ordered ? STAGE_MAP_ORDERED : 0,
		.capacity = options->capacity,
		.memory_limit = options->memory_limit,
		.writers = options->writers,
		.ttl = options->ttl,
		.join_timeout = options->join_timeout,
		.lease_timeout = options->lease_timeout,
		.max_deliveries = options->max_deliveries,
		.overflow =
			options->drops_oldest ? STAGE_OVERFLOW_DROP_OLDEST : STAGE_OVERFLOW_WAIT,
		.groups = groups,
		.nr_groups = options->nr_groups,
	};

	for (int i = 0; i < MODEL_FIELDS; i++)
		fields[i] = (struct stage_field){ .dtype = STAGE_UINT8 };
	for (uint32_t i = 0; i < desc.nr_groups; i++)
		groups[i].fields = options->group_fields[i + 1];
	memset(run->handles, 0, sizeof(run->handles));
	ASSERT_OK(stage_map_open(run->ctx, "m", &desc, NULL, &run->handles[0]));
	for (uint32_t i = 0; i < desc.nr_groups; i++)
		ASSERT_OK(stage_map_group(run->handles[0], groups[i].name, &run->handles[i + 1]));
	if (desc.max_deliveries)
		ASSERT_OK(stage_map_dead(run->handles[0], &run->handles[MODEL_DEAD]));
}

static void *slice(TH_CASE, struct run *run, struct value *value)
{
	value->buffer = run->slab_id;
	run->slab_used += value->size;
	ASSERT_GE(SLAB_SIZE, run->slab_used);
	return (char *)stage_buf_data(run->slab) + run->slab_used - value->size;
}

void renew_slab(TH_CASE, struct run *run)
{
	stage_buf_release(run->slab);
	ASSERT_OK(stage_buf_alloc(run->ctx, SLAB_SIZE, NULL, &run->slab));
	run->slab_id = ++run->last_id;
	run->slab_used = 0;
}

static uint64_t token_of(const struct run *run, uint32_t name)
{
	for (unsigned int i = 0; i < TOKENS; i++)
		if (name && run->leases[i].name == name)
			return run->leases[i].token;
	return UINT64_MAX;
}

/* A put, or an ack that adds fields. */
static int prep_values(TH_CASE, struct run *run, struct op *op, const struct stage_opts *opts)
{
	struct stage_map *map = run->handles[op->handle];
	struct stage_tensor tensors[MODEL_FIELDS];
	uint8_t plain[MODEL_FIELDS][SLAB_SIZE];
	int64_t shapes[MODEL_FIELDS];
	struct stage_sqe *sqe;
	unsigned int nr = 0;

	if (run->slab_used + values_bytes(op->values, op->fields) > SLAB_SIZE ||
	    one_in(&run->dice, 8))
		renew_slab(_metadata, run);
	for_each_bit(field, op->fields) {
		struct value *value = &op->values[field];
		bool sliced = value->size && one_in(&run->dice, 3);
		uint8_t *data = sliced ? slice(_metadata, run, value) : plain[nr];

		if (!sliced && value->size > STAGE_MAX_INLINE)
			value->buffer = ++run->last_id;
		for (uint32_t i = 0; i < value->size; i++)
			data[i] = byte_at(value, i);
		shapes[nr] = value->size;
		tensors[nr] = (struct stage_tensor){ data, sliced ? run->slab : NULL, &shapes[nr],
						     .ndim = 1, .dtype = STAGE_UINT8 };
		nr++;
	}
	sqe = ring_sqe(_metadata, run->ring, op->id);
	if (op->verb == DO_ACK)
		return stage_prep_ack_with(sqe, map, token_of(run, op->target), tensors, nr, opts);
	return op->any_key ? stage_prep_append(sqe, map, tensors, nr, opts) :
			     stage_prep_put(sqe, map, op->key, tensors, nr, opts);
}

static int prep_read(struct stage_sqe *sqe, struct stage_map *map, const struct op *op,
		     const struct stage_opts *opts)
{
	struct stage_batch_terms terms = { op->count, op->min_count, op->time };
	bool lease = is_lease(op->verb);

	if (op->verb == DO_GET)
		return stage_prep_get(sqe, map, op->key, opts);
	if (op->verb == DO_LATEST)
		return stage_prep_latest(sqe, map, op->key, opts);
	if (is_batch(op->verb))
		return (lease ? stage_prep_lease_many : stage_prep_pop_many)(sqe, map, &terms,
									     opts);
	if (op->any_key)
		return (lease ? stage_prep_leaseitem : stage_prep_popitem)(sqe, map, opts);
	return (lease ? stage_prep_lease : stage_prep_pop)(sqe, map, op->key, opts);
}

static int prep_with_fields(TH_CASE, struct run *run, struct op *op)
{
	struct stage_opts opts = { sizeof(opts), .flags = op->nowait ? STAGE_NOWAIT : 0 };
	bool chooses = !is_lease(op->verb) && !(offer_index(op->handle) &&
						(op->verb == DO_POP || op->verb == DO_POP_MANY));
	int fields[MODEL_FIELDS];

	for_each_bit(field, chooses ? op->fields : 0) {
		fields[opts.nr_fields++] = field;
		opts.fields = fields;
	}
	if (!is_read(op->verb))
		return prep_values(_metadata, run, op, &opts);
	return prep_read(ring_sqe(_metadata, run->ring, op->id), run->handles[op->handle], op,
			 &opts);
}

static int prep_other(struct run *run, struct stage_sqe *sqe, const struct op *op)
{
	struct stage_map *map = run->handles[op->handle];
	uint64_t token = token_of(run, op->target);

	switch (op->verb) {
	case DO_ACK:
		return stage_prep_ack(sqe, map, token);
	case DO_NACK:
		return op->time ? stage_prep_nack_delayed(sqe, map, token, op->time) :
				  stage_prep_nack(sqe, map, token);
	case DO_RENEW:
		return stage_prep_renew(sqe, map, token);
	case DO_RETURN:
		return stage_prep_return(sqe, map, kept_of(op)->tuple);
	case DO_DROP:
		return stage_prep_drop(sqe, map, op->key);
	case DO_DROP_BELOW:
		return stage_prep_drop_below(sqe, map, op->key);
	case DO_CLEAR:
		return stage_prep_clear(sqe, map);
	case DO_FINISH:
		return stage_prep_finish(sqe, map);
	default:
		return stage_prep_reset(sqe, map);
	}
}

/* Abort and remove have no form on a ring. For them this is the result; for others, the prep's. */
int submit(TH_CASE, struct run *run, struct op *op)
{
	char message[16];

	if (op->fields)
		return prep_with_fields(_metadata, run, op);
	switch (op->verb) {
	case DO_WAIT:
		return 0;
	case DO_CANCEL:
		return stage_ring_cancel(run->ring, op->target, op->id);
	case DO_REMOVE:
		return stage_map_remove(run->ctx, "m");
	case DO_ABORT:
		run->abort_id = run->model.failure ? run->abort_id : op->id;
		snprintf(message, sizeof(message), "%u", op->id);
		return stage_abort(run->handles[0], message);
	default:
		return prep_other(run, ring_sqe(_metadata, run->ring, op->id), op);
	}
}

/* Short slices must make no difference. Each round has its own size, and begins by setting it. */
void finish_chores(const struct run *run, uint32_t new_slice_size)
{
	if (!run->server)
		return;
	server_lock(run->server);
	chores_finish(run->server);
	run->server->slice.size = new_slice_size ?: run->server->slice.size;
	server_unlock(run->server);
}

/*
 * The engine's clock, which stands at the model's time. The server's lock guards it.
 */

static struct {
	uint64_t now, due;
	struct map *map;
} fake_clock;

static uint64_t read_clock(struct map *map)
{
	return fake_clock.now;
}

static void set_timer(struct map *map, uint64_t due)
{
	fake_clock.map = map;
	fake_clock.due = due;
}

/* Call before each round, as the last one's map is gone. */
void take_over_clock(struct run *run)
{
	if (!run->server)
		return;
	server_lock(run->server);
	fake_clock.due = UINT64_MAX;
	run->server->env.now = read_clock;
	run->server->env.set_timer = set_timer;
	/* Every result is seen before the next operation. */
	run->server->env.may_return = NULL;
	server_unlock(run->server);
}

void show_time(const struct run *run)
{
	if (!run->server)
		return;
	server_lock(run->server);
	fake_clock.now = run->model.now;
	while (fake_clock.due <= fake_clock.now) {
		fake_clock.due = UINT64_MAX;
		map_expire(fake_clock.map);
		chores_finish(run->server);
	}
	server_unlock(run->server);
}
