#include "verdict.h"

/* A side that is parked for less of the time than this is not being held back. */
#define NOTABLE_SHARE 0.1
/* If both sides are parked, one must be this many times longer for the other to be blamed. */
#define CLEAR_MARGIN 2

/* What happened between two samples. */
struct change {
	uint64_t elapsed;
	double blocked, starved;
	uint64_t puts, gets, takes;
	uint64_t lost; /* keys that expired or overflowed */
	bool moved;
	int64_t keys;
};

const char *bottleneck_name(enum bottleneck bottleneck)
{
	static const char *const names[] = {
		[BOTTLENECK_IDLE] = "idle",	      [BOTTLENECK_BALANCED] = "balanced",
		[BOTTLENECK_PRODUCERS] = "producers", [BOTTLENECK_CONSUMERS] = "consumers",
		[BOTTLENECK_BOTH] = "both",	      [BOTTLENECK_STALLED] = "stalled",
		[BOTTLENECK_HOLDER] = "holder",	      [BOTTLENECK_GROUP] = "group",
		[BOTTLENECK_JOIN] = "join",	      [BOTTLENECK_MEMORY] = "memory",
		[BOTTLENECK_FINISHED] = "finished",   [BOTTLENECK_ABORTED] = "aborted",
	};

	return names[bottleneck];
}

double map_fill(const struct stage_map_stats *map)
{
	double by_keys = map->capacity ? (double)map_level(map) / (double)map->capacity : -1;
	double by_bytes = map->memory_limit ? (double)map->bytes / (double)map->memory_limit : -1;

	return by_keys > by_bytes ? by_keys : by_bytes;
}

static uint64_t takes(const struct stage_map_stats *map)
{
	return map->pops + map->acks;
}

static uint64_t operations(const struct stage_map_stats *map)
{
	return map->puts + map->gets + map->leases + takes(map);
}

/* Tells a map from an earlier one of the same name. A map's counters never fall. */
static bool same_map(const struct stage_map_stats *before, const struct stage_map_stats *after)
{
	return before->age <= after->age && before->puts <= after->puts &&
	       takes(before) <= takes(after) && before->bytes_put <= after->bytes_put &&
	       before->put_waits.stalled <= after->put_waits.stalled &&
	       before->read_waits.stalled <= after->read_waits.stalled;
}

static struct change change_between(const struct stage_map_stats *before,
				    const struct stage_map_stats *after)
{
	uint64_t nanoseconds = after->age - before->age ?: 1;
	double elapsed = (double)nanoseconds;

	return (struct change){
		.elapsed = nanoseconds,
		.blocked = (double)(after->put_waits.stalled - before->put_waits.stalled) / elapsed,
		.starved =
			(double)(after->read_waits.stalled - before->read_waits.stalled) / elapsed,
		.puts = after->puts - before->puts,
		.gets = after->gets - before->gets,
		.lost = after->expired + after->overflowed - before->expired - before->overflowed,
		.takes = takes(after) - takes(before),
		.moved = operations(after) != operations(before),
		.keys = (int64_t)(map_level(after) - map_level(before)),
	};
}

static struct verdict say(enum bottleneck bottleneck, const char *why)
{
	return (struct verdict){ bottleneck, why };
}

static struct verdict judge_waits(bool writers_wait, bool readers_wait)
{
	if (writers_wait && readers_wait)
		return say(BOTTLENECK_BOTH, "both sides wait: bursts, or keys out of order");
	return writers_wait ? say(BOTTLENECK_CONSUMERS, "writers wait for room") :
			      say(BOTTLENECK_PRODUCERS, "readers wait for keys");
}

/* A difference of one key, or of a few among many, is noise from the sampling. */
static int64_t noise(const struct change *change)
{
	return change->puts && change->takes ? 1 + (int64_t)(change->takes / 20) : 0;
}

/* Nobody was parked: the map has no bound, or has room yet, or its clients poll. */
static struct verdict judge_fill(const struct change *change, const struct stage_map_stats *before,
				 const struct stage_map_stats *after)
{
	if (change->keys > noise(change))
		return say(BOTTLENECK_CONSUMERS, "the map is filling");
	if (change->keys < -noise(change))
		return say(BOTTLENECK_PRODUCERS, "the map is draining");
	if (map_fill(before) >= 1 && map_fill(after) >= 1)
		return say(BOTTLENECK_CONSUMERS, "the map stays full");
	return say(BOTTLENECK_BALANCED, "nobody waits, and the level holds");
}

static struct verdict judge_sides(const struct change *change, const struct stage_map_stats *before,
				  const struct stage_map_stats *after)
{
	if (after->state & STAGE_STATE_ABORTED)
		return say(BOTTLENECK_ABORTED, "puts and reads fail until a reset");
	if (after->state & STAGE_STATE_FINISHED)
		return say(BOTTLENECK_FINISHED,
			   after->keys ? "keys are left to take" : "no key is left");
	if (!change->moved && after->parked_puts && after->parked_reads)
		return say(BOTTLENECK_STALLED, "both sides wait, and nothing moves");
	if (!change->moved && (after->parked_puts || after->parked_reads))
		return judge_waits(after->parked_puts, after->parked_reads);
	if (change->blocked >= NOTABLE_SHARE || change->starved >= NOTABLE_SHARE)
		return judge_waits(change->blocked * CLEAR_MARGIN > change->starved,
				   change->starved * CLEAR_MARGIN > change->blocked);
	if (change->lost && !change->gets)
		return say(BOTTLENECK_CONSUMERS, "keys are dropped before they are read");
	if (!change->moved)
		return say(BOTTLENECK_IDLE, "nothing moves, and nobody waits");
	return judge_fill(change, before, after);
}

/* The readers of the faster groups always wait, so that says nothing about the producers. */
static bool group_matters(enum bottleneck side, const struct change *change)
{
	if (side == BOTTLENECK_PRODUCERS)
		return !change->moved || change->keys > noise(change);
	return side != BOTTLENECK_IDLE && side != BOTTLENECK_BALANCED;
}

/* Looks behind the side that seems slow, for what keeps it so. */
static struct verdict find_cause(struct verdict sides, const struct change *change,
				 const struct stage_map_stats *map, struct surroundings around)
{
	enum bottleneck side = sides.bottleneck;

	if (side == BOTTLENECK_ABORTED)
		return sides;
	if (!change->takes && map->oldest_lease.age > change->elapsed)
		return say(BOTTLENECK_HOLDER, "a lease stays open, and nothing is taken");
	if (around.group_lags && group_matters(side, change))
		return say(BOTTLENECK_GROUP, "one group of readers lags");
	if (side == BOTTLENECK_IDLE ?
		    around.shortage != SHORTAGE_NONE :
		    side == BOTTLENECK_PRODUCERS && around.shortage == SHORTAGE_ACUTE)
		return say(BOTTLENECK_MEMORY, "writers get no memory");
	if (!change->takes && !change->gets && map->oldest_incomplete.age > change->elapsed &&
	    (map->parked_reads || (map->parked_puts && !map->keys)))
		return say(BOTTLENECK_JOIN, "a key stays incomplete, and nothing is read");
	return sides;
}

struct verdict verdict_between(const struct stage_map_stats *before,
			       const struct stage_map_stats *after, struct surroundings around)
{
	static const struct stage_map_stats at_birth;
	struct verdict verdict;
	struct change change;
	double seconds;

	if (!before || !same_map(before, after))
		before = &at_birth;
	change = change_between(before, after);
	seconds = (double)change.elapsed / STAGE_SEC;
	verdict = find_cause(judge_sides(&change, before, after), &change, after, around);
	verdict.puts = (double)change.puts / seconds;
	verdict.takes = (double)change.takes / seconds;
	verdict.bytes_put = (double)(after->bytes_put - before->bytes_put) / seconds;
	verdict.blocked = change.blocked;
	verdict.starved = change.starved;
	return verdict;
}
