/* Which key a read gets and when, and what it demands until then. */
#include "map/model/rules.h"

static struct offer *offer_of(struct model_key *k, const struct op *read)
{
	return &k->offers[offer_index(read->handle)];
}

static bool holds(const struct model_key *k, const struct op *read)
{
	return is_lease(read->verb) || !(read->fields & ~k->fields);
}

static bool reads_next(const struct op *op)
{
	return is_read(op->verb) && op->any_key;
}

static bool is_candidate(const struct model_key *k, const struct op *read)
{
	if (read->verb == DO_LATEST)
		return k->key >= read->key;
	return read->any_key ? holds(k, read) : k->key == read->key;
}

/* A key that the group has taken counts for a reader that names it, who then gets ENODATA. */
static bool is_there_for(struct model_map *m, struct model_key *k, const struct op *read)
{
	const struct offer *offer = offer_of(k, read);

	if (read->verb == DO_LATEST && m->options.nr_groups)
		return offer->rank;
	return is_ready(offer) || (!read->any_key && offer->taken);
}

static bool comes_before(struct model_map *m, struct model_key *a, struct model_key *b,
			 const struct op *read)
{
	if (read->verb == DO_LATEST)
		return a->key > b->key;
	return m->options.ordered ? a->key < b->key :
				    offer_of(a, read)->rank < offer_of(b, read)->rank;
}

/* The key that @read would take after @last, or first if that is NULL. */
static struct model_key *next_key(struct model_map *m, const struct op *read,
				  struct model_key *last)
{
	struct model_key *best = NULL;

	for_each_key(k, m)
		if (is_candidate(k, read) && is_there_for(m, k, read) &&
		    (!last || comes_before(m, last, k, read)) &&
		    (!best || comes_before(m, k, best, read)))
			best = k;
	return best;
}

uint32_t count_ready(struct model_map *m, const struct op *read)
{
	uint32_t nr = 0;

	for_each_key(k, m)
		nr += is_candidate(k, read) && is_there_for(m, k, read);
	return nr;
}

/* The keys that a group is still to be offered. */
static uint32_t count_lacking(struct model_map *m, const struct op *read)
{
	uint32_t nr = 0;

	for_each_key(k, m)
		nr += m->options.nr_groups && !offer_of(k, read)->rank;
	return nr;
}

static void deliver(struct model_map *m, struct outcome *outcome, struct model_key *k)
{
	struct reading *reading = &outcome->readings[outcome->nr_readings++];
	const struct op *read = &outcome->op;
	struct offer *offer = offer_of(k, read);
	uint32_t fields = is_lease(read->verb) && !m->options.nr_groups ? k->fields : read->fields;

	if (is_lease(read->verb)) {
		offer->lease = ++m->model->clock;
		offer->due =
			m->options.lease_timeout ? m->model->now + m->options.lease_timeout : 0;
		SEE(m, SAW_REDELIVERY, !!offer->deliveries++);
	}
	*reading = (struct reading){ *k, read->handle, is_lease(read->verb) ? offer->lease : 0 };
	reading->key.fields = fields;
	reading->key.missing &= fields;
	if (read->verb == DO_POP || read->verb == DO_POP_MANY)
		take_key(m, k, offer_index(read->handle), fields);
}

static void serve(struct model_map *m, struct op *read, struct model_key *k)
{
	bool gone = !holds(k, read) || (read->verb != DO_LATEST && offer_of(k, read)->taken);
	struct outcome *outcome = unpark(m, read, gone ? -ENODATA : 0);

	if (!gone)
		deliver(m, outcome, k);
}

static bool goes_alone(struct model_key *k, const struct op *batch)
{
	return batch->verb == DO_LEASE_MANY && offer_of(k, batch)->deliveries;
}

static bool has_lingered(const struct model_map *m, const struct op *batch)
{
	return !batch->time || batch->nowait ||
	       (batch->enough_at && m->model->now >= batch->enough_at + batch->time);
}

bool can_serve(struct model_map *m, const struct op *read)
{
	uint32_t ready = count_ready(m, read);

	if (!ready || !is_batch(read->verb))
		return ready;
	return ready >= read->count || (ready >= read->min_count && has_lingered(m, read)) ||
	       goes_alone(next_key(m, read, NULL), read) ||
	       (stream_ended(m) && !count_lacking(m, read));
}

static void serve_batch(struct model_map *m, struct op *parked)
{
	struct outcome *outcome = unpark(m, parked, 0);
	const struct op *batch = &outcome->op;
	struct model_key *k = next_key(m, batch, NULL);
	bool alone = goes_alone(k, batch);

	SEE(m, SAW_LEASED_ALONE, alone);
	SEE(m, SAW_LINGER_END, batch->time && batch->enough_at && has_lingered(m, batch));
	do {
		deliver(m, outcome, k);
		k = next_key(m, batch, NULL);
	} while (k && !alone && !goes_alone(k, batch) && outcome->nr_readings < batch->count);
}

/* The oldest that can end, if it is older than @before and of its group, or that is NULL. */
bool serve_one_batch(struct model_map *m, const struct op *before)
{
	for_each_parked(op, m) {
		if (op == before)
			break;
		if (is_batch(op->verb) && (!before || op->handle == before->handle) &&
		    can_serve(m, op)) {
			serve_batch(m, op);
			return true;
		}
	}
	return false;
}

static void watch_batches(struct model_map *m)
{
	for_each_parked(op, m)
		if (is_batch(op->verb))
			op->enough_at = count_ready(m, op) < op->min_count ? 0 :
					op->enough_at			   ?:
									     m->model->now;
}

/* Ends one read of a single key, or a batch that comes before it. */
bool serve_one(struct model_map *m)
{
	watch_batches(m);
	for (int latest = 1; latest >= 0; latest--) {
		for_each_parked(op, m) {
			if (!is_read(op->verb) || is_batch(op->verb) ||
			    (op->verb == DO_LATEST) != latest || !can_serve(m, op))
				continue;
			if (latest || !serve_one_batch(m, op))
				serve(m, op, next_key(m, op, NULL));
			return true;
		}
	}
	return false;
}

static bool could_yet_be_served(struct model_map *m, const struct op *read)
{
	for (unsigned int i = 0; i < m->nr_displaced; i++)
		if (m->displaced[i].handle == read->handle &&
		    (read->any_key || is_candidate(&m->displaced[i].key, read)))
			return true;
	for_each_key(k, m) {
		const struct offer *offer = offer_of(k, read);

		if (m->options.nr_groups ?
			    !offer->taken && (read->any_key || is_candidate(k, read)) :
			    offer->rank && is_candidate(k, read))
			return true;
	}
	return false;
}

void end_hopeless_reads(struct model_map *m)
{
	for (unsigned int i = m->nr_parked; i--;)
		if (!could_yet_be_served(m, &m->parked[i]))
			unpark(m, &m->parked[i], -EPIPE);
	SEE(m, SAW_WAIT_AFTER_FINISH, m->nr_parked);
}

/* A reader that waits for a lease to end has its key, and so demands nothing. */
bool demands_key(struct model_map *m, const struct op *read, int64_t key)
{
	struct model_key *k = find_key(m, key);

	return is_read(read->verb) && read->verb != DO_LATEST && !read->any_key &&
	       read->key == key && !(k && offer_of(k, read)->rank);
}

/* How many more keys than are ready it needs. Readers of single keys need one each. */
static uint32_t keys_needed(struct model_map *m, const struct op *read)
{
	uint32_t nr = 0, ready = count_ready(m, read);

	if (is_batch(read->verb)) {
		bool alone = ready && goes_alone(next_key(m, read, NULL), read);

		return alone || read->demands_nothing || ready > read->min_count ?
			       0 :
			       read->min_count - ready;
	}
	for_each_parked(op, m)
		nr += reads_next(op) && !is_batch(op->verb) && op->handle == read->handle;
	return nr ?: 1;
}

bool demands_more(struct model_map *m, const struct op *read)
{
	return reads_next(read) && keys_needed(m, read);
}

static uint32_t count_taken(struct model_map *m, uint32_t group)
{
	uint32_t nr = 0;

	for_each_key(k, m)
		nr += k->offers[group].taken;
	return nr;
}

/* For a reader of a group. */
bool demands_new_key(struct model_map *m, const struct op *read)
{
	if (count_lacking(m, read) >= keys_needed(m, read))
		return false;
	for (uint32_t other = 1; other <= m->options.nr_groups; other++)
		if (count_taken(m, other) < count_taken(m, read->handle))
			return false;
	return true;
}
