/*
 * Random options and operations, with all that a busy map allows done between its slices.
 *
 * No model says what each call must return here. Instead the counts must agree with the keys, no
 * request may stay parked that could end, and a finished map must drain to nothing.
 */
#include "map/engine/bed.h"
#include "support/dice.h"

#define STEPS  300
#define RECENT 24

static struct dice dice;

/* A group, or else the plain handle, or sometimes the dead. */
static unsigned int any_taker(void)
{
	if (bed.map.dead && one_in(&dice, 5))
		return MAP_DEAD;
	return bed.map.groups ? 1 + roll(&dice, bed.map.config.nr_groups) : MAP_PLAIN;
}

static int64_t any_key(void)
{
	return bed.map.auto_key - 2 + roll(&dice, 7);
}

static uint64_t any_fields(void)
{
	return one_in(&dice, 2) ? 1 + roll(&dice, bed.map.all_fields) : 0;
}

static uint64_t any_time(void)
{
	return one_in(&dice, 2) ? 0 : (1 + roll(&dice, 12)) * MS;
}

static struct call *any_call(void)
{
	struct call *call = bed.newest;

	for (uint32_t back = roll(&dice, RECENT); back && call->older; back--)
		call = call->older;
	return call;
}

static void open_any(void)
{
	struct stage_map_desc config = { .nr_fields = 1 + roll(&dice, 3) };
	uint64_t needs[3];

	for (size_t i = 0; i < ARRAY_SIZE(needs); i++)
		needs[i] = 1 + roll(&dice, low_bits(config.nr_fields));
	config.nr_groups = PICK(&dice, 0, 0, 0, 1, 2, 3);
	config.groups = groups_needing(needs, config.nr_groups);
	config.flags = one_in(&dice, 2) ? STAGE_MAP_ORDERED : 0;
	config.capacity = PICK(&dice, 0, 1, 3);
	config.memory_limit = PICK(&dice, 0, 0, 50);
	config.overflow = one_in(&dice, 3);
	config.ttl = 3 * any_time();
	config.join_timeout = any_time();
	config.lease_timeout = any_time();
	config.max_deliveries = PICK(&dice, 0, 1, 2);
	bed_open(PICK(&dice, 2, 2, 3, 7), config);
	PUT(0);
}

static void read_any(void)
{
	enum map_op op =
		PICK(&dice, MAP_GET, MAP_POP, MAP_POP, MAP_LEASE, MAP_LEASE, MAP_LEASE,
		     MAP_POP_MANY, MAP_LEASE_MANY, one_in(&dice, 4) ? MAP_LATEST : MAP_POP);
	struct terms terms = { any_taker(), .nowait = one_in(&dice, 3) };
	int64_t key = op == MAP_GET || op == MAP_LATEST || one_in(&dice, 2) ? any_key() : NEXT;

	if (!bed.map.groups || terms.group == MAP_DEAD)
		terms.fields = any_fields();
	else if (op == MAP_GET && one_in(&dice, 2))
		terms.group = MAP_PLAIN;
	if (op > MAP_LATEST) {
		key = 1 + roll(&dice, 4);
		terms.min_count = 1 + roll(&dice, key);
		terms.linger = any_time();
	}
	submit(op, key, terms);
}

static bool is_pop(const struct call *call)
{
	return call->req.op == MAP_POP || call->req.op == MAP_POP_MANY;
}

/* What needs a map that is not busy. */
static void start_any(void)
{
	struct call *call = any_call();
	struct map *map = &bed.map;
	uint32_t choice = roll(&dice, 100);

	if (choice < 40)
		PUT(one_in(&dice, 4) ? NEXT : any_key(), .fields = any_fields(),
		    .copy = one_in(&dice, 6), .nowait = one_in(&dice, 4));
	else if (choice < 80)
		read_any();
	else if (choice < 87 && is_pop(call) && !call->res && call->nr)
		undo_pop(call, --call->nr);
	else if (choice < 93 && call->req.op == MAP_LEASE && map->groups && lease_of(call))
		ack_with(call, (struct terms){ .fields = any_fields(), .copy = one_in(&dice, 2) });
	else if (choice == 93)
		map_drop(map, any_taker(), any_key());
	else if (choice == 94 && one_in(&dice, 3))
		drop_below(any_taker(), any_key() - 2);
	else if (choice == 95)
		map_prepare_listing(map, any_taker());
	else if (choice == 96 && one_in(&dice, 2))
		map_clear(map);
	else if (choice == 97)
		(map_finished(map) || map->failure ? map_reset : map_finish)(map);
	else if (choice == 98 && one_in(&dice, 8))
		map_abort(map);
	else if (choice == 99)
		bed.pop_may_return = !bed.pop_may_return;
}

static void end_copy(struct call *call, bool ok)
{
	if (call->req.op != MAP_PUT || call->res || !call->req.copy)
		return;
	call->req.copy = NULL;
	map_copy_done(&bed.map, &call->copy, ok);
}

/* What is allowed at any time. */
static void interrupt_any(void)
{
	struct map_lease *lease = map_find_lease(&bed.map, bed.env.last_token - roll(&dice, 6));
	struct call *call = any_call();
	uint32_t choice = roll(&dice, 12);

	if (choice == 0 && call->res == WAITING)
		map_cancel(&bed.map, &call->req, -ECANCELED);
	else if (choice == 1 && call->res == WAITING && call->req.op > MAP_LATEST)
		map_hurry(&bed.map, &call->req, -ETIMEDOUT);
	else if (choice == 2 && lease)
		map_ack(lease);
	else if (choice <= 4 && lease)
		map_nack_delayed(lease, any_time());
	else if (choice == 5 && lease)
		map_undo_lease(lease);
	else if (choice == 6)
		pass(one_in(&dice, 50) ? 11 * STAGE_SEC : any_time());
	else
		end_copy(call, !one_in(&dice, 4));
}

struct tally {
	const struct map *map;
	uint64_t slots, incomplete, bytes, live;
};

static void tally_key(struct hash_node *node, void *arg)
{
	const struct map_entry *entry = container_of(node, struct map_entry, by_key);
	struct tally *tally = arg;

	tally->live += entry->state != ENTRY_ABSENT;
	tally->slots += entry->state >= (tally->map->groups ? ENTRY_INCOMPLETE : ENTRY_ARRIVING);
	tally->incomplete += entry->state == ENTRY_INCOMPLETE;
	tally->bytes += (uint64_t)FIELD_BYTES *
			count_bits(entry->fields & ~map_missing(entry, entry->fields));
}

static void check_counts(TH_CASE, struct map *map)
{
	struct tally tally = { map };

	hash_walk(&map->entries, tally_key, &tally);
	ASSERT_EQ(tally.slots, map->counts.slots);
	ASSERT_EQ(tally.incomplete, map->counts.incomplete);
	ASSERT_EQ(tally.bytes, map->counts.bytes);
	ASSERT_GE(tally.live, map->nr_victims);
	if (map->extras & EXTRA_INDEX)
		ASSERT_EQ(tally.live, key_index_count_below(&map->index, INT64_MAX));
	for (unsigned int id = 1; id <= map->config.nr_groups; id++) {
		uint64_t sum = 0;

		for (int state = 0; state <= ENTRY_TAKEN; state++)
			sum += map_group(map, id)->keys[state];
		ASSERT_EQ(tally.live, sum);
	}
}

/* The same request, made anew, would have to wait too. */
static void check_parked(TH_CASE, const struct call *call)
{
	const struct map_request *req = &call->req;
	const struct map *map = map_seen_by(&bed.map, req->group);
	struct terms terms = { req->group, req->fields, .nowait = true };

	ASSERT_FALSE(req->nowait || map->failure);
	ASSERT_TRUE(req->any_key || req->key >= map->floor);
	if (req->op == MAP_PUT) {
		ASSERT_FALSE(map_finished(map));
	} else if (req->op < MAP_LATEST) {
		ENDS(-EAGAIN, submit(req->op, req->any_key ? NEXT : req->key, terms));
	} else if (req->op == MAP_LATEST) {
		ENDS(-EAGAIN, submit(req->op, req->key, terms));
	} else if (!call->batch.linger) {
		terms.min_count = call->batch.min_count;
		ENDS(-EAGAIN, submit(req->op, call->batch.count, terms));
	}
}

static void check_all(TH_CASE)
{
	bed.hold = false;
	bed_settle();
	/* Parked readers learn only from the timer that no pop may return any more. */
	if (!bed.pop_may_return && map_finished(&bed.map))
		pass(20 * MS);
	check_counts(_metadata, &bed.map);
	if (bed.map.dead)
		check_counts(_metadata, bed.map.dead);
	for (const struct call *call = bed.newest; call; call = call->older)
		if (call->res == WAITING)
			check_parked(_metadata, call);
}

/* Once nothing is in flight and all keys are gone, a finished map leaves nobody waiting. */
static void drain(TH_CASE)
{
	bed.pop_may_return = false;
	DO(map_finish(&bed.map));
	for (struct call *call = bed.newest; call; call = call->older)
		DO(end_copy(call, true));
	drop_below(MAP_PLAIN, INT64_MAX);
	if (bed.map.dead)
		drop_below(MAP_DEAD, INT64_MAX);
	pass(STAGE_SEC);
	for (const struct call *call = bed.newest; call; call = call->older)
		ASSERT_NE(WAITING, call->res);
	ASSERT_EQ(0, bed.nr_values + bed.map.entries.count + bed.map.leases.count);
}

TEST(leave_nothing_behind_and_nobody_waiting)
{
	uint64_t interruptions = 0;

	dice = dice_new();
	for (uint64_t left = dice_rounds(1500); left; left--) {
		open_any();
		for (int step = 0; step < STEPS; step++) {
			bed.hold = true;
			interruptions += bed.map.busy;
			if (bed.map.busy || one_in(&dice, 2))
				interrupt_any();
			else
				start_any();
			if (!one_in(&dice, 3))
				bed_step();
			if (one_in(&dice, 20))
				check_all(_metadata);
		}
		if (one_in(&dice, 2)) {
			check_all(_metadata);
			drain(_metadata);
		}
		ASSERT_TRUE(bed_close());
	}
	EXPECT_LT(1000, interruptions);
}

TEST_HARNESS_MAIN
