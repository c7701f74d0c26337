/* Call rings: the rings that calls borrow, and what becomes of each completion on them. */
#include "core.h"

struct call_ring *call_ring_borrow(struct context *context)
{
	struct call_ring *call_ring = context->spare_call_rings;

	if (call_ring)
		context->spare_call_rings = call_ring->next_spare;
	return call_ring;
}

static void call_ring_free(struct call_ring *call_ring)
{
	if (call_ring->pprev)
		*call_ring->pprev = call_ring->next;
	if (call_ring->next)
		call_ring->next->pprev = call_ring->pprev;
	Py_XDECREF(call_ring->requests);
	free(call_ring);
}

struct call_ring *call_ring_new(struct context *context, const struct handle *handle,
				unsigned int entries, uint64_t deadline)
{
	struct stage_opts opts = { sizeof(opts), .deadline = deadline == AT_ONCE ? 0 : deadline };
	struct call_ring *call_ring = calloc(1, sizeof(*call_ring));
	const struct watch watch = { context, handle };
	struct stage_ctx *ctx = context->ctx;
	int ret;

	if (!call_ring)
		return (void *)PyErr_NoMemory();
	call_ring->entries = entries;
	do
		ret = WATCHED(watch, UNLOCKED(context, stage_ring_new_opts(ctx, entries, &opts,
									   &call_ring->ring)));
	while (ret == -ETIMEDOUT && !deadline && !context->closed);
	if (ret)
		raise_last(ret);
	else
		call_ring->requests = PyDict_New();
	if (!call_ring->requests || !context_is_open(context)) {
		call_ring_free(call_ring);
		return NULL;
	}
	call_ring->pprev = &context->call_rings;
	call_ring->next = context->call_rings;
	if (call_ring->next)
		call_ring->next->pprev = &call_ring->next;
	context->call_rings = call_ring;
	return call_ring;
}

void call_ring_release(struct context *context, struct call_ring *call_ring)
{
	if (!context->ctx)
		return call_ring_free(call_ring);
	call_ring->next_spare = context->spare_call_rings;
	context->spare_call_rings = call_ring;
}

void call_ring_close(struct context *context, struct call_ring *call_ring)
{
	if (context->ctx)
		UNLOCKED(context, (stage_ring_free(call_ring->ring), 0));
	call_ring_free(call_ring);
}

void call_rings_forget(struct context *context)
{
	struct call_ring *call_ring;

	while ((call_ring = call_ring_borrow(context)))
		call_ring_free(call_ring);
}

int call_ring_sleep(struct context *context, struct call_ring *call_ring, uint64_t until)
{
	uint64_t end = stage_deadline(SLICE);

	if (until && until < end)
		end = until;
	return UNLOCKED(context, stage_ring_submit_and_wait(call_ring->ring, 1, end));
}

int call_ring_give_up(struct call_ring *call_ring, uint64_t tag, PyObject *handle)
{
	int ret = stage_ring_give_up(call_ring->ring, tag, UNWANTED_TAG);
	PyObject *key = PyLong_FromUnsignedLongLong(tag);

	/* A read can still succeed, on an old server or a GPU map. Its handle then returns it. */
	if (!key || PyDict_SetItem(call_ring->requests, key, handle))
		PyErr_Clear();
	Py_XDECREF(key);
	return ret;
}

/* What a request leaves to be taken: at most one of these. */
struct taken {
	struct stage_tuple *tuple;
	struct stage_batch *batch;
	struct stage_map *map;
	struct stage_buf *buf;
	int64_t *keys; /* that the map picked for a batch */
};

static int take_keys(struct stage_ring *ring, const struct stage_cqe *cqe, struct taken *taken)
{
	int ret = stage_cqe_result(ring, cqe);
	int64_t *keys;

	if (ret < 0 || !cqe->arg_len)
		return ret;
	keys = calloc(cqe->value, sizeof(*keys));
	ret = keys ? stage_cqe_copy_keys(ring, cqe, keys) : -ENOMEM;
	if (ret)
		free(keys);
	else
		taken->keys = keys;
	return ret;
}

static int take(struct context *context, struct stage_ring *ring, const struct stage_cqe *cqe,
		struct taken *taken)
{
	switch (cqe->opcode) {
	case STAGE_OP_GET:
	case STAGE_OP_POP:
	case STAGE_OP_LEASE:
		/* This maps device memory, which is slow. */
		if (cqe->res == -EREMOTE)
			return UNLOCKED(context, stage_cqe_take(ring, cqe, &taken->tuple));
		return stage_cqe_take(ring, cqe, &taken->tuple);
	case STAGE_OP_POP_BATCH:
	case STAGE_OP_LEASE_BATCH:
		/* This may copy columns together. */
		return UNLOCKED(context, stage_cqe_take_batch(ring, cqe, &taken->batch));
	case STAGE_OP_PUT_BATCH:
		return take_keys(ring, cqe, taken);
	case STAGE_OP_OPEN:
		return stage_cqe_take_map(ring, cqe, &taken->map);
	case STAGE_OP_ALLOC:
		return stage_cqe_take_buf(ring, cqe, &taken->buf);
	default:
		return stage_cqe_result(ring, cqe);
	}
}

static bool set_stored(PyObject *error, uint64_t rows)
{
	PyObject *stored = PyLong_FromUnsignedLongLong(rows);
	bool done = stored && !PyObject_SetAttrString(error, "stored", stored);

	Py_XDECREF(stored);
	return done;
}

/* Is done with the ring before it makes any object: that can run code that closes the session. */
PyObject *call_ring_take(struct context *context, struct call_ring *call_ring,
			 struct handle *handle, bool raising)
{
	const struct stage_cqe *head = stage_ring_peek_cqe(call_ring->ring), cqe = *head;
	struct taken taken = {};
	int ret = take(context, call_ring->ring, head, &taken);
	bool reads_batch = cqe.opcode == STAGE_OP_POP_BATCH || cqe.opcode == STAGE_OP_LEASE_BATCH;
	PyObject *error;

	/* A batch that cannot be taken goes back, and its completion comes again as cancelled. */
	if (ret < 0 && cqe.res >= 0 && reads_batch)
		stage_ring_give_up(call_ring->ring, cqe.user_data, UNWANTED_TAG);
	else
		stage_ring_cqe_seen(call_ring->ring);
	if (reads_batch && cqe.res == -EOVERFLOW)
		return Py_BuildValue("IN", (uint32_t)cqe.value,
				     PyBool_FromLong(!!(cqe.value & STAGE_COUNT_ENDED)));
	if (ret < 0) {
		/* A close goes on another ring, and can overtake a request that was queued. */
		if (ret == -EINVAL && handle && (PyObject *)handle != Py_None &&
		    handle->whole->closed)
			error = error_new(-EBADF, "the map handle is closed", 0);
		else
			error = error_new(ret, stage_last_error(),
					  ret == -EOWNERDEAD ? cqe.value : 0);
		if (error && cqe.opcode == STAGE_OP_PUT_BATCH && !set_stored(error, cqe.value))
			Py_CLEAR(error);
		return raising ? raise_object(error) : error;
	}
	if (taken.tuple)
		return result_of_read(context, handle, cqe.opcode != STAGE_OP_GET, taken.tuple);
	if (taken.batch)
		return result_of_batch(handle, taken.batch);
	if (taken.keys) {
		PyObject *keys = integers_new(taken.keys, (int64_t)cqe.value);

		free(taken.keys);
		return keys;
	}
	if (taken.map)
		return handle_new(context, taken.map);
	if (taken.buf)
		return buffer_new(context, taken.buf, false, false);
	return PyLong_FromLongLong(cqe.key);
}

void call_ring_drop(struct context *context, struct call_ring *call_ring)
{
	const struct stage_cqe *cqe = stage_ring_peek_cqe(call_ring->ring);
	PyObject *tag = PyLong_FromUnsignedLongLong(cqe->user_data);
	PyObject *handle = tag ? Py_XNewRef(PyDict_GetItem(call_ring->requests, tag)) : NULL;

	if (handle)
		PyDict_DelItem(call_ring->requests, tag);
	/* A Ring that is dropped leaves the arguments of an ack or an open, which has no handle. */
	if (handle && PyTuple_Check(handle)) {
		Py_DECREF(handle);
		handle = Py_NewRef(Py_None);
	}
	/* An outcome that is dropped undoes its request. */
	if (handle && cqe->res >= 0)
		Py_XDECREF(call_ring_take(context, call_ring,
					  handle == Py_None ? NULL : (void *)handle, false));
	else
		stage_ring_cqe_seen(call_ring->ring);
	Py_XDECREF(handle);
	Py_XDECREF(tag);
	PyErr_Clear();
}
