/* Holds the real map's answers and counts to the model's. */
#include "map/model/run.h"

const char *const verb_names[NR_VERBS] = {
	"put",	 "get",	   "latest", "pop",    "lease",	 "pop_many",   "lease_many",
	"ack",	 "nack",   "renew",  "return", "drop",	 "drop_below", "cancel",
	"clear", "finish", "abort",  "reset",  "remove", "wait",
};

static void log_op(const char *lead, const struct op *op)
{
	TH_LOG("%s #%u %s%s%s handle %u key %" PRId64 " fields %#x bytes %" PRIu64
	       " target %u count %u..%u time %" PRIu64,
	       lead, op->id, verb_names[op->verb], op->any_key ? " any" : "",
	       op->nowait ? " nowait" : "", op->handle, op->key, op->fields,
	       values_bytes(op->values, op->fields), op->target, op->min_count, op->count,
	       op->time);
}

static void log_key(const char *lead, const struct model_key *k)
{
	TH_LOG("%s key %" PRId64 " serial %u fields %#x missing %#x bytes %" PRIu64, lead, k->key,
	       k->serial, k->fields, k->missing, values_bytes(k->values, k->fields & ~k->missing));
	for (const struct offer *offer = k->offers; offer <= &k->offers[MODEL_GROUPS]; offer++)
		if (offer->rank)
			TH_LOG("    offer %td rank %u lease %u deliveries %u%s%s",
			       offer - k->offers, offer->rank, offer->lease, offer->deliveries,
			       offer->held_back ? " held back" : "", offer->taken ? " taken" : "");
}

static void log_map(const char *lead, const struct model_map *m)
{
	for_each_key(k, m)
		log_key(lead, k);
	for (unsigned int i = 0; i < m->nr_displaced; i++)
		log_key("on its way back:", &m->displaced[i].key);
	for_each_parked(op, m)
		log_op("model parks", op);
}

void log_run(const struct run *run)
{
	const struct model *m = &run->model;
	const struct model_options *options = &m->live.options;

	for (unsigned int i = 0; i <= run->step; i++)
		log_op("did", &run->history[i]);
	TH_LOG("fields %#x, ordered %d, capacity %" PRIu64 ", limit %" PRIu64
	       ", finished %u of %u, drops oldest %d, groups %#x %#x %#x",
	       options->all_fields, options->ordered, options->capacity, options->memory_limit,
	       m->finishes, options->writers, options->drops_oldest, options->group_fields[1],
	       options->group_fields[2], options->group_fields[3]);
	TH_LOG("ttl %" PRIu64 ", join %" PRIu64 ", lease %" PRIu64
	       ", deliveries %u, floor %" PRId64,
	       options->ttl, options->join_timeout, options->lease_timeout, options->max_deliveries,
	       m->live.floor);
	log_map("model holds", &m->live);
	log_map("model set aside", &m->dead);
	for (const struct outcome *end = m->outcomes; end < m->outcomes + m->nr_outcomes; end++) {
		TH_LOG("model ends with %d:", end->res);
		log_op("   ", &end->op);
		for (unsigned int i = 0; i < end->nr_readings; i++)
			log_key("    got", &end->readings[i].key);
	}
}

/*
 * Answers
 */

static void check_value(TH_CASE, const struct run *run, const struct value *value,
			const struct stage_tensor *tensor)
{
	uint32_t same = 0;

	AGREE(value->size, tensor->nbytes);
	AGREE(value->size, tensor->shape[0]);
	while (same < value->size && ((uint8_t *)tensor->data)[same] == byte_at(value, same))
		same++;
	AGREE(value->size, same);
}

static void check_tuple(TH_CASE, const struct run *run, const struct kept *kept)
{
	const struct model_key *k = &kept->reading.key;
	const struct stage_tensor *tensor = kept->tuple->tensors;
	bool read_only = kept->verb != DO_POP && kept->verb != DO_POP_MANY;

	AGREE(k->key, kept->tuple->key);
	AGREE(count_bits(k->fields), kept->tuple->nr_tensors);
	for_each_bit(field, k->fields) {
		bool missing = k->missing & BIT(field);

		AGREE(field, tensor->field);
		AGREE(missing, !!(tensor->flags & STAGE_TENSOR_MISSING));
		if (!missing)
			check_value(_metadata, run, &k->values[field], tensor);
		if (!missing && k->values[field].buffer && read_only)
			AGREE(STAGE_TENSOR_SHARED, tensor->flags);
		tensor++;
	}
}

void release_kept(TH_CASE, const struct run *run, struct kept *kept)
{
	if (kept->tuple)
		check_tuple(_metadata, run, kept);
	stage_tuple_release(kept->tuple);
	*kept = (struct kept){ 0 };
}

static void check_reading(TH_CASE, struct run *run, const struct kept *kept)
{
	const struct reading *reading = &kept->reading;

	check_tuple(_metadata, run, kept);
	if (!reading->lease)
		return;
	AGREE(reading->key.offers[offer_index(reading->handle)].deliveries,
	      kept->tuple->deliveries);
	run->leases[run->nr_leases++ % TOKENS] =
		(struct lease_token){ reading->lease, reading->handle, kept->tuple->token };
}

static void check_batch(TH_CASE, struct run *run, const struct stage_cqe *cqe,
			const struct outcome *outcome)
{
	struct stage_batch *batch;

	ASSERT_OK(stage_cqe_take_batch(run->ring, cqe, &batch));
	AGREE(outcome->nr_readings, batch->nr_keys);
	for (unsigned int i = 0; i < batch->nr_keys; i++) {
		struct kept row = { NULL, outcome->readings[i], outcome->op.verb };

		ASSERT_OK(stage_batch_tuple(batch, i, &row.tuple));
		check_reading(_metadata, run, &row);
		stage_tuple_release(row.tuple);
	}
	stage_batch_release(batch);
}

static void check_single(TH_CASE, struct run *run, const struct stage_cqe *cqe,
			 const struct outcome *outcome)
{
	struct kept *kept = &run->kept[roll(&run->dice, KEPT)];
	enum verb verb = outcome->op.verb;

	AGREE(outcome->readings[0].key.key, cqe->key);
	/* Some results are never taken, and must be dropped with their completion. */
	if (verb != DO_LEASE && one_in(&run->dice, 16))
		return;
	release_kept(_metadata, run, kept);
	*kept = (struct kept){ NULL, outcome->readings[0], verb, verb >= DO_POP };
	ASSERT_OK(stage_cqe_take(run->ring, cqe, &kept->tuple));
	check_reading(_metadata, run, kept);
}

static void check_cqe(TH_CASE, struct run *run, const struct stage_cqe *cqe, unsigned int nr)
{
	const struct outcome *outcome = run->model.outcomes, *end = outcome + nr;
	enum verb verb;

	while (outcome < end && outcome->op.id != cqe->user_data)
		outcome++;
	ASSERT_TRUE(outcome < end)
	{
		log_run(run);
		TH_LOG("but #%llu ended with %d, key %lld", cqe->user_data, cqe->res, cqe->key);
	}
	verb = outcome->op.verb;
	AGREE(outcome->res, stage_cqe_result(run->ring, cqe));
	run->results[verb][cqe->res < 0 ? -cqe->res : 0]++;
	if (cqe->res == -ECONNABORTED)
		AGREE(run->abort_id, strtoul(stage_last_error(), NULL, 10));
	if (cqe->res)
		return;
	if (verb == DO_PUT)
		AGREE(outcome->op.key, cqe->key);
	else if (is_batch(verb))
		check_batch(_metadata, run, cqe, outcome);
	else if (is_read(verb))
		check_single(_metadata, run, cqe, outcome);
}

/* The model's first @nr outcomes must come, and then nothing before a no-op's completion. */
void check_completions(TH_CASE, struct run *run, unsigned int nr)
{
	const struct stage_cqe *cqe;

	ASSERT_OK(stage_ring_submit(run->ring));
	finish_chores(run, 0);
	for (unsigned int i = 0; i <= nr; i++) {
		if (i == nr)
			ASSERT_OK(stage_prep_nop(ring_sqe(_metadata, run->ring, 0)));
		ASSERT_OK(stage_ring_submit(run->ring));
		AGREE(0, stage_ring_wait_cqe(run->ring, stage_deadline(10 * STAGE_SEC), &cqe));
		if (cqe->user_data)
			check_cqe(_metadata, run, cqe, nr);
		stage_ring_cqe_seen(run->ring);
	}
	AGREE(run->model.live.nr_parked + run->model.dead.nr_parked,
	      stage_ring_in_flight(run->ring));
}

/*
 * Counts
 */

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

static void add_key_buffers(struct buffer_set *set, const struct model_key *k)
{
	add_buffers(set, k->values, k->fields & ~k->missing);
}

static void add_map_buffers(struct buffer_set *set, const struct model_map *m)
{
	for_each_key(k, m)
		add_key_buffers(set, k);
	for (unsigned int i = 0; i < m->nr_displaced; i++)
		add_key_buffers(set, &m->displaced[i].key);
	for_each_parked(op, m)
		add_buffers(set, op->values, op->fields);
}

static unsigned int count_buffers(const struct run *run)
{
	struct buffer_set set = { { run->slab_id }, 1 };

	add_map_buffers(&set, &run->model.live);
	add_map_buffers(&set, &run->model.dead);
	for (unsigned int i = 0; i < KEPT; i++)
		add_key_buffers(&set, &run->kept[i].reading.key);
	return set.nr;
}

void check_counts(TH_CASE, struct run *run)
{
	struct model_totals totals = model_totals(&run->model.live);
	uint32_t handle = roll(&run->dice, MODEL_DEAD + 1);
	struct stage_map_stats stats;

	AGREE(count_buffers(run), pool_stats(_metadata, run->ctx).buffers);
	if (run->model.failure == -EIDRM)
		return;
	stats = map_stats(_metadata, run->handles[0]);
	AGREE(model_size(&run->model, 0), stats.keys);
	AGREE(totals.incomplete, stats.incomplete_keys);
	AGREE(totals.leased, stats.leased_keys);
	AGREE(totals.bytes, stats.bytes);
	AGREE(totals.parked_puts, stats.parked_puts);
	AGREE(totals.parked_reads, stats.parked_reads);
	AGREE(run->model.finishes, stats.finished_writers);
	AGREE(run->model.sights[SAW_OVERSHOOT], stats.overshoots);
	if (run->handles[handle])
		AGREE(model_size(&run->model, handle), stage_size(run->handles[handle]));
}

/* The plain handle's listing has each key once, in order, with what it holds. */
void check_listing(TH_CASE, struct run *run)
{
	static struct stage_key_info page[STAGE_KEYS_PER_PAGE];
	uint64_t cursor = 0;
	int nr = stage_list_keys(run->handles[0], &cursor, page), found = 0;

	AGREE(0, cursor);
	for (int i = 0; i < nr; i++) {
		AGREE(true, !i || page[i - 1].key <= page[i].key);
		for_each_key(k, &run->model.live) {
			if (k->key != page[i].key || page[i].state == STAGE_KEY_DEAD)
				continue;
			AGREE(k->fields & ~k->missing, page[i].fields);
			AGREE(values_bytes(k->values, page[i].fields), page[i].bytes);
			found++;
		}
	}
	AGREE(run->model.live.nr_keys, found);
}
