/* Picks a round's options and its operations, so that hard states come up often. */
#include "map/model/run.h"

static uint64_t choose_time(struct dice *dice)
{
	return TIME_UNIT + (uint64_t)roll(dice, INT32_MAX) * (3 * TIME_UNIT / BIT(31));
}

static void choose_pipeline(struct dice *dice, struct model_options *options)
{
	options->nr_groups = PICK(dice, 0, 0, 0, 1, 2, MODEL_GROUPS);
	for (uint32_t group = 1; group <= options->nr_groups; group++)
		options->group_fields[group] = 1 + roll(dice, options->all_fields);
	options->drops_oldest = (options->capacity || options->memory_limit) && one_in(dice, 3);
	options->ttl = one_in(dice, 3) ? 2 * choose_time(dice) : 0;
	options->join_timeout =
		options->all_fields > 1 && one_in(dice, 3) ? choose_time(dice) / 2 : 0;
	options->lease_timeout = one_in(dice, 3) ? choose_time(dice) : 0;
	options->max_deliveries = PICK(dice, 0, 0, 1, 2);
}

struct model_options choose_round(struct run *run)
{
	struct dice *dice = &run->dice;
	struct model_options options = { low_bits(1 + roll(dice, MODEL_FIELDS)),
					 1 + roll(dice, 3) };

	run->plain = one_in(dice, 3);
	run->polite = one_in(dice, run->plain ? 2 : 8);
	run->nr_keys = PICK(dice, 2, 4, 8);
	run->auto_percent = PICK(dice, 0, 10, 50);
	run->upset_odds = run->polite ? STEPS : PICK(dice, 15, 60);
	run->floor_odds = PICK(dice, 4, STEPS);
	run->max_size = PICK(dice, 8, 40, 3 * STAGE_MAX_INLINE);
	run->large_odds = PICK(dice, 1, 4, 4);
	options.ordered = one_in(dice, 2);
	options.capacity = run->polite ? PICK(dice, 0, 5) : roll(dice, run->plain ? 4 : 6);
	options.memory_limit = run->max_size * PICK(dice, 0, 3, 4, 4, 8) / 4;
	if (!run->plain && !one_in(dice, 8))
		choose_pipeline(dice, &options);
	return options;
}

static unsigned int nr_parked(const struct model *model)
{
	return model->live.nr_parked + model->dead.nr_parked;
}

enum verb choose_verb(struct run *run)
{
	const struct model *m = &run->model;
	struct dice *dice = &run->dice;

	if (m->live.nr_keys + m->live.nr_displaced + m->dead.nr_keys + m->dead.nr_displaced +
		    nr_parked(m) >=
	    MODEL_KEYS - 1)
		return DO_CLEAR;
	if (nr_parked(m) == MODEL_PARKED)
		return DO_CANCEL;
	if ((m->failure || model_finished(m)) && one_in(dice, m->failure || run->plain ? 8 : 16))
		return DO_RESET;
	if (one_in(dice, run->upset_odds))
		return PICK(dice, DO_CLEAR, DO_CLEAR, DO_FINISH, DO_FINISH, DO_FINISH, DO_ABORT,
			    DO_RESET);
	if (!run->polite && roll(dice, 40) <= nr_parked(m))
		return DO_CANCEL;
	if (!run->plain && one_in(dice, 3))
		return PICK(dice, DO_WAIT, DO_WAIT, DO_LATEST, DO_POP_MANY, DO_LEASE_MANY, DO_ACK,
			    DO_NACK, DO_RENEW, DO_RETURN,
			    one_in(dice, run->floor_odds) ? DO_DROP_BELOW : DO_DROP);
	return PICK(dice, DO_PUT, DO_PUT, DO_PUT, DO_PUT, DO_PUT, DO_PUT, DO_GET, DO_POP, DO_POP,
		    DO_POP, DO_POP, DO_LEASE, DO_ACK, DO_NACK);
}

static uint32_t choose_handle(struct run *run, bool takes)
{
	const struct model_options *options = &run->model.live.options;

	if (options->max_deliveries && one_in(&run->dice, 6))
		return MODEL_DEAD;
	if (takes && options->nr_groups)
		return 1 + roll(&run->dice, options->nr_groups);
	return roll(&run->dice, 1 + options->nr_groups);
}

static int64_t choose_key(struct run *run, uint32_t handle, bool existing)
{
	const struct model_map *live = &run->model.live;
	const struct model_map *m = handle == MODEL_DEAD ? &run->model.dead : live;

	/* Polite rounds leave one key alone, so that the map is never empty. */
	if (existing && m->nr_keys > run->polite)
		return m->keys[run->polite + roll(&run->dice, m->nr_keys - run->polite)].key;
	if (existing && run->polite)
		return INT64_MIN;
	/* Around the next automatic key, so that the two kinds collide. */
	return live->auto_key - 1 + roll(&run->dice, run->nr_keys);
}

static uint32_t choose_fields(struct run *run, uint32_t among)
{
	return one_in(&run->dice, run->polite ? 16 : 2) ?
		       (1 + roll(&run->dice, among)) & among ?: among :
		       among;
}

static void choose_values(struct run *run, struct op *op)
{
	struct dice *dice = &run->dice;

	op->fields = choose_fields(run, run->model.live.options.all_fields);
	for_each_bit(field, op->fields) {
		op->values[field].size =
			roll(dice, one_in(dice, run->large_odds) ? run->max_size : 4);
		op->values[field].pattern = roll(dice, INT32_MAX);
	}
}

static void choose_put(struct run *run, struct op *op)
{
	struct dice *dice = &run->dice;

	choose_values(run, op);
	op->key = choose_key(run, 0, one_in(dice, 3));
	op->any_key = roll(dice, 100) < run->auto_percent;
	op->nowait = run->polite ? nr_parked(&run->model) > 3 : one_in(dice, 3);
	/* This one fits only in an empty map. */
	if (run->polite && one_in(dice, 16)) {
		memset(op->values, 0, sizeof(op->values));
		op->values[log2_u64(op->fields)].size = run->model.live.options.memory_limit;
	}
}

static void choose_read(struct run *run, struct op *op)
{
	struct dice *dice = &run->dice;
	bool takes = op->verb >= DO_POP;
	uint32_t group;

	op->handle = choose_handle(run, takes);
	group = offer_index(op->handle);
	op->fields = run->model.live.options.group_fields[group];
	if (!is_lease(op->verb) && !(takes && group))
		op->fields = choose_fields(run, op->fields);
	op->key = choose_key(run, op->handle, run->polite || one_in(dice, 3));
	op->any_key =
		is_batch(op->verb) || (takes && !run->polite && one_in(dice, run->plain ? 4 : 2));
	op->nowait = run->polite || one_in(dice, 3);
	if (!is_batch(op->verb))
		return;
	op->count = 1 + roll(dice, MODEL_BATCH);
	op->min_count = 1 + roll(dice, op->count);
	op->time = one_in(dice, 2) ? choose_time(dice) : 0;
}

static void choose_lease(struct run *run, struct op *op)
{
	struct dice *dice = &run->dice;
	const struct lease_token *lease =
		&run->leases[(run->nr_leases - 1 - roll(dice, PICK(dice, 1, TOKENS))) % TOKENS];

	op->target = lease->name;
	op->handle = lease->handle;
	if (op->verb == DO_ACK && offer_index(op->handle) && one_in(dice, 2))
		choose_values(run, op);
	if (op->verb == DO_NACK && !run->plain && one_in(dice, 3))
		op->time = choose_time(dice);
}

/* The manual leaves open what becomes of them. */
static bool may_lose_deliveries(const struct run *run, const struct reading *reading)
{
	const struct model_options *options = &run->model.live.options;

	return !reading->lease && reading->key.offers[0].deliveries &&
	       !(options->nr_groups || options->ttl || options->join_timeout ||
		 options->max_deliveries);
}

static void choose_return(struct run *run, struct op *op)
{
	struct kept *kept = &run->kept[roll(&run->dice, KEPT)];

	if (!kept->can_return || may_lose_deliveries(run, &kept->reading)) {
		op->verb = DO_WAIT;
		return;
	}
	kept->can_return = false;
	op->reading = &kept->reading;
	op->handle = kept->reading.handle;
	op->target = kept->reading.lease;
	op->key = kept->reading.key.key;
}

static uint32_t choose_parked(struct run *run)
{
	const struct model *m = &run->model;
	uint32_t i = roll(&run->dice, nr_parked(m));

	if (!nr_parked(m) || one_in(&run->dice, 8))
		return run->last_id - 1;
	return i < m->live.nr_parked ? m->live.parked[i].id :
				       m->dead.parked[i - m->live.nr_parked].id;
}

/* No further than the next timer, so that timers run one at a time. */
static uint64_t choose_wait(struct run *run)
{
	uint64_t left = model_next_due(&run->model) - run->model.now;
	uint64_t time = choose_time(&run->dice);

	if (!run->server)
		return 0;
	return left < 2 * time ? left + TIME_SLACK + roll(&run->dice, TIME_SLACK) : time;
}

struct op choose_op(struct run *run, enum verb verb)
{
	struct op op = { verb, .id = ++run->last_id };

	if (verb == DO_PUT) {
		choose_put(run, &op);
	} else if (is_read(verb)) {
		choose_read(run, &op);
	} else if (verb == DO_RETURN) {
		choose_return(run, &op);
	} else if (verb <= DO_RENEW) {
		choose_lease(run, &op);
	} else if (verb <= DO_DROP_BELOW) {
		op.handle = choose_handle(run, false);
		op.key = choose_key(run, op.handle, one_in(&run->dice, 2));
	} else if (verb == DO_CANCEL) {
		op.target = choose_parked(run);
	}
	if (op.verb == DO_WAIT)
		op.time = choose_wait(run);
	return op;
}
