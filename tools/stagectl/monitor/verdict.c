#include "verdict.h"

/* A side that is parked for less of the time than this is not being held back. */
#define NOTABLE_SHARE 0.1
/* If both sides are parked, one must be this many times longer for the other to be blamed. */
#define CLEAR_MARGIN 2

/* What happened between two samples. */
struct change {
	double seconds, blocked, starved;
	uint64_t puts, takes;
	bool moved;
	int64_t keys;
};

double map_fill(const struct stage_map_stats *map)
{
	double by_keys = map->capacity ? (double)map->keys / (double)map->capacity : -1;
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
	double elapsed = (double)(after->age - before->age ?: 1);

	return (struct change){
		.seconds = elapsed / STAGE_SEC,
		.blocked = (double)(after->put_waits.stalled - before->put_waits.stalled) / elapsed,
		.starved =
			(double)(after->read_waits.stalled - before->read_waits.stalled) / elapsed,
		.puts = after->puts - before->puts,
		.takes = takes(after) - takes(before),
		.moved = operations(after) != operations(before),
		.keys = (int64_t)(after->keys - before->keys),
	};
}

static struct verdict say(const char *bottleneck, const char *why)
{
	return (struct verdict){ bottleneck, why };
}

static struct verdict judge_waits(bool writers_wait, bool readers_wait)
{
	if (writers_wait && readers_wait)
		return say("both", "both sides wait: bursts, or keys out of order");
	return writers_wait ? say("consumers", "writers wait for room") :
			      say("producers", "readers wait for keys");
}

/* Nobody was parked: the map has no bound, or has room yet, or its clients poll. */
static struct verdict judge_fill(const struct change *change, const struct stage_map_stats *before,
				 const struct stage_map_stats *after)
{
	/* A difference of one key, or of a few among many, is noise from the sampling. */
	int64_t noise = change->puts && change->takes ? 1 + (int64_t)(change->takes / 20) : 0;

	if (change->keys > noise)
		return say("consumers", "the map is filling");
	if (change->keys < -noise)
		return say("producers", "the map is draining");
	if (map_fill(before) >= 1 && map_fill(after) >= 1)
		return say("consumers", "the map stays full");
	return say("balanced", "nobody waits, and the level holds");
}

static struct verdict judge(const struct change *change, const struct stage_map_stats *before,
			    const struct stage_map_stats *after)
{
	if (after->state & STAGE_STATE_ABORTED)
		return say("aborted", "puts and reads fail until a reset");
	if (after->state & STAGE_STATE_FINISHED)
		return say("finished", after->keys ? "keys are left to take" : "no key is left");
	if (!change->moved && after->parked_puts && after->parked_reads)
		return (struct verdict){ "stalled", "both sides wait, and nothing moves", true };
	if (!change->moved && (after->parked_puts || after->parked_reads))
		return judge_waits(after->parked_puts, after->parked_reads);
	if (change->blocked >= NOTABLE_SHARE || change->starved >= NOTABLE_SHARE)
		return judge_waits(change->blocked * CLEAR_MARGIN > change->starved,
				   change->starved * CLEAR_MARGIN > change->blocked);
	if (!change->moved)
		return say("idle", "nothing moves, and nobody waits");
	return judge_fill(change, before, after);
}

struct verdict verdict_between(const struct stage_map_stats *before,
			       const struct stage_map_stats *after)
{
	static const struct stage_map_stats at_birth;
	struct verdict verdict;
	struct change change;

	if (!before || !same_map(before, after))
		before = &at_birth;
	change = change_between(before, after);
	verdict = judge(&change, before, after);
	verdict.puts = (double)change.puts / change.seconds;
	verdict.takes = (double)change.takes / change.seconds;
	verdict.bytes_put = (double)(after->bytes_put - before->bytes_put) / change.seconds;
	verdict.blocked = change.blocked;
	verdict.starved = change.starved;
	return verdict;
}
