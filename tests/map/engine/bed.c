#include "map/engine/bed.h"

#include <assert.h>

struct bed bed;

struct test_value {
	struct map_value head;
	uint64_t put_id;
};

static struct map_value *new_values(unsigned int nr, uint64_t size, uint64_t put_id)
{
	struct map_value *first = NULL;

	for (; nr; nr--, bed.nr_values++) {
		struct test_value *value = malloc(sizeof(*value));

		assert(value);
		*value = (struct test_value){ { first, size }, put_id };
		first = &value->head;
	}
	return first;
}

static void drop(struct map *map, struct map_value *value)
{
	assert(map == &bed.map);
	bed.nr_values--;
	free(value);
}

static int deliver(struct map *map, struct map_request *req, const struct map_entry *entry)
{
	struct call *call = container_of(req, struct call, req);
	struct got got = { req->key, req->fields, req->token,
			   .receipt = map_receipt_of(map, req, entry) };
	uint64_t present = req->fields & ~got.receipt.missing;

	assert(map == &bed.map && req->fields && !(req->fields & ~entry->fields));
	if (present)
		got.put_id = ((struct test_value *)entry->values[__builtin_ctzll(present)])->put_id;
	if (call->nr < MAX_NOTED)
		call->got[call->nr] = got;
	call->nr++;
	return 0;
}

static void complete(struct map *map, struct map_request *req, int res)
{
	struct call *call = container_of(req, struct call, req);

	assert(map == &bed.map && call->res == WAITING && !req->parked);
	assert(req->op == MAP_PUT || !res == !!call->nr);
	call->res = res;
	for (struct map_value *value; req->op == MAP_PUT && (value = req->values);) {
		req->values = value->next;
		drop(map, value);
	}
}

static int gather(struct map *map, struct map_request *req, const struct map_entry *entry)
{
	return req->key == bed.unsuited ? bed.refusal : 0;
}

static void postpone(struct map *map)
{
	assert(map == &bed.map);
	bed.postponed = true;
}

static uint64_t now(struct map *map)
{
	return bed.now;
}

static void set_timer(struct map *map, uint64_t due)
{
	bed.timer = due;
}

static bool may_return(struct map *map)
{
	return bed.pop_may_return;
}

const struct stage_group *groups_needing(const uint64_t *fields, size_t nr)
{
	static struct stage_group groups[STAGE_MAX_GROUPS];

	for (size_t i = 0; i < nr; i++)
		groups[i].fields = fields[i];
	return groups;
}

void bed_open(uint32_t slice, struct stage_map_desc config)
{
	static const struct map_ops ops = { deliver, complete, drop, gather };

	bed = (struct bed){ .slice.size = slice, .now = STAGE_SEC, .timer = UINT64_MAX };
	bed.env = (struct map_env){ &ops, &bed.records, .slice = &bed.slice, postpone,
				    now,  set_timer,	may_return };
	list_init(&bed.holder);
	config.nr_fields = config.nr_fields ?: 1;
	config.writers = 1;
	bed.open = !map_init(&bed.map, &bed.env, &config);
	assert(bed.open);
}

bool bed_close(void)
{
	bool all_ended = true;

	if (!bed.open)
		return true;
	bed.hold = false;
	DO(map_remove(&bed.map));
	map_destroy(&bed.map);
	recycler_empty(&bed.records);
	bed.open = false;
	for (struct call *call; (call = bed.newest); free(call)) {
		bed.newest = call->older;
		all_ended &= call->res != WAITING;
	}
	return all_ended && !bed.nr_values && list_empty(&bed.holder);
}

static void next_slice(void)
{
	bed.steps += bed.slice.spent;
	raise_peak(&bed.most_steps, bed.slice.spent);
	slice_begin(&bed.slice);
}

bool bed_step(void)
{
	next_slice();
	if (!bed.postponed)
		return false;
	bed.postponed = false;
	map_resume(&bed.map);
	return true;
}

void bed_settle(void)
{
	while (!bed.hold && bed_step())
		;
}

void pass(uint64_t span)
{
	bed.now += span;
	if (bed.timer > bed.now)
		return;
	bed.timer = UINT64_MAX;
	DO(map_expire(&bed.map));
}

static void prepare(int (*step)(struct map *, unsigned int), unsigned int group)
{
	while (step(&bed.map, group))
		bed_step();
}

void prepare_listing(unsigned int group)
{
	prepare(map_prepare_listing, group);
}

uint64_t drop_below(unsigned int group, int64_t floor)
{
	uint64_t nr;

	prepare(map_prepare_order, group);
	nr = map_drop_below(&bed.map, group, floor);
	bed_settle();
	return nr;
}

static struct call *new_call(enum map_op op, int64_t key, const struct terms *terms)
{
	struct call *call = calloc(1, sizeof(*call));
	struct map_request *req;
	uint64_t all = terms->group && terms->group != MAP_DEAD && op != MAP_PUT ?
			       map_group(&bed.map, terms->group)->fields :
			       bed.map.all_fields;

	assert(call);
	call->older = bed.newest;
	call->id = bed.newest ? bed.newest->id + 1 : 1;
	call->res = WAITING;
	bed.newest = call;
	req = &call->req;
	*req = (struct map_request){ .op = op,
				     .any_key = key == NEXT || op >= MAP_LATEST,
				     .nowait = terms->nowait,
				     .group = terms->group,
				     .key = key };
	req->fields = op == MAP_LEASE || op == MAP_LEASE_MANY ? terms->fields :
		      terms->fields			      ?:
								all;
	if (op == MAP_PUT) {
		uint64_t size = terms->size ?: FIELD_BYTES;

		req->values = new_values(count_bits(req->fields), size, call->id);
		req->bytes = count_bits(req->fields) * size;
		req->copy = terms->copy ? &call->copy : NULL;
	} else {
		call->batch = (struct map_batch){ key, terms->min_count ?: 1, terms->linger };
		req->holder = &bed.holder;
		req->batch = &call->batch;
	}
	return call;
}

struct call *submit(enum map_op op, int64_t key, struct terms terms)
{
	struct call *call = new_call(op, key, &terms);

	if (op == MAP_LATEST)
		prepare(map_prepare_order, terms.group);
	while (op == MAP_PUT && key == NEXT && !map_prepare_append(&bed.map))
		next_slice();
	assert(!bed.map.busy);
	DO((op == MAP_PUT ? map_put : map_read)(&bed.map, &call->req));
	return call;
}

struct call *ack_with(const struct call *lease, struct terms terms)
{
	struct call *call = new_call(MAP_PUT, 0, &terms);

	DO(map_ack_with(lease_of(lease), &call->req));
	return call;
}

int undo_pop(const struct call *pop, unsigned int index)
{
	const struct got *got = &pop->got[index];
	struct map_request put = { .key = got->key, .fields = got->fields & ~got->receipt.missing };
	int ret;

	put.values = new_values(count_bits(put.fields), FIELD_BYTES, got->put_id);
	put.bytes = (uint64_t)count_bits(put.fields) * FIELD_BYTES;
	ret = map_undo_pop(&bed.map, &put, &got->receipt);
	bed_settle();
	return ret;
}
