/* The shard of a key. Programs of different releases must agree on it, so it can never change. */
#include <stage/map.h>

#include "core/error.h"

int stage_shard_of(int64_t key, int nr_shards)
{
	uint64_t mixed = (uint64_t)key + UINT64_C(0x9e3779b97f4a7c15);

	if (nr_shards < 1)
		return fail(-EINVAL, "a map has at least one shard, not %d", nr_shards);
	/* One step of SplitMix64, whose high half is then scaled to the number of shards. */
	mixed = (mixed ^ mixed >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
	mixed = (mixed ^ mixed >> 27) * UINT64_C(0x94d049bb133111eb);
	mixed ^= mixed >> 31;
	return (int)((mixed >> 32) * (uint64_t)nr_shards >> 32);
}
