#include "map/model.h"

#include <errno.h>
#include <string.h>

#define MAX_PASSES 64

uint64_t values_bytes(const struct value *values, uint32_t fields)
{
	uint64_t bytes = 0;

	for_each_bit(field, fields)
		bytes += values[field].size;
	return bytes;
}

struct model_totals model_totals(const struct model *m)
{
	struct model_totals totals = { 0 };

	for (const struct model_key *k = m->keys; k < m->keys + m->nr_keys; k++) {
		totals.slots += !!k->completed;
		totals.incomplete += !k->completed;
		totals.leased += !!k->lease;
		totals.bytes += values_bytes(k->values, k->fields);
	}
	for (const struct op *op = m->parked; op < m->parked + m->nr_parked; op++) {
		totals.parked_puts += op->verb == DO_PUT;
		totals.parked_reads += op->verb != DO_PUT;
	}
	return totals;
}

static struct model_key *find(struct model *m, int64_t key)
{
	for (struct model_key *k = m->keys; k < m->keys + m->nr_keys; k++)
		if (k->key == key)
			return k;
	return NULL;
}

static void drop(struct model *m, struct model_key *k)
{
	*k = m->keys[--m->nr_keys];
}

static struct outcome *answer(struct model *m, const struct op *op, int res)
{
	m->outcomes[m->nr_outcomes] = (struct outcome){ *op, res };
	return &m->outcomes[m->nr_outcomes++];
}

static struct outcome *unpark(struct model *m, struct op *op, int res)
{
	struct outcome *outcome = answer(m, op, res);

	memmove(op, op + 1, (m->parked + --m->nr_parked - op) * sizeof(*op));
	return outcome;
}

static struct op *park(struct model *m, const struct op *op)
{
	m->parked[m->nr_parked] = *op;
	return &m->parked[m->nr_parked++];
}

static struct op *find_parked(struct model *m, uint32_t id)
{
	for (struct op *op = m->parked; op < m->parked + m->nr_parked; op++)
		if (op->id == id)
			return op;
	return NULL;
}

/*
 * Reads
 */

static bool holds(const struct model_key *k, const struct op *read)
{
	return read->verb == DO_LEASE || !(read->fields & ~k->fields);
}

static struct model_key *key_for(struct model *m, const struct op *read)
{
	struct model_key *best = NULL;

	for (struct model_key *k = m->keys; k < m->keys + m->nr_keys; k++) {
		if (!k->completed || k->lease ||
		    (read->any_key ? !holds(k, read) : k->key != read->key))
			continue;
		if (!best || (m->ordered ? k->key < best->key : k->completed < best->completed))
			best = k;
	}
	return best;
}

static bool lease_could_serve(struct model *m, const struct op *read)
{
	for (struct model_key *k = m->keys; k < m->keys + m->nr_keys; k++)
		if (k->lease && (read->any_key ? holds(k, read) : k->key == read->key))
			return true;
	return false;
}

static void serve(struct model *m, struct op *read, struct model_key *k)
{
	struct outcome *outcome = unpark(m, read, holds(k, read) ? 0 : -ENODATA);
	struct op *got = &outcome->op;

	if (outcome->res)
		return;
	got->key = k->key;
	memcpy(got->values, k->values, sizeof(k->values));
	if (got->verb == DO_LEASE) {
		got->fields = k->fields;
		k->lease = got->id;
		outcome->deliveries = ++k->deliveries;
		m->sights[SAW_REDELIVERY] += k->deliveries > 1;
	} else if (got->verb == DO_POP) {
		k->fields &= ~got->fields;
		if (!k->fields)
			drop(m, k);
	}
}

static bool serve_one(struct model *m)
{
	for (struct op *op = m->parked; op < m->parked + m->nr_parked; op++) {
		struct model_key *k = op->verb == DO_PUT ? NULL : key_for(m, op);

		if (k) {
			serve(m, op, k);
			return true;
		}
	}
	return false;
}

static void end_hopeless_reads(struct model *m)
{
	for (unsigned int i = m->nr_parked; i--;)
		if (!lease_could_serve(m, &m->parked[i]))
			unpark(m, &m->parked[i], -EPIPE);
	m->sights[SAW_WAIT_AFTER_FINISH] += m->nr_parked;
}

/*
 * Puts
 */

static int64_t key_of(struct model *m, const struct op *put)
{
	int64_t key = m->auto_key;

	if (!put->any_key)
		return put->key;
	while (find(m, key))
		key++;
	return key;
}

static int put_error(struct model *m, const struct op *put)
{
	const struct model_key *k = find(m, key_of(m, put));
	uint64_t bytes = values_bytes(put->values, put->fields);

	if (k && (k->completed || k->fields & put->fields))
		return -EEXIST;
	bytes += k ? values_bytes(k->values, k->fields) : 0;
	return m->memory_limit && bytes > m->memory_limit ? -E2BIG : 0;
}

/* The fields that @put would add to. A put of a complete key waits as if the key were new. */
static uint32_t fields_so_far(struct model *m, const struct op *put)
{
	const struct model_key *k = find(m, key_of(m, put));

	return k && !k->completed ? k->fields : 0;
}

static bool fits(struct model *m, const struct op *put)
{
	uint64_t bytes = values_bytes(put->values, put->fields);
	struct model_totals totals = model_totals(m);

	if (m->memory_limit && bytes && totals.bytes + bytes > m->memory_limit)
		return false;
	return !m->capacity || totals.slots < m->capacity ||
	       (fields_so_far(m, put) | put->fields) != m->all_fields;
}

static struct op *oldest_put(struct model *m, bool only_auto)
{
	for (struct op *op = m->parked; op < m->parked + m->nr_parked; op++)
		if (op->verb == DO_PUT && (op->any_key || !only_auto))
			return op;
	return NULL;
}

static bool eligible(struct model *m, const struct op *op)
{
	return op->verb == DO_PUT && (!op->any_key || op == oldest_put(m, true));
}

/* A reader that waits for a lease to end has its key, and so demands nothing. */
static bool named(struct model *m, const struct op *put)
{
	int64_t key = key_of(m, put);
	const struct model_key *k = find(m, key);

	for (struct op *op = m->parked; op < m->parked + m->nr_parked; op++)
		if (op->verb != DO_PUT && !op->any_key && op->key == key)
			return !k || !k->completed;
	return false;
}

static bool wanted_by_popitem(struct model *m, const struct op *put)
{
	for (struct op *op = m->parked; op < m->parked + m->nr_parked; op++)
		if (op->verb != DO_PUT && op->any_key)
			return fields_so_far(m, put) || put->fields == m->all_fields;
	return false;
}

static bool has_room(struct model *m, const struct op *put)
{
	const struct op *oldest = oldest_put(m, false);
	bool queues = put != oldest && m->passed == oldest->id && m->passes >= MAX_PASSES &&
		      !fields_so_far(m, put);

	m->sights[SAW_QUEUEING] += queues && fits(m, put);
	return model_finished(m) || (fits(m, put) && !queues);
}

static bool named_automatic(struct model *m, const struct op *put)
{
	return put->any_key && named(m, put);
}

static bool may_go(struct model *m, const struct op *put)
{
	return eligible(m, put) && (has_room(m, put) || wanted_by_popitem(m, put) || named(m, put));
}

static void admit(struct model *m, struct op *put)
{
	const struct op *oldest = oldest_put(m, false);
	int64_t key = key_of(m, put);
	struct model_key *k = find(m, key);
	int res = put_error(m, put);

	if (res) {
		m->sights[res == -EEXIST ? SAW_LATE_EEXIST : SAW_LATE_E2BIG]++;
		unpark(m, put, res);
		return;
	}
	m->sights[SAW_OVERSHOOT] += !fits(m, put);
	if (put != oldest) {
		m->passes = m->passed == oldest->id ? m->passes + 1 : 1;
		m->passed = oldest->id;
	}
	if (put->any_key) {
		m->sights[SAW_SKIPPED_AUTO_KEY] += key != m->auto_key;
		m->auto_key = key + 1;
	}
	if (!k) {
		k = &m->keys[m->nr_keys++];
		*k = (struct model_key){ .key = key };
	}
	for_each_bit(field, put->fields)
		k->values[field] = put->values[field];
	k->fields |= put->fields;
	if (k->fields == m->all_fields)
		k->completed = ++m->clock;
	unpark(m, put, 0)->op.key = key;
}

static struct op *demanded_put(struct model *m, int64_t key)
{
	for (struct op *op = m->parked; op < m->parked + m->nr_parked; op++)
		if (op->verb == DO_PUT && !op->any_key && op->key == key && named(m, op))
			return op;
	return NULL;
}

static void run_parked_for_key(struct model *m, int64_t key)
{
	for (;;) {
		struct op *put;

		while (serve_one(m))
			;
		put = demanded_put(m, key);
		if (!put)
			return;
		admit(m, put);
	}
}

/* Puts that fit go before those that would overshoot, since they may meet the demand. */
static struct op *next_put(struct model *m)
{
	static bool (*const reasons[])(struct model *, const struct op *) = { has_room,
									      wanted_by_popitem,
									      named_automatic };

	for (size_t i = 0; i < ARRAY_SIZE(reasons); i++)
		for (struct op *op = m->parked; op < m->parked + m->nr_parked; op++)
			if (eligible(m, op) && reasons[i](m, op))
				return op;
	return NULL;
}

/* Only a clear that voids leases leaves readers whose demand is not yet met. */
static struct op *reader_with_demand(struct model *m)
{
	for (struct op *op = m->parked; op < m->parked + m->nr_parked; op++)
		if (op->verb != DO_PUT && !op->any_key && demanded_put(m, op->key))
			return op;
	return NULL;
}

static void admit_parked(struct model *m)
{
	for (struct op *put; (put = next_put(m));) {
		int64_t key = key_of(m, put);

		admit(m, put);
		run_parked_for_key(m, key);
	}
}

static void settle(struct model *m)
{
	admit_parked(m);
	for (struct op *read; (read = reader_with_demand(m));)
		run_parked_for_key(m, read->key);
	admit_parked(m);
	if (model_finished(m))
		end_hopeless_reads(m);
}

/*
 * Operations
 */

static void start_put(struct model *m, const struct op *op)
{
	int res = m->failure ?: model_finished(m) ? -EPIPE : put_error(m, op);
	struct op *put;

	if (res) {
		answer(m, op, res);
		return;
	}
	put = park(m, op);
	if (may_go(m, put)) {
		int64_t key = key_of(m, put);

		admit(m, put);
		run_parked_for_key(m, key);
		settle(m);
	} else if (op->nowait) {
		unpark(m, put, -EAGAIN);
	}
}

/* Tries it out on a copy, with a reader that takes nothing and has no rival. */
static bool puts_can_complete(struct model *m, int64_t key)
{
	static struct model trial;
	const struct model_key *k;

	trial = *m;
	k = find(&trial, key);
	if (k && k->completed)
		return false;
	trial.nr_parked = 0;
	for (struct op *op = m->parked; op < m->parked + m->nr_parked; op++)
		if (op->verb == DO_PUT)
			park(&trial, op);
	park(&trial, &(struct op){ DO_GET, .id = UINT32_MAX, .key = key });
	run_parked_for_key(&trial, key);
	settle(&trial);
	return !find_parked(&trial, UINT32_MAX);
}

static struct op *oldest_completing_put(struct model *m)
{
	for (struct op *op = m->parked; op < m->parked + m->nr_parked; op++)
		if (eligible(m, op) && (fields_so_far(m, op) | op->fields) == m->all_fields)
			return op;
	return NULL;
}

static bool demand_would_serve(struct model *m, const struct op *read)
{
	const struct op *put = oldest_completing_put(m);

	for (struct op *op = m->parked; op < m->parked + m->nr_parked; op++)
		if (op->verb != DO_PUT && op->any_key)
			return false;
	return read->any_key ? put && !put_error(m, put) : puts_can_complete(m, read->key);
}

static void start_read(struct model *m, const struct op *op)
{
	bool polls = op->nowait && !key_for(m, op) && !model_finished(m);
	struct model_key *k = key_for(m, op);
	int64_t key = k ? k->key : op->key;
	struct op *read;

	if (m->failure) {
		answer(m, op, m->failure);
		return;
	}
	if (polls && !demand_would_serve(m, op)) {
		answer(m, op, -EAGAIN);
		return;
	}
	park(m, op);
	if (polls && op->any_key) {
		key = key_of(m, oldest_completing_put(m));
		admit(m, oldest_completing_put(m));
	}
	run_parked_for_key(m, key);
	settle(m);
	read = find_parked(m, op->id);
	m->sights[SAW_NOWAIT_DEMAND] += polls;
	/* One that has let puts in may not fail any more, so here only a lease can hold it up. */
	if (read && op->nowait && !polls)
		unpark(m, read, -EAGAIN);
}

static int end_lease(struct model *m, const struct op *op)
{
	for (struct model_key *k = m->keys; k < m->keys + m->nr_keys; k++) {
		int64_t key = k->key;

		if (!k->lease || k->lease != op->target)
			continue;
		k->lease = 0;
		if (op->verb == DO_ACK)
			drop(m, k);
		run_parked_for_key(m, key);
		settle(m);
		return 0;
	}
	return -ESTALE;
}

static int cancel(struct model *m, uint32_t id)
{
	struct op *op = find_parked(m, id);

	if (!op)
		return -ENOENT;
	unpark(m, op, -ECANCELED);
	settle(m);
	return 1;
}

static int control(struct model *m, enum verb verb)
{
	if (m->failure == -EIDRM)
		return verb == DO_REMOVE ? -ENOENT : -EIDRM;
	if (verb == DO_CLEAR || verb == DO_RESET || verb == DO_REMOVE)
		m->nr_keys = 0;
	if (verb == DO_FINISH && !model_finished(m))
		m->finishes++;
	if (verb == DO_RESET) {
		m->finishes = 0;
		m->failure = 0;
	}
	if (verb == DO_ABORT || verb == DO_REMOVE) {
		m->failure = verb == DO_ABORT ? -ECONNABORTED : -EIDRM;
		while (m->nr_parked)
			unpark(m, m->parked, m->failure);
	}
	settle(m);
	return 0;
}

void model_apply(struct model *m, const struct op *op)
{
	m->nr_outcomes = 0;
	if (op->verb == DO_PUT)
		start_put(m, op);
	else if (op->verb <= DO_LEASE)
		start_read(m, op);
	else if (op->verb <= DO_NACK)
		answer(m, op, end_lease(m, op));
	else if (op->verb == DO_CANCEL)
		answer(m, op, cancel(m, op->target));
	else
		answer(m, op, control(m, op->verb));
}
