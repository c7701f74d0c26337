/*
 * Direct calls: a whole put or read in C, at a third of the cost of one that Python drives on a
 * Ring. They return None for anything unusual, and while the context's ring for them is in use.
 */
#include "core.h"

static bool can_run(const struct handle *handle)
{
	return !handle->context->direct.handle && !handle->closing && handle->map &&
	       handle->context->ctx;
}

static bool enter(struct handle *handle)
{
	struct direct_call *direct = &handle->context->direct;
	struct stage_ctx *ctx = handle->context->ctx;
	int ret = 0;

	direct->handle = handle;
	direct->thread = PyThread_get_thread_ident();
	if (!direct->ring)
		ret = UNLOCKED(handle->context, stage_ring_new(ctx, 4, &direct->ring));
	if (ret)
		raise_last(ret);
	return !ret && handle_is_open(handle);
}

static void leave(struct handle *handle)
{
	handle->context->direct.handle = NULL;
	if (handle->close_is_due)
		handle_shut(handle);
}

bool direct_call_wait(struct context *context, const struct handle *handle)
{
	const struct direct_call *direct = &context->direct;

	while (direct->handle && (!handle || direct->handle == handle)) {
		if (direct->thread == PyThread_get_thread_ident())
			return false;
		sleep_briefly();
	}
	return true;
}

/* The exception of a signal's handler, kept aside while the request is withdrawn. */
struct interruption {
	PyObject *type, *value, *traceback;
};

/* Returns the completion, or NULL having raised. The request may win the race with its cancel. */
static const struct stage_cqe *await(struct handle *handle, struct interruption *interruption)
{
	struct context *context = handle->context;
	struct stage_ring *ring = context->direct.ring;
	const struct stage_cqe *cqe;
	bool cancelled = false;

	stage_ring_submit(ring);
	while (!(cqe = stage_ring_peek_cqe(ring)) || cqe->user_data == CANCEL_TAG) {
		int ret;

		if (cqe) {
			stage_ring_cqe_seen(ring);
			continue;
		}
		ret = UNLOCKED(context, stage_ring_submit_and_wait(ring, 1, stage_deadline(SLICE)));
		if (ret == -ECONNRESET)
			return (void *)raise_last(ret);
		if (ret < 0 && !interruption->type && PyErr_CheckSignals())
			PyErr_Fetch(&interruption->type, &interruption->value,
				    &interruption->traceback);
		if (!context_is_open(context))
			return NULL;
		if (ret < 0 && !cancelled && (interruption->type || handle->closing))
			cancelled = !stage_ring_cancel_all(ring, CANCEL_TAG);
	}
	return cqe;
}

/* Finishes a request whose prep returned @ret. A read's outcome goes to @outcomes too. */
static PyObject *finish(struct handle *handle, int ret, PyObject *outcomes)
{
	struct interruption interruption = {};
	struct context *context = handle->context;
	const struct stage_cqe *cqe;
	PyObject *outcome, *tag;

	if (ret || !context_is_open(context))
		return ret ? raise_last(ret) : NULL;
	cqe = await(handle, &interruption);
	outcome = cqe ? take_outcome(context, context->direct.ring, cqe, true) : NULL;
	if (outcome && outcomes) {
		tag = PyLong_FromLong(0);
		if (PyDict_SetItem(outcomes, tag, outcome))
			Py_CLEAR(outcome);
		Py_DECREF(tag);
	}
	if (!interruption.type)
		return outcome;
	Py_XDECREF(outcome);
	PyErr_Restore(interruption.type, interruption.value, interruption.traceback);
	return NULL;
}

PyObject *handle_put(struct handle *handle, PyObject *const *args, Py_ssize_t nr)
{
	struct request request = { .handle = handle };
	struct stage_map *map = handle->map;
	struct put_tensors put;
	PyObject *key = NULL;

	if (nr != 3)
		return PyErr_Format(PyExc_TypeError, "put takes a key, values and a deadline");
	request.key_object = args[0];
	request.opts.deadline = PyLong_AsUnsignedLongLong(args[2]);
	if (!request_parse(&request))
		return NULL;
	if (!can_run(handle))
		return Py_NewRef(Py_None);
	if (!put_tensors_of_arrays(&put, handle, args[1])) {
		put_tensors_release(&put);
		return Py_NewRef(Py_None);
	}
	if (enter(handle)) {
		struct stage_ring *ring = handle->context->direct.ring;

		key = finish(handle,
			     put.slow ? UNLOCKED_ON(handle, queue_put(ring, map, &request, &put)) :
					queue_put(ring, map, &request, &put),
			     NULL);
	}
	leave(handle);
	put_tensors_release(&put);
	return key;
}

PyObject *handle_read(struct handle *handle, PyObject *const *args, Py_ssize_t nr)
{
	struct request request = { .handle = handle };
	PyObject *result = NULL;
	int op;

	if (nr != 4)
		return PyErr_Format(PyExc_TypeError,
				    "read takes an op, a key, params and outcomes");
	op = PyLong_AsLong(args[0]);
	request.key_object = args[1];
	if (!to_read_params(args[2], &request) || !request_parse(&request))
		return NULL;
	/* A read of device memory may have to be made twice. */
	if (handle->on_gpu || !can_run(handle))
		return Py_NewRef(Py_None);
	if (enter(handle))
		result = finish(handle,
				queue_read(handle->context->direct.ring, handle->map, op, &request),
				args[3]);
	leave(handle);
	return result;
}
