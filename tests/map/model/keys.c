/* How keys are offered, taken, set aside and brought back. */
#include "map/model/rules.h"

uint64_t values_bytes(const struct value *values, uint32_t fields)
{
	uint64_t bytes = 0;

	for_each_bit(field, fields)
		bytes += values[field].size;
	return bytes;
}

uint64_t key_bytes(const struct model_key *k)
{
	return values_bytes(k->values, k->fields & ~k->missing);
}

bool is_leased(const struct model_key *k)
{
	for (size_t i = 0; i < ARRAY_SIZE(k->offers); i++)
		if (k->offers[i].lease)
			return true;
	return false;
}

struct model_totals model_totals(const struct model_map *m)
{
	struct model_totals totals = { 0 };

	for_each_key(k, m) {
		totals.slots += is_complete(k) || m->options.nr_groups;
		totals.incomplete += !is_complete(k);
		totals.bytes += key_bytes(k);
		for (size_t i = 0; i < ARRAY_SIZE(k->offers); i++)
			totals.leased += !!k->offers[i].lease;
	}
	for_each_parked(op, m) {
		totals.parked_puts += op->verb == DO_PUT;
		totals.parked_reads += op->verb != DO_PUT;
	}
	return totals;
}

uint64_t model_size(const struct model *model, uint32_t handle)
{
	const struct model_map *m = handle == MODEL_DEAD ? &model->dead : &model->live;
	uint64_t size = 0;

	for_each_key(k, m)
		size += k->offers[offer_index(handle)].rank &&
			!k->offers[offer_index(handle)].taken;
	return size;
}

struct model_key *find_key(struct model_map *m, int64_t key)
{
	for_each_key(k, m)
		if (k->key == key)
			return k;
	return NULL;
}

void drop_key(struct model_map *m, struct model_key *k)
{
	*k = m->keys[--m->nr_keys];
}

/* To each handle whose fields have now come. */
void offer_key(struct model_map *m, struct model_key *k)
{
	for (uint32_t group = 0; group <= m->options.nr_groups; group++)
		if (!k->offers[group].rank && !(m->options.group_fields[group] & ~k->fields))
			k->offers[group].rank = ++m->model->clock;
}

void join_short(struct model_map *m, struct model_key *k)
{
	k->missing |= m->options.all_fields & ~k->fields;
	k->fields = m->options.all_fields;
	offer_key(m, k);
}

void take_key(struct model_map *m, struct model_key *k, uint32_t group, uint32_t fields)
{
	bool stays = false;

	if (group) {
		k->offers[group].taken = true;
		for (uint32_t other = 1; other <= m->options.nr_groups; other++)
			stays |= !k->offers[other].taken;
	} else {
		k->fields &= ~fields;
		k->missing &= ~fields;
		stays = k->fields;
	}
	if (!stays || has_expired(m, k))
		drop_key(m, k);
}

bool has_expired(const struct model_map *m, const struct model_key *k)
{
	return m->options.ttl && m->model->now >= k->born + m->options.ttl && !is_leased(k);
}

static void set_aside(struct model_map *m, struct model_key *k)
{
	struct model_map *dead = &m->model->dead;
	struct reading reading = { *k, MODEL_DEAD };

	memset(reading.key.offers, 0, sizeof(k->offers));
	reading.key.missing |= m->options.all_fields & ~k->fields;
	reading.key.fields = m->options.all_fields;
	reading.key.offers[0].rank = ++m->model->clock;
	reading.key.offers[0].deliveries = m->options.max_deliveries;
	send_back(dead, &reading);
	/* Its readers get it before their stream can end. */
	run_map(dead);
	drop_key(m, k);
	SEE(m, SAW_SET_ASIDE, 1);
}

void end_lease_unacked(struct model_map *m, struct model_key *k, struct offer *offer,
		       uint64_t delay)
{
	offer->lease = 0;
	offer->held_back = delay;
	offer->due = delay ? m->model->now + delay : 0;
	if (m->options.max_deliveries && offer->deliveries >= m->options.max_deliveries) {
		set_aside(m, k);
	} else if (has_expired(m, k)) {
		drop_key(m, k);
		SEE(m, SAW_EXPIRY_AFTER_LEASE, 1);
	}
}

/* A key that has left comes back for the reader's group alone. */
static void revive(struct model_map *m, const struct reading *reading)
{
	uint32_t group = offer_index(reading->handle);
	struct model_key *k = &m->keys[m->nr_keys++];

	*k = reading->key;
	for (uint32_t other = 0; group && other <= m->options.nr_groups; other++)
		if (other != group)
			k->offers[other] = (struct offer){ .taken = other };
	if (group)
		join_short(m, k);
	offer_key(m, k);
}

static void rejoin(struct model_map *m, struct model_key *k, const struct reading *reading)
{
	uint32_t group = offer_index(reading->handle),
		 values = reading->key.fields & ~reading->key.missing;

	for_each_bit(field, values)
		k->values[field] = reading->key.values[field];
	k->missing = (k->missing | (reading->key.missing & ~k->fields)) & ~values;
	k->fields |= reading->key.fields;
	if (group)
		k->offers[group] = reading->key.offers[group];
	SEE(m, SAW_REJOIN, 1);
}

static bool can_rejoin(struct model_map *m, const struct model_key *k,
		       const struct reading *reading)
{
	if (k->serial != reading->key.serial)
		return false;
	return m->options.nr_groups || (is_ready(k->offers) && !(k->fields & reading->key.fields));
}

static bool try_to_return(struct model_map *m, const struct reading *reading)
{
	struct model_key *k = find_key(m, reading->key.key);

	/* Nothing can complete this one any more, so it would never leave. */
	if (k && !is_complete(k) && !m->options.nr_groups && stream_ended(m)) {
		drop_key(m, k);
		k = NULL;
	}
	if (k && !can_rejoin(m, k, reading))
		return false;
	if (k)
		rejoin(m, k, reading);
	else if (reading->key.key >= m->floor &&
		 !(m->options.ttl && m->model->now >= reading->key.born + m->options.ttl))
		revive(m, reading);
	return true;
}

/* Parts of one tuple stand together in the line for their key. */
void send_back(struct model_map *m, const struct reading *reading)
{
	unsigned int at = m->nr_displaced;

	if (try_to_return(m, reading))
		return;
	for (unsigned int i = 0; i < m->nr_displaced; i++)
		if (m->displaced[i].key.serial == reading->key.serial)
			at = i + 1;
	memmove(&m->displaced[at + 1], &m->displaced[at],
		(m->nr_displaced++ - at) * sizeof(*reading));
	m->displaced[at] = *reading;
	SEE(m, SAW_DISPLACED, 1);
}

/* The first in line for @key, if it can come. */
bool bring_back(struct model_map *m, int64_t key)
{
	struct reading *first = m->displaced, *end = first + m->nr_displaced;

	while (first < end && first->key.key != key)
		first++;
	if (first == end || !try_to_return(m, first))
		return false;
	memmove(first, first + 1, (end - first - 1) * sizeof(*first));
	m->nr_displaced--;
	return true;
}

/* Whether no new key can come. */
bool stream_ended(const struct model_map *m)
{
	const struct model_map *live = &m->model->live;
	struct model_totals totals = model_totals(live);
	bool to_join = live->options.join_timeout && !live->options.nr_groups && totals.incomplete;

	if (!model_finished(m->model) || totals.parked_puts || to_join)
		return false;
	return m == live || !(totals.slots + live->nr_displaced);
}
