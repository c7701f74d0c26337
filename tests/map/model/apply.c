/* Each operation from its start, and the list of those that are parked. */
#include "map/model/rules.h"

struct outcome *answer(struct model_map *m, const struct op *op, int res)
{
	struct outcome *outcome = &m->model->outcomes[m->model->nr_outcomes++];

	outcome->op = *op;
	outcome->res = res;
	outcome->nr_readings = 0;
	return outcome;
}

struct op *park(struct model_map *m, const struct op *op)
{
	m->parked[m->nr_parked] = *op;
	return &m->parked[m->nr_parked++];
}

struct outcome *unpark(struct model_map *m, struct op *op, int res)
{
	struct outcome *outcome = answer(m, op, res);

	memmove(op, op + 1, (m->parked + --m->nr_parked - op) * sizeof(*op));
	return outcome;
}

struct op *find_parked(struct model_map *m, uint32_t id)
{
	for_each_parked(op, m)
		if (op->id == id)
			return op;
	return NULL;
}

void run_both(struct model *model)
{
	run_map(&model->live);
	run_map(&model->dead);
}

static bool is_below_floor(const struct model_map *m, const struct op *op)
{
	return !op->any_key && op->verb != DO_LATEST && op->key < m->floor;
}

static void start_read(struct model_map *m, const struct op *op)
{
	bool polls = op->nowait && !is_batch(op->verb) && !can_serve(m, op) && !stream_ended(m);
	int res = m->model->failure ?: is_below_floor(m, op) ? -ERANGE : 0;
	struct op *read;

	if (res || (polls && !poll_with_demand(m, op))) {
		answer(m, op, res ?: -EAGAIN);
		return;
	}
	if (!polls) {
		read = park(m, op);
		read->demands_nothing =
			op->nowait &&
			count_ready(m, op) + model_totals(m).parked_puts < op->min_count;
		run_key(m, op->key);
		run_map(m);
	}
	read = find_parked(m, op->id);
	if (read && op->nowait)
		unpark(m, read, -EAGAIN);
}

static int ack(struct model_map *m, struct model_key *k, struct offer *offer, const struct op *op)
{
	struct op put = *op;

	if (op->fields && m->model->failure)
		return m->model->failure;
	put.fields &= ~k->missing;
	put.key = k->key;
	if (put.fields && put_error(m, &put))
		return put_error(m, &put);
	SEE(m, SAW_OVERSHOOT, put.fields && !fits(m, &put));
	add_fields(m, k, &put);
	offer->lease = 0;
	offer->due = 0;
	take_key(m, k, offer - k->offers, k->fields);
	return 0;
}

static int use_lease(struct model_map *m, struct model_key *k, struct offer *offer,
		     const struct op *op)
{
	if (op->verb == DO_ACK)
		return ack(m, k, offer, op);
	if (op->verb == DO_RENEW) {
		offer->due = offer->due ? m->model->now + m->options.lease_timeout : 0;
		return 0;
	}
	offer->deliveries -= op->verb == DO_RETURN;
	end_lease_unacked(m, k, offer, op->time);
	return 0;
}

static int with_lease(struct model_map *m, const struct op *op)
{
	for_each_key(k, m) {
		struct offer *offer = &k->offers[offer_index(op->handle)];
		int64_t key = k->key;
		int res;

		if (!offer->lease || offer->lease != op->target)
			continue;
		res = use_lease(m, k, offer, op);
		run_key(m, key);
		return res;
	}
	return -ESTALE;
}

static int return_pop(struct model_map *m, const struct reading *reading)
{
	if (reading->key.serial > m->model->cleared_at)
		send_back(m, reading);
	run_key(m, reading->key.key);
	return 0;
}

static int drop(struct model_map *m, int64_t key)
{
	struct model_key *k = find_key(m, key);

	if (!k)
		return 0;
	drop_key(m, k);
	run_key(m, key);
	return 1;
}

static int drop_below(struct model_map *m, int64_t floor)
{
	unsigned int nr = m->nr_keys;

	m->floor = floor > m->floor ? floor : m->floor;
	m->auto_key = floor > m->auto_key ? floor : m->auto_key;
	for (unsigned int i = nr; i--;)
		if (m->keys[i].key < floor)
			drop_key(m, &m->keys[i]);
	nr -= m->nr_keys;
	for (unsigned int i = m->nr_parked; i--;)
		if (is_below_floor(m, &m->parked[i]))
			unpark(m, &m->parked[i], -ERANGE);
	return nr;
}

static int cancel(struct model *model, uint32_t id)
{
	struct model_map *m = find_parked(&model->dead, id) ? &model->dead : &model->live;
	struct op *op = find_parked(m, id);

	if (!op)
		return -ENOENT;
	unpark(m, op, -ECANCELED);
	return 1;
}

static void control_map(struct model_map *m, enum verb verb)
{
	if (verb == DO_CLEAR || verb == DO_RESET || verb == DO_REMOVE) {
		m->nr_keys = m->nr_displaced = 0;
		m->model->cleared_at = m->model->clock;
	}
	if (verb == DO_RESET)
		m->floor = INT64_MIN;
	while (m->model->failure && m->nr_parked)
		unpark(m, m->parked, m->model->failure);
}

static int control(struct model *model, enum verb verb)
{
	if (verb == DO_FINISH && !model_finished(model))
		model->finishes++;
	if (verb == DO_RESET)
		model->finishes = model->failure = 0;
	if (verb == DO_ABORT || verb == DO_REMOVE)
		model->failure = verb == DO_ABORT ? -ECONNABORTED : -EIDRM;
	control_map(&model->live, verb);
	control_map(&model->dead, verb);
	return 0;
}

static int do_at_once(struct model_map *m, const struct op *op)
{
	if (op->verb == DO_CANCEL)
		return cancel(m->model, op->target);
	if (op->verb == DO_RETURN && !op->target)
		return return_pop(m, op->reading);
	if (op->verb <= DO_RETURN)
		return with_lease(m, op);
	if (m->model->failure == -EIDRM)
		return op->verb == DO_REMOVE ? -ENOENT : -EIDRM;
	if (op->verb == DO_DROP)
		return drop(m, op->key);
	if (op->verb == DO_DROP_BELOW)
		return drop_below(m, op->key);
	return control(m->model, op->verb);
}

void model_apply(struct model *model, const struct op *op)
{
	struct model_map *m = op->handle == MODEL_DEAD ? &model->dead : &model->live;
	int res = 0;

	model->nr_outcomes = 0;
	if (op->verb == DO_WAIT) {
		model->now += op->time;
		run_timers(model);
		return;
	}
	if (op->verb == DO_PUT)
		start_put(m, op);
	else if (is_read(op->verb))
		start_read(m, op);
	else
		res = do_at_once(m, op);
	run_both(model);
	if (op->verb >= DO_ACK)
		answer(m, op, res);
}

void model_init(struct model *model, const struct model_options *options, uint64_t now)
{
	*model = (struct model){ .now = now };
	model->live = (struct model_map){ model, *options, .floor = INT64_MIN };
	model->dead = (struct model_map){ model, .floor = INT64_MIN };
	model->live.options.group_fields[0] = options->all_fields;
	model->dead.options.group_fields[0] = options->all_fields;
	model->dead.options.all_fields = options->all_fields;
	model->dead.options.lease_timeout = options->lease_timeout;
}
