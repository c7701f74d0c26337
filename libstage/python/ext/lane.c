/* Lanes: the rings that calls borrow, and what becomes of each completion on them. */
#include "core.h"

struct lane *lane_borrow(struct context *context)
{
	struct lane *lane = context->spare_lanes;

	if (lane)
		context->spare_lanes = lane->next_spare;
	return lane;
}

static void lane_free(struct lane *lane)
{
	Py_XDECREF(lane->requests);
	free(lane);
}

struct lane *lane_new(struct context *context, unsigned int entries, uint64_t deadline)
{
	struct stage_opts opts = { sizeof(opts), .deadline = deadline == AT_ONCE ? 0 : deadline };
	struct lane *lane = calloc(1, sizeof(*lane));
	struct stage_ctx *ctx = context->ctx;
	int ret;

	if (!lane)
		return (void *)PyErr_NoMemory();
	lane->entries = entries;
	do
		ret = RESTARTING(context, UNLOCKED(context, stage_ring_open(ctx, entries, &opts,
									    &lane->ring)));
	while (ret == -ETIMEDOUT && !deadline && !context->closed);
	if (ret)
		raise_last(ret);
	else
		lane->requests = PyDict_New();
	if (lane->requests && context_is_open(context))
		return lane;
	lane_free(lane);
	return NULL;
}

void lane_release(struct context *context, struct lane *lane)
{
	if (!context->ctx)
		return lane_free(lane);
	lane->next_spare = context->spare_lanes;
	context->spare_lanes = lane;
}

void lane_close(struct context *context, struct lane *lane)
{
	if (context->ctx)
		UNLOCKED(context, (stage_ring_free(lane->ring), 0));
	lane_free(lane);
}

void lanes_forget(struct context *context)
{
	struct lane *lane;

	while ((lane = lane_borrow(context)))
		lane_free(lane);
}

int lane_sleep(struct context *context, struct lane *lane, uint64_t until)
{
	uint64_t end = stage_deadline(SLICE);

	if (until && until < end)
		end = until;
	return UNLOCKED(context, stage_ring_submit_and_wait(lane->ring, 1, end));
}

int lane_give_up(struct lane *lane, uint64_t tag, PyObject *handle)
{
	int ret = stage_ring_give_up(lane->ring, tag, UNWANTED_TAG);
	PyObject *key = PyLong_FromUnsignedLongLong(tag);

	/* A read can still succeed, on an old server or a GPU map. Its handle then returns it. */
	if (!key || PyDict_SetItem(lane->requests, key, handle))
		PyErr_Clear();
	Py_XDECREF(key);
	return ret;
}

/* What a request leaves to be taken: at most one of these. */
struct taken {
	struct stage_tuple *tuple;
	struct stage_map *map;
	struct stage_buf *buf;
};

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
	case STAGE_OP_OPEN:
		return stage_cqe_take_map(ring, cqe, &taken->map);
	case STAGE_OP_ALLOC:
		return stage_cqe_take_buf(ring, cqe, &taken->buf);
	default:
		return stage_cqe_result(ring, cqe);
	}
}

/* Is done with the ring before it makes any object: that can run code that closes the session. */
PyObject *lane_take(struct context *context, struct lane *lane, struct handle *handle, bool raising)
{
	const struct stage_cqe *head = stage_ring_peek_cqe(lane->ring), cqe = *head;
	struct taken taken = {};
	int ret = take(context, lane->ring, head, &taken);
	PyObject *error;

	stage_ring_cqe_seen(lane->ring);
	if (ret < 0) {
		/* A close goes on another ring, and can overtake a request that was queued. */
		if (ret == -EINVAL && handle && (PyObject *)handle != Py_None && handle->closed)
			error = error_new(-EBADF, "the map handle is closed", 0);
		else
			error = error_new(ret, stage_last_error(),
					  ret == -EOWNERDEAD ? cqe.value : 0);
		return raising ? raise_object(error) : error;
	}
	if (taken.tuple)
		return result_new(context, cqe.opcode == STAGE_OP_GET ? NULL : handle, taken.tuple);
	if (taken.map)
		return handle_new(context, taken.map);
	if (taken.buf)
		return buffer_new(context, taken.buf, false, false);
	return PyLong_FromLongLong(cqe.key);
}

void lane_drop(struct context *context, struct lane *lane)
{
	const struct stage_cqe *cqe = stage_ring_peek_cqe(lane->ring);
	PyObject *tag = PyLong_FromUnsignedLongLong(cqe->user_data);
	PyObject *handle = tag ? Py_XNewRef(PyDict_GetItem(lane->requests, tag)) : NULL;

	if (handle)
		PyDict_DelItem(lane->requests, tag);
	/* A Ring that is dropped leaves the arguments of an ack or an open, which has no handle. */
	if (handle && PyTuple_Check(handle)) {
		Py_DECREF(handle);
		handle = Py_NewRef(Py_None);
	}
	/* An outcome that is dropped undoes its request. */
	if (handle && cqe->res >= 0)
		Py_XDECREF(
			lane_take(context, lane, handle == Py_None ? NULL : (void *)handle, false));
	else
		stage_ring_cqe_seen(lane->ring);
	Py_XDECREF(handle);
	Py_XDECREF(tag);
	PyErr_Clear();
}
