/* The engine alone, with copies that end late or fail, deliveries that fail, and short slices. */
#include <errno.h>

#include "map/map.h"
#include "support/dice.h"

#define TH_CASE	 struct __test_metadata *_metadata
#define REQUESTS 16
#define STEPS	 500
#define PENDING	 1 /* the result of a request that has none yet */

enum fate {
	COPYING,
	LANDED,
	LOST,
};

struct value {
	struct map_value head;
	unsigned int put; /* the serial number of its put */
};

struct request {
	struct map_request req;
	struct map_copy copy;
	unsigned int serial;
	int res;
	bool copying, refused;
};

FIXTURE(engine)
{
	struct __test_metadata *test;
	struct map map;
	struct map_env env;
	struct recycler records;
	struct slice slice;
	bool postponed;
	struct dice dice;
	struct list holder;
	struct request requests[REQUESTS], *copies[REQUESTS];
	unsigned int nr_copies, nr_serials, nr_admitted, refusal_odds;
	uint64_t live_bytes, nr_values;
	struct {
		enum fate fate;
		unsigned int admitted;
	} puts[STEPS];
	uint64_t saw_refusal, saw_undo, saw_discard, saw_wait_after_finish;
	uint64_t saw_busy_in[PHASE_REVISIT + 1], saw_use_while_dropping;
};

#define ENGINE FIXTURE_DATA(engine) *self
#define SELF_OF(map)                                           \
	ENGINE = container_of(map, FIXTURE_DATA(engine), map); \
	__attribute__((unused)) TH_CASE = self->test

static const struct value *value_at(const struct map_entry *entry, unsigned int field)
{
	return container_of(entry->values[field], struct value, head);
}

static void drop(struct map *map, struct map_value *value)
{
	SELF_OF(map);

	self->live_bytes -= value->nbytes;
	self->nr_values--;
	free(value);
}

static int deliver(struct map *map, struct map_request *req, const struct map_entry *entry)
{
	struct request *request = container_of(req, struct request, req);
	SELF_OF(map);

	ASSERT_EQ(req->key, (int64_t)entry->by_key.key);
	ASSERT_EQ(req->fields, req->fields & entry->fields);
	for_each_bit(field, entry->fields)
		ASSERT_EQ(LANDED, self->puts[value_at(entry, field)->put].fate);
	request->refused = self->refusal_odds && one_in(&self->dice, self->refusal_odds);
	self->saw_refusal += request->refused;
	return request->refused ? -ENOMEM : 0;
}

static void complete(struct map *map, struct map_request *req, int res)
{
	struct request *request = container_of(req, struct request, req);
	SELF_OF(map);

	ASSERT_EQ(PENDING, request->res);
	ASSERT_EQ(request->refused, res == -ENOMEM);
	request->res = res;
	if (req->op != MAP_PUT)
		return;
	ASSERT_EQ(!res, !req->values);
	for (struct map_value *value; (value = req->values); drop(map, value))
		req->values = value->next;
	if (res)
		return;
	self->puts[request->serial].admitted = self->nr_admitted++;
	request->copying = true;
	self->copies[self->nr_copies++] = request;
}

static void postpone(struct map *map)
{
	SELF_OF(map);

	self->postponed = true;
}

static void resume(TH_CASE, ENGINE)
{
	ASSERT_TRUE(self->postponed);
	self->postponed = false;
	slice_begin(&self->slice);
	map_resume(&self->map);
}

static void finish_work(TH_CASE, ENGINE)
{
	while (map_has_work(&self->map))
		resume(_metadata, self);
}

static void begin(ENGINE, struct stage_map_desc config)
{
	config.writers = 1;
	map_init(&self->map, &self->env, &config);
	self->nr_serials = 0;
}

static bool end_copy(ENGINE, bool ok)
{
	struct request *request = self->copies[0];

	if (!self->nr_copies)
		return false;
	for (unsigned int i = 1; i < self->nr_copies; i++)
		self->copies[i - 1] = self->copies[i];
	self->nr_copies--;
	self->puts[request->serial].fate = ok ? LANDED : LOST;
	self->saw_discard += !request->copy.entry;
	self->saw_undo += !ok && request->copy.entry;
	map_copy_done(&self->map, &request->copy, ok);
	request->copying = false;
	return true;
}

static void end(TH_CASE, ENGINE)
{
	map_remove(&self->map);
	while (end_copy(self, one_in(&self->dice, 2)))
		;
	finish_work(_metadata, self);
	ASSERT_EQ(0, self->nr_values);
	ASSERT_EQ(0, self->map.entries.count);
	ASSERT_TRUE(list_empty(&self->holder));
	for (int i = 0; i < REQUESTS; i++)
		ASSERT_NE(PENDING, self->requests[i].res);
	map_destroy(&self->map);
}

FIXTURE_SETUP(engine)
{
	static const struct map_ops ops = { deliver, complete, drop };

	self->test = _metadata;
	self->env = (struct map_env){ &ops, &self->records, 0, &self->slice, postpone };
	self->slice.size = UINT32_MAX;
	self->dice = dice_new();
	list_init(&self->holder);
}

FIXTURE_TEARDOWN(engine)
{
	recycler_empty(&self->records);
}

/* Each field of a put has @size bytes. */
static void submit(TH_CASE, ENGINE, struct request *request, struct map_request req, uint64_t size)
{
	*request = (struct request){ req, .res = PENDING };
	if (req.op != MAP_PUT) {
		request->req.holder = &self->holder;
		map_read(&self->map, &request->req);
		return;
	}
	request->serial = self->nr_serials++;
	request->req.copy = &request->copy;
	self->puts[request->serial].fate = COPYING;
	for (unsigned int i = 0; i < count_bits(req.fields); i++) {
		struct value *value = malloc(sizeof(*value));

		ASSERT_TRUE(value);
		*value = (struct value){ { request->req.values, size }, request->serial };
		request->req.values = &value->head;
		request->req.bytes += size;
		self->live_bytes += size;
		self->nr_values++;
	}
	while (req.any_key && !map_prepare_append(&self->map))
		slice_begin(&self->slice);
	map_put(&self->map, &request->req);
}

#define SUBMIT(index, ...) \
	submit(_metadata, self, &self->requests[index], (struct map_request){ __VA_ARGS__ }, 1)
#define RESULT(index) self->requests[index].res

struct census {
	ENGINE;
	struct map_counts counts;
	unsigned int nr_ready;
	struct {
		int64_t rank;
		unsigned int admitted;
	} ready[STEPS];
};

static void count_entry(struct hash_node *node, void *arg)
{
	const struct map_entry *entry = container_of(node, struct map_entry, by_key);
	struct census *census = arg;
	ENGINE = census->self;
	TH_CASE = self->test;
	unsigned int admitted = 0;
	bool copying = false;

	for_each_bit(field, entry->fields) {
		const struct value *value = value_at(entry, field);

		ASSERT_NE(LOST, self->puts[value->put].fate);
		copying |= self->puts[value->put].fate == COPYING;
		admitted = max_u64(admitted, self->puts[value->put].admitted);
		census->counts.bytes += value->head.nbytes;
	}
	ASSERT_EQ(copying && entry->fields == self->map.all_fields, entry->state == ENTRY_ARRIVING);
	ASSERT_EQ(!entry->fields, entry->state == ENTRY_ABSENT);
	ASSERT_TRUE(entry->fields || !list_empty(&entry->readers) || !list_empty(&entry->puts));
	census->counts.incomplete += entry->state == ENTRY_INCOMPLETE;
	census->counts.arriving += entry->state == ENTRY_ARRIVING;
	census->counts.slots += entry->state >= ENTRY_ARRIVING;
	if (entry->state == ENTRY_READY && entry->fields == self->map.all_fields) {
		census->ready[census->nr_ready].rank = entry->by_rank.rank;
		census->ready[census->nr_ready++].admitted = admitted;
	}
}

static void check_parked_read(TH_CASE, ENGINE, const struct map_request *read)
{
	const struct map *map = &self->map;
	const struct map_entry *entry = read->any_key ? NULL : map_find(map, read->key);

	self->saw_wait_after_finish += map_finished(map) && map->counts.arriving;
	if (read->any_key) {
		ASSERT_NULL(mask_queue_first_covering(&map->ready, read->fields));
		ASSERT_TRUE(!map_finished(map) || map->counts.arriving || map->leases.count);
		return;
	}
	ASSERT_NE(ENTRY_READY, entry->state);
	ASSERT_TRUE(entry->state >= ENTRY_ARRIVING ||
		    (!map_finished(map) && list_empty(&entry->puts)));
}

static void check_parked_put(TH_CASE, const struct map *map, const struct map_request *put)
{
	const struct map_entry *entry = put->any_key ? NULL : map_find(map, put->key);
	uint64_t held = entry && entry->state == ENTRY_INCOMPLETE ? entry->fields : 0;
	bool completes = (held | put->fields) == map->all_fields;
	uint64_t limit = map->config.memory_limit, capacity = map->config.capacity;

	ASSERT_FALSE(map_finished(map));
	if (put->any_key && map->auto_puts.next != &put->by_key)
		return;
	if (held || completes)
		ASSERT_LE(map->counts.parked_any_reads, map->counts.arriving);
	if (held || map->passes < MAP_MAX_PASSES)
		ASSERT_TRUE((limit && put->bytes && map->counts.bytes + put->bytes > limit) ||
			    (completes && capacity && map->counts.slots >= capacity));
}

/* The counts are true, keys are in order of admission, and nothing waits that could go ahead. */
static void check_settled(TH_CASE, ENGINE)
{
	static struct census census;
	struct map *map = &self->map;
	uint64_t parked_bytes = 0;

	census.self = self;
	census.counts = (struct map_counts){ 0 };
	census.nr_ready = 0;
	hash_walk(&map->entries, count_entry, &census);
	ASSERT_EQ(census.counts.bytes, map->counts.bytes);
	ASSERT_EQ(census.counts.slots, map->counts.slots);
	ASSERT_EQ(census.counts.arriving, map->counts.arriving);
	ASSERT_EQ(census.counts.incomplete, map->counts.incomplete);
	for (unsigned int i = 1; i < census.nr_ready && !(map->config.flags & STAGE_MAP_ORDERED);
	     i++)
		ASSERT_EQ(census.ready[i - 1].admitted < census.ready[i].admitted,
			  census.ready[i - 1].rank < census.ready[i].rank);

	for (int i = 0; i < REQUESTS; i++) {
		const struct map_request *req = &self->requests[i].req;

		if (self->requests[i].res != PENDING)
			continue;
		ASSERT_TRUE(req->parked && !req->nowait && !map->failure);
		if (req->op == MAP_PUT) {
			check_parked_put(_metadata, map, req);
			parked_bytes += req->bytes;
		} else {
			check_parked_read(_metadata, self, req);
		}
	}
	ASSERT_EQ(parked_bytes, map->counts.parked_bytes);
	if (!map->dropping)
		ASSERT_EQ(self->live_bytes, map->counts.bytes + parked_bytes);
}

static void random_request(TH_CASE, ENGINE)
{
	struct dice *dice = &self->dice;
	struct request *request = &self->requests[roll(dice, REQUESTS)];
	uint64_t all = self->map.all_fields;
	struct map_request req = { .op = PICK(dice, MAP_PUT, MAP_PUT, MAP_PUT, MAP_GET, MAP_POP,
					      MAP_POP, MAP_LEASE) };

	req.any_key = req.op != MAP_GET && one_in(dice, 4);
	req.nowait = one_in(dice, 4);
	req.key = self->map.auto_key - 1 + roll(dice, 4);
	if (req.op != MAP_LEASE)
		req.fields = one_in(dice, 2) ? all : 1 + roll(dice, all);
	if (request->res == PENDING)
		map_cancel(&self->map, &request->req, -ECANCELED);
	else if (!request->copying && !self->map.busy)
		submit(_metadata, self, request, req, roll(dice, 4));
}

static void random_step(TH_CASE, ENGINE)
{
	static void (*const upsets[])(struct map *) = { map_clear, map_finish, map_finish,
							map_abort, map_reset };
	struct map_lease *lease = list_first(&self->holder, struct map_lease, by_holder);
	struct dice *dice = &self->dice;
	bool busy = self->map.busy;

	self->saw_busy_in[self->map.phase] += busy;
	self->saw_use_while_dropping += !busy && self->map.dropping;
	slice_begin(&self->slice);
	if (map_has_work(&self->map) && one_in(dice, 2))
		resume(_metadata, self);
	else if (!busy && one_in(dice, 40))
		upsets[roll(dice, ARRAY_SIZE(upsets))](&self->map);
	else if (!busy && (self->map.failure || map_finished(&self->map)) && one_in(dice, 10))
		map_reset(&self->map);
	else if (self->nr_copies && one_in(dice, 4))
		end_copy(self, !one_in(dice, 4));
	else if (lease && one_in(dice, 6))
		(one_in(dice, 2) ? map_ack : map_nack)(lease);
	else
		random_request(_metadata, self);
}

TEST_F(engine, stays_settled_under_random_operations)
{
	struct dice *dice = &self->dice;

	self->refusal_odds = 6;
	for (uint64_t round = dice_rounds(1000); round; round--) {
		struct stage_map_desc config = { .nr_fields = 1 + roll(dice, 3) };

		config.flags = one_in(dice, 2) ? STAGE_MAP_ORDERED : 0;
		config.capacity = roll(dice, 4);
		config.memory_limit = PICK(dice, 0, 5, 12);
		self->slice.size = PICK(dice, 1, 2, 5, UINT32_MAX);
		begin(self, config);
		for (int step = 0; step < STEPS; step++) {
			random_step(_metadata, self);
			if (!self->map.busy)
				check_settled(_metadata, self);
		}
		end(_metadata, self);
	}
	EXPECT_LT(0, self->saw_refusal);
	EXPECT_LT(0, self->saw_undo);
	EXPECT_LT(0, self->saw_discard);
	EXPECT_LT(0, self->saw_wait_after_finish);
	EXPECT_LT(0, self->saw_use_while_dropping);
	for (int phase = PHASE_NONE; phase <= PHASE_REVISIT; phase++)
		EXPECT_LT(0, self->saw_busy_in[phase]);
}

TEST_F(engine, reader_that_a_copy_will_serve_demands_nothing_until_it_fails)
{
	begin(self, (struct stage_map_desc){ .nr_fields = 1, .capacity = 1 });
	SUBMIT(0, .op = MAP_PUT, .key = 1, .fields = 1);
	SUBMIT(1, .op = MAP_PUT, .key = 2, .fields = 1);
	SUBMIT(2, .op = MAP_PUT, .key = 3, .fields = 1);
	SUBMIT(3, .op = MAP_POP, .any_key = true, .fields = 1);
	SUBMIT(4, .op = MAP_GET, .key = 1, .fields = 1);
	EXPECT_EQ(PENDING, RESULT(1));
	end_copy(self, false);
	EXPECT_EQ(0, RESULT(1));
	EXPECT_EQ(PENDING, RESULT(2));
	EXPECT_EQ(PENDING, RESULT(3));
	end_copy(self, true);
	EXPECT_EQ(0, RESULT(3));
	EXPECT_EQ(2, self->requests[3].req.key);
	EXPECT_EQ(0, self->map.counts.overshoots);
	end(_metadata, self);
}

TEST_F(engine, finished_map_has_readers_wait_for_its_copies)
{
	begin(self, (struct stage_map_desc){ .nr_fields = 1 });
	SUBMIT(0, .op = MAP_PUT, .key = 1, .fields = 1);
	SUBMIT(1, .op = MAP_PUT, .key = 2, .fields = 1);
	SUBMIT(2, .op = MAP_POP, .key = 1, .fields = 1);
	map_finish(&self->map);
	SUBMIT(3, .op = MAP_POP, .any_key = true, .fields = 1);
	SUBMIT(4, .op = MAP_POP, .any_key = true, .fields = 1);
	end_copy(self, false);
	EXPECT_EQ(-EPIPE, RESULT(2));
	EXPECT_EQ(PENDING, RESULT(3));
	end_copy(self, true);
	EXPECT_EQ(0, RESULT(3));
	EXPECT_EQ(-EPIPE, RESULT(4));
	end(_metadata, self);
}

TEST_F(engine, failed_delivery_leaves_the_key_whole)
{
	begin(self, (struct stage_map_desc){ .nr_fields = 2 });
	SUBMIT(0, .op = MAP_PUT, .key = 1, .fields = 3);
	SUBMIT(1, .op = MAP_POP, .key = 1, .fields = 3);
	SUBMIT(2, .op = MAP_POP, .any_key = true, .fields = 1);
	SUBMIT(3, .op = MAP_LEASE, .key = 1);
	self->refusal_odds = 1;
	end_copy(self, true);
	for (int i = 1; i <= 3; i++)
		EXPECT_EQ(-ENOMEM, RESULT(i));
	EXPECT_EQ(0, map_find(&self->map, 1)->deliveries);
	self->refusal_odds = 0;
	SUBMIT(1, .op = MAP_POP, .any_key = true, .fields = 3);
	EXPECT_EQ(0, RESULT(1));
	end(_metadata, self);
}

TEST_HARNESS_MAIN
