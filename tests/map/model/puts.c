/* Which puts are admitted, and in what order. */
#include "map/model/rules.h"

#define MAX_PASSES 64

static int64_t key_of(struct model_map *m, const struct op *put)
{
	int64_t key = m->auto_key;

	if (!put->any_key)
		return put->key;
	while (find_key(m, key))
		key++;
	return key;
}

int put_error(struct model_map *m, const struct op *put)
{
	const struct model_key *k = find_key(m, key_of(m, put));
	uint64_t bytes = values_bytes(put->values, put->fields) + (k ? key_bytes(k) : 0);

	if (k && (is_complete(k) || k->fields & put->fields))
		return -EEXIST;
	return m->options.memory_limit && bytes > m->options.memory_limit ? -E2BIG : 0;
}

/* The fields that @put would add to. A put of a complete key waits as if the key were new. */
static uint32_t fields_so_far(struct model_map *m, const struct op *put)
{
	const struct model_key *k = find_key(m, key_of(m, put));

	return k && !is_complete(k) ? k->fields : 0;
}

static bool completes(struct model_map *m, const struct op *put)
{
	return (fields_so_far(m, put) | put->fields) == m->options.all_fields;
}

static bool fits_beside(struct model_map *m, const struct op *put, struct model_totals totals)
{
	uint64_t bytes = values_bytes(put->values, put->fields);
	bool takes_slot = m->options.nr_groups ? !fields_so_far(m, put) : completes(m, put);

	if (m->options.memory_limit && bytes && totals.bytes + bytes > m->options.memory_limit)
		return false;
	return !m->options.capacity || totals.slots < m->options.capacity || !takes_slot;
}

bool fits(struct model_map *m, const struct op *put)
{
	return fits_beside(m, put, model_totals(m));
}

static struct op *oldest_put(struct model_map *m, bool only_auto)
{
	for_each_parked(op, m)
		if (op->verb == DO_PUT && (op->any_key || !only_auto))
			return op;
	return NULL;
}

static bool eligible(struct model_map *m, const struct op *op)
{
	return op->verb == DO_PUT && (!op->any_key || op == oldest_put(m, true));
}

static bool queues(struct model_map *m, const struct op *put)
{
	const struct op *oldest = oldest_put(m, false);

	return put != oldest && m->passed == oldest->id && m->passes >= MAX_PASSES &&
	       !fields_so_far(m, put);
}

/*
 * The reasons to admit a put
 */

static bool has_room(struct model_map *m, const struct op *put)
{
	SEE(m, SAW_QUEUEING, queues(m, put) && fits(m, put));
	return model_finished(m->model) || (fits(m, put) && !queues(m, put));
}

static bool named(struct model_map *m, const struct op *put)
{
	for_each_parked(op, m)
		if (demands_key(m, op, key_of(m, put)))
			return true;
	return false;
}

static bool named_automatic(struct model_map *m, const struct op *put)
{
	return put->any_key && named(m, put);
}

static bool is_wanted_by(struct model_map *m, const struct op *put, const struct op *read)
{
	if (!demands_more(m, read))
		return false;
	return fields_so_far(m, put) ||
	       (m->options.nr_groups ? demands_new_key(m, read) : completes(m, put));
}

static bool wanted_as_next(struct model_map *m, const struct op *put)
{
	for_each_parked(op, m)
		if (is_wanted_by(m, put, op))
			return true;
	return false;
}

static bool may_be_dropped(struct model_map *m, const struct model_key *k, const struct op *put)
{
	bool ready = false;

	if (!m->options.nr_groups)
		return is_ready(k->offers);
	for (uint32_t group = 1; group <= m->options.nr_groups; group++) {
		if (k->offers[group].lease || k->offers[group].held_back)
			return false;
		ready |= is_ready(&k->offers[group]);
	}
	return ready && (k->key != key_of(m, put) || is_complete(k));
}

static bool can_make_room(struct model_map *m, const struct op *put)
{
	struct model_totals left = model_totals(m);

	for_each_key(k, m) {
		if (may_be_dropped(m, k, put)) {
			left.slots--;
			left.bytes -= key_bytes(k);
		}
	}
	return m->options.drops_oldest && fits_beside(m, put, left) && !queues(m, put);
}

static int64_t overflow_rank(struct model_map *m, const struct model_key *k)
{
	if (m->options.ordered)
		return k->key;
	return m->options.nr_groups ? k->serial : k->offers[0].rank;
}

static void drop_oldest(struct model_map *m, const struct op *put)
{
	struct model_key *oldest = NULL;

	for_each_key(k, m)
		if (may_be_dropped(m, k, put) &&
		    (!oldest || overflow_rank(m, k) < overflow_rank(m, oldest)))
			oldest = k;
	drop_key(m, oldest);
	SEE(m, SAW_OVERFLOW, 1);
}

/*
 * Admitting
 */

void add_fields(struct model_map *m, struct model_key *k, const struct op *put)
{
	for_each_bit(field, put->fields)
		k->values[field] = put->values[field];
	k->fields |= put->fields;
	offer_key(m, k);
}

static int64_t admit(struct model_map *m, struct op *put)
{
	const struct op *oldest = oldest_put(m, false);
	int64_t key = key_of(m, put);
	struct model_key *k = find_key(m, key);
	int res = put_error(m, put);

	if (res) {
		SEE(m, res == -EEXIST ? SAW_LATE_EEXIST : SAW_LATE_E2BIG, 1);
		unpark(m, put, res);
		return key;
	}
	SEE(m, SAW_OVERSHOOT, !fits(m, put));
	if (put != oldest) {
		m->passes = m->passed == oldest->id ? m->passes + 1 : 1;
		m->passed = oldest->id;
	}
	if (put->any_key) {
		SEE(m, SAW_SKIPPED_AUTO_KEY, key != m->auto_key);
		m->auto_key = key + 1;
	}
	if (!k) {
		k = &m->keys[m->nr_keys++];
		*k = (struct model_key){ key, .serial = ++m->model->clock, .born = m->model->now };
	}
	add_fields(m, k, put);
	unpark(m, put, 0)->op.key = key;
	return key;
}

static bool needs_no_drop(struct model_map *m, const struct op *put)
{
	return has_room(m, put) || wanted_as_next(m, put) || named(m, put);
}

static void make_room_and_admit(struct model_map *m, struct op *put)
{
	bool overflows = !put_error(m, put) && !needs_no_drop(m, put);

	while (overflows && !fits(m, put))
		drop_oldest(m, put);
	run_key(m, admit(m, put));
}

static struct op *demanded_put(struct model_map *m, int64_t key)
{
	for_each_parked(op, m)
		if (op->verb == DO_PUT && !op->any_key && op->key == key && named(m, op))
			return op;
	return NULL;
}

void run_key(struct model_map *m, int64_t key)
{
	for (;;) {
		struct op *put;

		while (bring_back(m, key) || serve_one(m))
			;
		put = demanded_put(m, key);
		if (!put)
			return;
		admit(m, put);
	}
}

/* Puts that fit go before those that would overshoot, since they may meet the demand. */
static struct op *next_put(struct model_map *m)
{
	static bool (*const reasons[])(struct model_map *,
				       const struct op *) = { has_room, wanted_as_next,
							      named_automatic, can_make_room };

	for (size_t i = 0; i < ARRAY_SIZE(reasons); i++)
		for_each_parked(op, m)
			if (eligible(m, op) && reasons[i](m, op))
				return op;
	return NULL;
}

/* Only leases that have become void leave readers whose demand is not yet met. */
static struct op *reader_with_demand(struct model_map *m)
{
	for_each_parked(op, m)
		if (is_read(op->verb) && demands_key(m, op, op->key) && demanded_put(m, op->key))
			return op;
	return NULL;
}

/* The keys are joined in the order in which they were begun. */
static bool join_one_at_the_end(struct model_map *m)
{
	struct model_key *first = NULL;

	if (!m->options.join_timeout || m->options.nr_groups || !model_finished(m->model))
		return false;
	for_each_key(k, m)
		if (!is_complete(k) && (!first || k->serial < first->serial))
			first = k;
	if (first)
		join_short(m, first);
	return first;
}

static bool bring_any_back(struct model_map *m)
{
	for (unsigned int i = 0; i < m->nr_displaced; i++) {
		int64_t key = m->displaced[i].key.key;

		if (bring_back(m, key)) {
			run_key(m, key);
			return true;
		}
	}
	return false;
}

void run_map(struct model_map *m)
{
	for (;;) {
		struct op *op;

		while (serve_one(m))
			;
		if (bring_any_back(m))
			continue;
		if ((op = next_put(m)))
			make_room_and_admit(m, op);
		else if ((op = reader_with_demand(m)))
			run_key(m, op->key);
		else if (!join_one_at_the_end(m) && !serve_one_batch(m, NULL))
			break;
	}
	if (stream_ended(m))
		end_hopeless_reads(m);
}

static int state_error(struct model_map *m, const struct op *put)
{
	bool adds = m->options.nr_groups && !put->any_key && find_key(m, put->key);

	if (m->model->failure)
		return m->model->failure;
	if (key_of(m, put) < m->floor)
		return -ERANGE;
	return model_finished(m->model) && !adds ? -EPIPE : 0;
}

void start_put(struct model_map *m, const struct op *op)
{
	int res = state_error(m, op) ?: put_error(m, op);
	struct op *put;

	if (res) {
		answer(m, op, res);
		return;
	}
	put = park(m, op);
	if (eligible(m, put) && (needs_no_drop(m, put) || can_make_room(m, put)))
		make_room_and_admit(m, put);
	else if (op->nowait)
		unpark(m, put, -EAGAIN);
}

/*
 * Reads that do not wait
 */

/*
 * Of each kind of put, which begins its key or not and completes it or not, only the oldest counts.
 */
static struct op *oldest_completing_put(struct model_map *m, const struct op *read)
{
	uint32_t wanted = m->options.group_fields[offer_index(read->handle)];
	bool seen[2][2] = { 0 };

	for_each_parked(op, m) {
		uint32_t so_far = fields_so_far(m, op);

		if (!eligible(m, op) || seen[!so_far][completes(m, op)])
			continue;
		seen[!so_far][completes(m, op)] = true;
		if (wanted & ~so_far && !(wanted & ~(so_far | op->fields)) &&
		    is_wanted_by(m, op, read))
			return op;
	}
	return NULL;
}

/* Tries it out on a copy, with a reader that takes nothing and has no rival. */
static bool puts_can_complete(struct model_map *m, const struct op *read)
{
	static struct model trial;
	struct model_map *copy = &trial.live;

	if (!oldest_put(m, false) || !demands_key(m, read, read->key))
		return false;
	trial = *m->model;
	copy->model = &trial;
	copy->nr_parked = 0;
	for_each_parked(op, m)
		if (op->verb == DO_PUT)
			park(copy, op);
	park(copy,
	     &(struct op){ DO_GET, .id = UINT32_MAX, .handle = read->handle, .key = read->key });
	run_key(copy, read->key);
	run_map(copy);
	return !find_parked(copy, UINT32_MAX);
}

/* If parked puts are sure to serve @read, lets them in, and says so. */
bool poll_with_demand(struct model_map *m, const struct op *read)
{
	struct op *put = oldest_completing_put(m, read);

	for_each_parked(op, m)
		if (is_read(op->verb) && op->any_key && !is_batch(op->verb) &&
		    (!read->handle || op->handle == read->handle))
			return false;
	if (read->any_key ? !put || put_error(m, put) : !puts_can_complete(m, read))
		return false;
	park(m, read);
	if (!read->any_key)
		put = demanded_put(m, read->key) ?: oldest_put(m, true);
	run_key(m, admit(m, put));
	SEE(m, SAW_NOWAIT_DEMAND, 1);
	return true;
}
