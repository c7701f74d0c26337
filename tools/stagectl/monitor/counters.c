#include "counters.h"

#define MEMBER(member) offsetof(RECORD, member), sizeof(((RECORD *)0)->member)
#define GAUGE(member, help)                            \
	{                                              \
#member, MEMBER(member), #member, help \
	}
#define TOTAL(member, help)                                     \
	{                                                       \
#member, MEMBER(member), #member "_total", help \
	}
#define BYTES(member, help)                                     \
	{                                                       \
#member, MEMBER(member), #member "_bytes", help \
	}
#define TIME(name, member, suffix, help)                                       \
	{                                                                      \
		name "_ns", MEMBER(member), name "_seconds" suffix, help, true \
	}

#define RECORD struct stage_server_stats
const struct counter server_counters[] = {
	TIME("uptime", uptime, "", "Time since the server started."),
	GAUGE(clients, "Open contexts, the hosting one included."),
	GAUGE(rings, "Open rings."),
	GAUGE(maps, "Live maps."),
	TOTAL(sleeps, "Times that the server's thread went to sleep."),
	TOTAL(refused, "Connections turned away."),
	TOTAL(evicted, "Clients cut off for breaking the protocol."),
	{ NULL },
};
#undef RECORD

#define RECORD struct stage_ring_stats
const struct counter ring_counters[] = {
	GAUGE(entries, "Requests that may be in flight."),
	GAUGE(sq_depth, "Requests submitted and not yet started."),
	GAUGE(cq_depth, "Completions not yet seen."),
	GAUGE(parked, "Requests that wait in the server."),
	TOTAL(submitted, "Requests that the server has started."),
	TOTAL(completed, "Requests that have ended."),
	TOTAL(errors, "Requests that ended with an error."),
	TOTAL(sleeps, "Times that the owner prepared to sleep and found no work."),
	TOTAL(wakeups, "Times that the server woke the owner."),
	TOTAL(doorbells, "Times that the owner woke the server."),
	{ NULL },
};
#undef RECORD

#define RECORD struct stage_map_stats
const struct counter map_counters[] = {
	TIME("age", age, "", "Time since the map was created."),
	GAUGE(capacity, "Most complete keys; 0 is no bound."),
	BYTES(memory_limit, "Most payload; 0 is no bound."),
	GAUGE(writers, "Finishes that end the stream."),
	GAUGE(finished_writers, "Finishes so far."),
	GAUGE(handles, "Open handles."),
	GAUGE(keys, "Complete keys, with those partly popped or leased."),
	GAUGE(incomplete_keys, "Keys that lack a field."),
	GAUGE(leased_keys, "Keys out on lease."),
	GAUGE(bytes, "Payload held."),
	GAUGE(peak_keys, "Most complete keys at once."),
	GAUGE(peak_bytes, "Most payload at once."),
	GAUGE(parked_puts, "Puts that wait for room."),
	GAUGE(parked_reads, "Reads that wait for a key."),
	TOTAL(overshoots, "Puts admitted past the bounds because a reader waited."),
	TOTAL(puts, "Puts that succeeded."),
	TOTAL(gets, "Gets that succeeded."),
	TOTAL(pops, "Pops that succeeded."),
	TOTAL(leases, "Leases granted."),
	TOTAL(acks, "Leases that ended with an ack."),
	TOTAL(nacks, "Leases given back, or ended by their holder's exit."),
	{ "bytes_put", MEMBER(bytes_put), "put_bytes_total",
	  "Payload of the puts that succeeded." },
	TIME("blocked", put_waits.stalled, "_total", "Time with at least one put parked."),
	TIME("starved", read_waits.stalled, "_total", "Time with at least one read parked."),
	TOTAL(copy_waits, "Waits of reads for a copy to or from a GPU."),
	TIME("copy_wait", copy_wait_time, "_total", "The length of all those waits."),
	GAUGE(slots, "Keys that count against the capacity."),
	GAUGE(delayed_keys, "Keys that a nack holds back."),
	GAUGE(dead_keys, "Keys that are set aside, and not yet read."),
	GAUGE(dead_bytes, "Their payload."),
	TOTAL(taken, "Keys that left because their readers took them."),
	TOTAL(dropped, "Keys that were dropped one by one."),
	TOTAL(dropped_below, "Keys that were dropped as below a floor."),
	TOTAL(expired, "Keys whose ttl ran out."),
	TOTAL(overflowed, "Keys that were dropped to make room."),
	TOTAL(set_aside, "Keys that used up their deliveries."),
	TOTAL(cleared, "Keys that a clear or a reset dropped."),
	TOTAL(join_timeouts, "Keys that counted as complete with fields missing."),
	TOTAL(lease_timeouts, "Leases that ran out of time."),
	TIME("oldest_lease", oldest_lease.age, "", "Age of the oldest lease; 0 is none."),
	TIME("oldest_incomplete", oldest_incomplete.age, "",
	     "Age of the oldest incomplete key; 0 is none."),
	{ NULL },
};
#undef RECORD

#define RECORD struct stage_group_stats
const struct counter group_counters[] = {
	GAUGE(incomplete_keys, "Keys that lack one of the group's fields."),
	GAUGE(ready_keys, "Keys that the group could take now."),
	GAUGE(leased_keys, "Keys out on lease to the group."),
	GAUGE(delayed_keys, "Keys that a nack holds back from the group."),
	GAUGE(parked_reads, "Reads of the group that wait for a key."),
	TOTAL(taken, "Keys that the group has taken."),
	{ NULL },
};
#undef RECORD

#define RECORD struct stage_pool_stats
const struct counter pool_counters[] = {
	BYTES(limit, "Most memory that may be in use."),
	BYTES(in_use, "Buffers, and the server's records of tensors."),
	BYTES(cached, "Buffers allocated for clients ahead of need."),
	BYTES(peak, "Most memory in use and cached at once."),
	BYTES(resident, "Memory that the pool has taken from the system."),
	GAUGE(buffers, "Buffers in use."),
	TOTAL(refusals, "Requests refused for lack of memory."),
	BYTES(pinned, "Memory of the host's pool that is pinned for GPUs."),
	TOTAL(pin_failures, "Attempts to pin it that failed."),
	{ "copied", MEMBER(copied), "copied_bytes_total",
	  "What the server has copied between the host and this GPU." },
	{ "bounced", MEMBER(bounced), "bounced_bytes_total",
	  "The part of that which was not pinned, and so was copied twice." },
	GAUGE(parked, "Requests that wait for memory."),
	{ NULL },
};
#undef RECORD

#define RECORD struct stage_quota_stats
const struct counter quota_counters[] = {
	BYTES(limit, "Most of the pool that the container's maps may hold."),
	BYTES(in_use, "What they hold."),
	TOTAL(refusals, "Puts refused because of the quota."),
	{ NULL },
};
#undef RECORD

uint64_t counter_value(const struct counter *counter, const void *record)
{
	const void *member = (const char *)record + counter->offset;

	return counter->size == sizeof(__u32) ? *(const __u32 *)member : *(const __u64 *)member;
}

uint64_t wait_bucket_bound(unsigned int bucket)
{
	return 1024ULL << 2 * bucket;
}
