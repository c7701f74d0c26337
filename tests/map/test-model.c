/* Random operations through a ring, with every answer and count checked against the model. */
#include <stdio.h>

#include "client/context.h"
#include "map/model.h"
#include "server/conn/conn.h"
#include "server/sched/chore.h"
#include "server/sched/lock.h"
#include "support/dice.h"
#include "support/rig.h"

#define STEPS	  600
#define SLAB_SIZE 8192
#define KEPT	  4
#define TOKENS	  8
#define MAX_ERRNO 134

struct kept {
	struct stage_tuple *tuple;
	struct op op;
};

struct run {
	struct dice dice;
	struct stage_ctx *ctx;
	struct server *server; /* if it is in this process */
	struct stage_ring *ring;
	struct stage_map *map;
	struct model model;
	/* This round's temper. Polite readers ask only for what is there, so puts can starve. */
	bool polite;
	uint32_t nr_keys, auto_percent, upset_odds, max_size, large_odds;

	uint32_t last_id, abort_id;
	struct stage_buf *slab; /* that values are sliced from */
	uint32_t slab_id, slab_used;
	struct kept kept[KEPT];
	struct {
		uint32_t id;
		uint64_t token;
	} leases[TOKENS];
	unsigned int nr_leases;

	struct op history[STEPS];
	unsigned int step;
	uint64_t results[NR_VERBS][MAX_ERRNO], sights[NR_SIGHTS];
};

static const char *const verb_names[NR_VERBS] = { "put",    "get",   "pop",    "lease",
						  "ack",    "nack",  "cancel", "clear",
						  "finish", "abort", "reset",  "remove" };

static void log_op(const char *lead, const struct op *op)
{
	TH_LOG("%s #%u %s%s%s key %" PRId64 " fields %#x bytes %" PRIu64 " target #%u", lead,
	       op->id, verb_names[op->verb], op->any_key ? " any" : "", op->nowait ? " nowait" : "",
	       op->key, op->fields, values_bytes(op->values, op->fields), op->target);
}

static void log_run(const struct run *run)
{
	const struct model *m = &run->model;

	TH_LOG("fields %#x, ordered %d, capacity %" PRIu64 ", limit %" PRIu64 ", writers %u",
	       m->all_fields, m->ordered, m->capacity, m->memory_limit, m->writers);
	for (unsigned int i = 0; i <= run->step; i++)
		log_op("did", &run->history[i]);
	for (unsigned int i = 0; i < m->nr_keys; i++)
		TH_LOG("model holds key %" PRId64 " fields %#x completed %u lease #%u",
		       m->keys[i].key, m->keys[i].fields, m->keys[i].completed, m->keys[i].lease);
	for (unsigned int i = 0; i < m->nr_parked; i++)
		log_op("model parks", &m->parked[i]);
	for (unsigned int i = 0; i < m->nr_outcomes; i++)
		TH_LOG("model ends #%u with %d", m->outcomes[i].op.id, m->outcomes[i].res);
}

#define AGREE(expected, seen)     \
	ASSERT_EQ(expected, seen) \
	log_run(run)

/*
 * Choosing operations
 */

static enum verb choose_verb(struct run *run)
{
	const struct model *m = &run->model;
	struct dice *dice = &run->dice;

	if (m->nr_keys + m->nr_parked >= MODEL_KEYS - 1)
		return DO_CLEAR;
	if (m->nr_parked == MODEL_PARKED)
		return DO_CANCEL;
	if ((m->failure || model_finished(m)) && one_in(dice, 8))
		return DO_RESET;
	if (one_in(dice, run->upset_odds))
		return PICK(dice, DO_CLEAR, DO_CLEAR, DO_FINISH, DO_FINISH, DO_FINISH, DO_ABORT,
			    DO_RESET);
	if (!run->polite && roll(dice, 40) <= m->nr_parked)
		return DO_CANCEL;
	return PICK(dice, DO_PUT, DO_PUT, DO_PUT, DO_PUT, DO_PUT, DO_PUT, DO_GET, DO_POP, DO_POP,
		    DO_POP, DO_POP, DO_LEASE, DO_ACK, DO_NACK);
}

static int64_t choose_key(struct run *run, bool existing)
{
	const struct model *m = &run->model;

	/* Polite rounds leave one key alone, so that the map is never empty. */
	if (existing && m->nr_keys > run->polite)
		return m->keys[run->polite + roll(&run->dice, m->nr_keys - run->polite)].key;
	if (existing && run->polite)
		return INT64_MIN;
	/* Around the next automatic key, so that the two kinds collide. */
	return m->auto_key - 1 + roll(&run->dice, run->nr_keys);
}

static void choose_tuple(struct run *run, struct op *op)
{
	uint32_t all = run->model.all_fields;
	struct dice *dice = &run->dice;
	bool put = op->verb == DO_PUT;

	op->fields = op->verb != DO_LEASE && one_in(dice, run->polite ? 16 : 2) ?
			     1 + roll(dice, all) :
			     all;
	op->key = choose_key(run, (!put && run->polite) || one_in(dice, 3));
	op->any_key = roll(dice, 100) < (put ? run->auto_percent : run->polite ? 0 : 25);
	op->nowait = run->polite ? !put || run->model.nr_parked > 3 : one_in(dice, 3);
	for_each_bit(field, put ? op->fields : 0) {
		op->values[field].size =
			roll(dice, one_in(dice, run->large_odds) ? run->max_size : 4);
		op->values[field].pattern = roll(dice, INT32_MAX);
	}
	/* This one fits only in an empty map. */
	if (put && run->polite && one_in(dice, 16)) {
		memset(op->values, 0, sizeof(op->values));
		op->values[log2_u64(op->fields)].size = run->model.memory_limit;
	}
}

static struct op choose_op(struct run *run, enum verb verb)
{
	struct op op = { verb, .id = ++run->last_id };
	const struct model *m = &run->model;
	struct dice *dice = &run->dice;

	if (verb <= DO_LEASE)
		choose_tuple(run, &op);
	else if (verb <= DO_NACK)
		op.target = run->leases[(run->nr_leases - 1 - roll(dice, PICK(dice, 1, TOKENS))) %
					TOKENS]
				    .id;
	else if (verb == DO_CANCEL)
		op.target = m->nr_parked && !one_in(dice, 8) ?
				    m->parked[roll(dice, m->nr_parked)].id :
				    op.id - 1;
	return op;
}

/*
 * Doing them
 */

static uint8_t byte_at(const struct value *value, uint32_t index)
{
	return (value->pattern >> (index % 4 * 8)) + index / 4;
}

static void *slice(TH_CASE, struct run *run, struct value *value)
{
	value->buffer = run->slab_id;
	run->slab_used += value->size;
	ASSERT_GE(SLAB_SIZE, run->slab_used);
	return (char *)stage_buf_data(run->slab) + run->slab_used - value->size;
}

static void renew_slab(TH_CASE, struct run *run)
{
	stage_buf_release(run->slab);
	ASSERT_OK(stage_buf_alloc(run->ctx, SLAB_SIZE, NULL, &run->slab));
	run->slab_id = ++run->last_id;
	run->slab_used = 0;
}

static int prep_put(TH_CASE, struct run *run, struct op *op, const struct stage_opts *opts)
{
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
	return op->any_key ? stage_prep_append(sqe, run->map, tensors, nr, opts) :
			     stage_prep_put(sqe, run->map, op->key, tensors, nr, opts);
}

static int prep_tuple(TH_CASE, struct run *run, struct op *op)
{
	struct stage_opts opts = { sizeof(opts), .flags = op->nowait ? STAGE_NOWAIT : 0 };
	int fields[MODEL_FIELDS];
	struct stage_sqe *sqe;

	for_each_bit(field, op->verb == DO_LEASE ? 0 : op->fields) {
		fields[opts.nr_fields++] = field;
		opts.fields = fields;
	}
	if (op->verb == DO_PUT)
		return prep_put(_metadata, run, op, &opts);
	sqe = ring_sqe(_metadata, run->ring, op->id);
	if (op->verb == DO_GET) {
		op->any_key = false;
		return stage_prep_get(sqe, run->map, op->key, &opts);
	}
	if (op->any_key)
		return (op->verb == DO_POP ? stage_prep_popitem :
					     stage_prep_leaseitem)(sqe, run->map, &opts);
	return (op->verb == DO_POP ? stage_prep_pop : stage_prep_lease)(sqe, run->map, op->key,
									&opts);
}

static uint64_t token_of(const struct run *run, uint32_t id)
{
	for (unsigned int i = 0; i < TOKENS; i++)
		if (id && run->leases[i].id == id)
			return run->leases[i].token;
	return UINT64_MAX;
}

/* Abort and remove have no form on a ring. For them this is the result; for others, the prep's. */
static int start(TH_CASE, struct run *run, struct op *op)
{
	struct stage_sqe *sqe;
	char message[16];

	if (op->verb <= DO_LEASE)
		return prep_tuple(_metadata, run, op);
	if (op->verb == DO_CANCEL)
		return stage_ring_cancel(run->ring, op->target, op->id);
	if (op->verb == DO_REMOVE)
		return stage_map_remove(run->ctx, "m");
	if (op->verb == DO_ABORT) {
		run->abort_id = run->model.failure ? run->abort_id : op->id;
		snprintf(message, sizeof(message), "%u", op->id);
		return stage_abort(run->map, message);
	}
	sqe = ring_sqe(_metadata, run->ring, op->id);
	if (op->verb <= DO_NACK)
		return (op->verb == DO_ACK ? stage_prep_ack : stage_prep_nack)(
			sqe, run->map, token_of(run, op->target));
	if (op->verb == DO_CLEAR)
		return stage_prep_clear(sqe, run->map);
	return (op->verb == DO_FINISH ? stage_prep_finish : stage_prep_reset)(sqe, run->map);
}

/*
 * Checking them
 */

static void check_payload(TH_CASE, const struct run *run, const struct kept *kept)
{
	const struct stage_tensor *tensor = kept->tuple->tensors;

	AGREE(kept->op.key, kept->tuple->key);
	AGREE(count_bits(kept->op.fields), kept->tuple->nr_tensors);
	for_each_bit(field, kept->op.fields) {
		const struct value *value = &kept->op.values[field];
		uint32_t same = 0;

		AGREE(field, tensor->field);
		AGREE(value->size, tensor->nbytes);
		AGREE(value->size, tensor->shape[0]);
		while (same < value->size &&
		       ((uint8_t *)tensor->data)[same] == byte_at(value, same))
			same++;
		AGREE(value->size, same);
		if (value->buffer && kept->op.verb != DO_POP)
			AGREE(STAGE_TENSOR_SHARED, tensor->flags);
		tensor++;
	}
}

static void release(TH_CASE, const struct run *run, struct kept *kept)
{
	if (kept->tuple)
		check_payload(_metadata, run, kept);
	stage_tuple_release(kept->tuple);
	*kept = (struct kept){ 0 };
}

static void check_cqe(TH_CASE, struct run *run, const struct stage_cqe *cqe,
		      const struct outcome *outcome)
{
	const struct op *op = &outcome->op;
	struct kept *kept = &run->kept[roll(&run->dice, KEPT)];

	AGREE(outcome->res, stage_cqe_result(run->ring, cqe));
	run->results[op->verb][cqe->res < 0 ? -cqe->res : 0]++;
	if (cqe->res == -ECONNABORTED)
		AGREE(run->abort_id, strtoul(stage_last_error(), NULL, 10));
	if (cqe->res || op->verb > DO_LEASE)
		return;
	AGREE(op->key, cqe->key);
	/* Some results are never taken, and must be dropped with their completion. */
	if (op->verb == DO_PUT || (op->verb != DO_LEASE && one_in(&run->dice, 16)))
		return;
	release(_metadata, run, kept);
	ASSERT_OK(stage_cqe_take(run->ring, cqe, &kept->tuple));
	kept->op = *op;
	check_payload(_metadata, run, kept);
	if (op->verb != DO_LEASE)
		return;
	AGREE(outcome->deliveries, kept->tuple->deliveries);
	run->leases[run->nr_leases % TOKENS].id = op->id;
	run->leases[run->nr_leases++ % TOKENS].token = kept->tuple->token;
}

/* Short slices must make no difference. Each round has its own size, and begins by setting it. */
static void finish_chores(const struct run *run, uint32_t new_slice_size)
{
	if (!run->server)
		return;
	server_lock(run->server);
	chores_finish(run->server);
	run->server->slice.size = new_slice_size ?: run->server->slice.size;
	server_unlock(run->server);
}

/* Everything before a no-op's completion must be one of the model's @nr outcomes. */
static void check_completions(TH_CASE, struct run *run, unsigned int nr)
{
	const struct stage_cqe *cqe;

	ASSERT_OK(stage_ring_submit(run->ring));
	finish_chores(run, 0);
	ASSERT_OK(stage_prep_nop(ring_sqe(_metadata, run->ring, 0)));
	ASSERT_OK(stage_ring_submit(run->ring));
	for (;; stage_ring_cqe_seen(run->ring)) {
		const struct outcome *outcome = run->model.outcomes, *end = outcome + nr;

		ASSERT_OK(stage_ring_wait_cqe(run->ring, 0, &cqe));
		if (!cqe->user_data)
			break;
		while (outcome < end && outcome->op.id != cqe->user_data)
			outcome++;
		ASSERT_TRUE(outcome < end)
		{
			log_run(run);
			TH_LOG("but #%llu ended with %d", cqe->user_data, cqe->res);
		}
		check_cqe(_metadata, run, cqe, outcome);
	}
	stage_ring_cqe_seen(run->ring);
	AGREE(run->model.nr_parked, stage_ring_in_flight(run->ring));
}

struct buffer_set {
	uint32_t ids[(MODEL_KEYS + MODEL_PARKED + KEPT) * MODEL_FIELDS + 1];
	unsigned int nr;
};

static void add_buffers(struct buffer_set *set, const struct value *values, uint32_t fields)
{
	for_each_bit(field, fields) {
		unsigned int i = 0;

		while (i < set->nr && set->ids[i] != values[field].buffer)
			i++;
		if (i == set->nr && values[field].buffer)
			set->ids[set->nr++] = values[field].buffer;
	}
}

static unsigned int count_buffers(const struct run *run)
{
	struct buffer_set set = { { run->slab_id }, 1 };
	const struct model *m = &run->model;

	for (unsigned int i = 0; i < m->nr_keys; i++)
		add_buffers(&set, m->keys[i].values, m->keys[i].fields);
	for (unsigned int i = 0; i < m->nr_parked; i++)
		add_buffers(&set, m->parked[i].values, m->parked[i].fields);
	for (unsigned int i = 0; i < KEPT; i++)
		add_buffers(&set, run->kept[i].op.values, run->kept[i].op.fields);
	return set.nr;
}

static void check_counts(TH_CASE, struct run *run)
{
	struct model_totals totals = model_totals(&run->model);
	struct stage_map_stats stats;

	AGREE(count_buffers(run), pool_stats(_metadata, run->ctx).buffers);
	if (run->model.failure == -EIDRM)
		return;
	stats = map_stats(_metadata, run->map);
	AGREE(totals.slots, stats.keys);
	AGREE(totals.incomplete, stats.incomplete_keys);
	AGREE(totals.leased, stats.leased_keys);
	AGREE(totals.bytes, stats.bytes);
	AGREE(totals.parked_puts, stats.parked_puts);
	AGREE(totals.parked_reads, stats.parked_reads);
	AGREE(run->model.finishes, stats.finished_writers);
	AGREE(run->model.sights[SAW_OVERSHOOT], stats.overshoots);
}

static void step(TH_CASE, struct run *run, enum verb verb)
{
	struct op *op = &run->history[run->step];
	struct model *m = &run->model;
	unsigned int nr;
	int ret;

	*op = choose_op(run, verb);
	ret = start(_metadata, run, op);
	/* The client refuses a put that can never fit before it copies anything. */
	if (ret == -E2BIG) {
		ASSERT_TRUE(m->memory_limit &&
			    values_bytes(op->values, op->fields) > m->memory_limit);
		return;
	}
	model_apply(m, op);
	nr = m->nr_outcomes;
	AGREE(verb == DO_ABORT || verb == DO_REMOVE ? m->outcomes[--nr].res : 0, ret);
	check_completions(_metadata, run, nr);
	check_counts(_metadata, run);
}

static void open_map(TH_CASE, struct run *run)
{
	struct stage_field fields[MODEL_FIELDS];
	struct dice *dice = &run->dice;
	struct stage_map_desc desc = { sizeof(desc), fields };

	for (int i = 0; i < MODEL_FIELDS; i++)
		fields[i] = (struct stage_field){ .dtype = STAGE_UINT8 };
	run->polite = one_in(dice, 3);
	run->nr_keys = PICK(dice, 2, 4, 8);
	run->auto_percent = PICK(dice, 0, 10, 50);
	run->upset_odds = run->polite ? STEPS : PICK(dice, 15, 60);
	run->max_size = PICK(dice, 8, 40, 3 * STAGE_MAX_INLINE);
	run->large_odds = PICK(dice, 1, 4, 4);
	desc.nr_fields = 1 + roll(dice, MODEL_FIELDS);
	desc.flags = PICK(dice, 0, STAGE_MAP_ORDERED);
	desc.capacity = run->polite ? PICK(dice, 0, 5) : roll(dice, 4);
	desc.memory_limit = run->max_size * PICK(dice, 0, 3, 4, 4, 8) / 4;
	desc.writers = 1 + roll(dice, 3);
	ASSERT_OK(stage_map_open(run->ctx, "m", &desc, NULL, &run->map));
	run->model = (struct model){ low_bits(desc.nr_fields), desc.writers, desc.flags,
				     desc.capacity, desc.memory_limit };
}

static void play_round(TH_CASE, struct run *run)
{
	finish_chores(run, one_in(&run->dice, 8) ? 2 : SLICE_STEPS);
	open_map(_metadata, run);
	renew_slab(_metadata, run);
	for (run->step = 0; run->step < STEPS; run->step++)
		step(_metadata, run, run->step == STEPS - 5 ? DO_REMOVE : choose_verb(run));
	run->step--;
	for (int i = 0; i < KEPT; i++)
		release(_metadata, run, &run->kept[i]);
	stage_buf_release(run->slab);
	run->slab = NULL;
	stage_map_close(run->map);
	ASSERT_EQ(0, pool_stats(_metadata, run->ctx).in_use);
	for (int i = 0; i < NR_SIGHTS; i++)
		run->sights[i] += run->model.sights[i];
}

static void check_coverage(TH_CASE, const struct run *run)
{
	static const struct {
		enum verb verb;
		int err;
	} wanted[] = {
		{ DO_PUT, 0 },
		{ DO_PUT, EEXIST },
		{ DO_PUT, E2BIG },
		{ DO_PUT, EAGAIN },
		{ DO_PUT, EPIPE },
		{ DO_PUT, ECANCELED },
		{ DO_PUT, ECONNABORTED },
		{ DO_PUT, EIDRM },
		{ DO_GET, 0 },
		{ DO_GET, ENODATA },
		{ DO_POP, 0 },
		{ DO_POP, ENODATA },
		{ DO_POP, EAGAIN },
		{ DO_POP, EPIPE },
		{ DO_POP, ECANCELED },
		{ DO_POP, ECONNABORTED },
		{ DO_POP, EIDRM },
		{ DO_ACK, 0 },
		{ DO_ACK, ESTALE },
		{ DO_NACK, 0 },
		{ DO_CANCEL, ENOENT },
	};

	for (size_t i = 0; i < ARRAY_SIZE(wanted); i++)
		EXPECT_LT(0, run->results[wanted[i].verb][wanted[i].err])
	TH_LOG("no %s ended with %d", verb_names[wanted[i].verb], -wanted[i].err);
	for (int i = 0; i < NR_SIGHTS; i++)
		EXPECT_LT(0, run->sights[i]) TH_LOG("sight %d was never reached", i);
}

RIG_FIXTURE(model);

TEST_F_TIMEOUT(model, agrees_with_random_operations, 120)
{
	static struct run run;
	uint64_t rounds = dice_rounds(variant->remote ? 30 : 500);

	run.dice = dice_new();
	run.ctx = self->rig.ctx;
	run.server = variant->remote ? NULL : run.ctx->conn->server;
	run.ring = ring_new(_metadata, run.ctx, MODEL_PARKED + 2);
	for (uint64_t round = 0; round < rounds; round++)
		play_round(_metadata, &run);
	/* The same engine is behind both servers, and a remote one is too slow for many rounds. */
	if (!variant->remote)
		check_coverage(_metadata, &run);
}

TEST_HARNESS_MAIN
