/* Statistics, as dictionaries with the names of <stage/uapi.h>. */
#include "core.h"

/* Each gives Py_BuildValue() a key and a value: the first for "sK", then "sL", then "sN". */
#define COUNT(member)  #member, (unsigned long long)s->member
#define SIGNED(member) #member, (long long)s->member
#define TEXT(member)   #member, text_new(s->member)
#define WAITS(member)  #member, wait_times(&s->member)
#define LEASE(member)  #member, lease_record(&s->member)
#define JOIN(member)   #member, join_record(&s->member)

union record {
	struct stage_ring_stats ring;
	struct stage_map_stats map;
	struct stage_group_stats group;
	struct stage_pool_stats pool;
	struct stage_quota_stats quota;
	struct stage_holder_stats holder;
	struct stage_wait_stats wait;
	struct stage_device_stats device;
};

static PyObject *wait_times(const struct stage_wait_times *s)
{
	return Py_BuildValue("{sKsK sN}", COUNT(stalled), COUNT(total), "buckets",
			     shape_new((const int64_t *)s->buckets, STAGE_WAIT_BUCKETS));
}

static PyObject *lease_record(const struct stage_lease_stats *s)
{
	if (!s->age)
		return Py_NewRef(Py_None);
	return Py_BuildValue("{sL sKsKsK sN}", SIGNED(key), COUNT(age), COUNT(group), COUNT(pid),
			     TEXT(host));
}

static PyObject *join_record(const struct stage_join_stats *s)
{
	if (!s->age)
		return Py_NewRef(Py_None);
	return Py_BuildValue("{sL sKsK}", SIGNED(key), COUNT(age), COUNT(missing));
}

static PyObject *map_record(const struct stage_map_stats *s)
{
	return Py_BuildValue(
		"{sNsN sKsKsKsKsK sKsKsKsKsK sKsKsKsKsK sKsKsKsKsK sKsKsKsKsK sNsN sKsK"
		" sKsKsKsKsK sKsKsKsKsK sKsKsK sNsN}",
		TEXT(name), TEXT(device), COUNT(flags), COUNT(state), COUNT(nr_fields),
		COUNT(writers), COUNT(finished_writers), COUNT(handles), COUNT(capacity),
		COUNT(memory_limit), COUNT(keys), COUNT(incomplete_keys), COUNT(leased_keys),
		COUNT(bytes), COUNT(peak_keys), COUNT(peak_bytes), COUNT(overshoots),
		COUNT(parked_puts), COUNT(parked_reads), COUNT(puts), COUNT(gets), COUNT(pops),
		COUNT(leases), COUNT(acks), COUNT(nacks), COUNT(age), COUNT(bytes_put),
		WAITS(put_waits), WAITS(read_waits), COUNT(copy_waits), COUNT(copy_wait_time),
		COUNT(slots), COUNT(delayed_keys), COUNT(dead_keys), COUNT(dead_bytes),
		COUNT(taken), COUNT(dropped), COUNT(dropped_below), COUNT(expired),
		COUNT(overflowed), COUNT(set_aside), COUNT(cleared), COUNT(join_timeouts),
		COUNT(lease_timeouts), LEASE(oldest_lease), JOIN(oldest_incomplete));
}

static PyObject *group_record(const struct stage_group_stats *s)
{
	return Py_BuildValue("{sNsN sKsKsKsKsK sKsKsK}", TEXT(map), TEXT(name), COUNT(group),
			     COUNT(fields), COUNT(incomplete_keys), COUNT(ready_keys),
			     COUNT(leased_keys), COUNT(delayed_keys), COUNT(parked_reads),
			     COUNT(taken));
}

static PyObject *ring_record(const struct stage_ring_stats *s)
{
	return Py_BuildValue("{sKsKsKsKsK sKsKsKsKsK sKsK sN}", COUNT(id), COUNT(pid),
			     COUNT(entries), COUNT(sq_depth), COUNT(cq_depth), COUNT(parked),
			     COUNT(submitted), COUNT(completed), COUNT(errors), COUNT(sleeps),
			     COUNT(wakeups), COUNT(doorbells), TEXT(host));
}

static PyObject *pool_record(const struct stage_pool_stats *s)
{
	return Py_BuildValue("{sN sKsKsKsKsK sKsKsKsKsK sKsKsK}", TEXT(device), COUNT(id),
			     COUNT(limit), COUNT(in_use), COUNT(cached), COUNT(peak),
			     COUNT(resident), COUNT(buffers), COUNT(refusals), COUNT(pinned),
			     COUNT(pin_failures), COUNT(copied), COUNT(bounced), COUNT(parked));
}

static PyObject *quota_record(const struct stage_quota_stats *s)
{
	return Py_BuildValue("{sN sKsKsK}", TEXT(container), COUNT(limit), COUNT(in_use),
			     COUNT(refusals));
}

static PyObject *holder_record(const struct stage_holder_stats *s)
{
	return Py_BuildValue("{sN sKsKsK sN}", TEXT(map), COUNT(pool), COUNT(pid), COUNT(bytes),
			     TEXT(host));
}

static PyObject *wait_record(const struct stage_wait_stats *s)
{
	return Py_BuildValue("{sN sL sKsKsKsKsK sKsKsKsKsK sN sKsK sN}", TEXT(map), SIGNED(key),
			     COUNT(ring), COUNT(pid), COUNT(opcode), COUNT(reason), COUNT(flags),
			     COUNT(fields), COUNT(missing), COUNT(bytes), COUNT(age),
			     COUNT(time_left), TEXT(host), COUNT(group), COUNT(min_count),
			     LEASE(lease));
}

static PyObject *device_record(const struct stage_device_stats *s)
{
	stage_device_text uuid;

	stage_device_uuid_print(s->uuid, uuid);
	return Py_BuildValue("{sN sLsLsL sK sz sN}", TEXT(name), SIGNED(priority),
			     SIGNED(numa_node), SIGNED(cuda_ordinal), COUNT(memory), "uuid",
			     s->cuda_ordinal < 0 ? NULL : uuid, TEXT(endpoint));
}

static PyObject *server_record(const struct stage_server_stats *s)
{
	return Py_BuildValue("{sN ss sKsKsKsKsK sKsKsKsKsK}", TEXT(endpoint), "io",
			     s->io == STAGE_IO_URING ? "io_uring" : "epoll", COUNT(version),
			     COUNT(features), COUNT(pid), COUNT(clients), COUNT(rings), COUNT(maps),
			     COUNT(uptime), COUNT(sleeps), COUNT(refused), COUNT(evicted));
}

PyObject *context_stats(struct context *context, PyObject *unused)
{
	struct stage_server_stats stats = { .size = sizeof(stats) };
	struct stage_ctx *ctx = context->ctx;
	int ret;

	if (!context_is_open(context))
		return NULL;
	ret = RESTARTING(context, UNLOCKED(context, stage_server_stat(ctx, &stats)));
	return ret ? raise_last(ret) : server_record(&stats);
}

PyObject *handle_stats(struct handle *handle, PyObject *unused)
{
	struct stage_map_stats stats = { .size = sizeof(stats) };
	struct stage_map *map = handle->map;
	int ret;

	if (!handle_is_open(handle))
		return NULL;
	ret = RESTARTING(handle, UNLOCKED_ON(handle, stage_map_stat(map, &stats)));
	return ret ? raise_last(ret) : map_record(&stats);
}

/* Returns None past the last. */
static PyObject *next_record(struct context *context, int kind, uint64_t *cursor)
{
	struct stage_ctx *ctx = context->ctx;
	union record record;
	int ret;

#define NEXT(name)                                                                          \
	(record.name.size = sizeof(record.name),                                            \
	 ret = RESTARTING(context,                                                          \
			  UNLOCKED(context, stage_next_##name(ctx, cursor, &record.name))), \
	 ret > 0 ? name##_record(&record.name) :                                            \
	 ret	 ? raise_last(ret) :                                                        \
		   Py_NewRef(Py_None))

	switch (kind) {
	case STAGE_STAT_RING:
		return NEXT(ring);
	case STAGE_STAT_MAP:
		return NEXT(map);
	case STAGE_STAT_GROUP:
		return NEXT(group);
	case STAGE_STAT_QUOTA:
		return NEXT(quota);
	case STAGE_STAT_POOL:
		return NEXT(pool);
	case STAGE_STAT_HOLDER:
		return NEXT(holder);
	case STAGE_STAT_WAIT:
		return NEXT(wait);
	default:
		return NEXT(device);
	}
}

PyObject *context_records(struct context *context, PyObject *args)
{
	PyObject *list, *record = NULL;
	uint64_t cursor = 0;
	int kind;

	list = PyArg_ParseTuple(args, "i", &kind) ? PyList_New(0) : NULL;
	while (list && record != Py_None) {
		record = context_is_open(context) ? next_record(context, kind, &cursor) : NULL;
		if (!record || (record != Py_None && PyList_Append(list, record)))
			Py_CLEAR(list);
		Py_XDECREF(record);
	}
	return list;
}
