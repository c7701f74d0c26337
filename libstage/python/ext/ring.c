/* Ring: a struct stage_ring, on which every put and read runs. One thread uses it at a time. */
#include "core.h"

/* A signal that another thread took does not end a sleep, so Python gets to look this often. */
#define SLICE (100 * STAGE_MSEC)
/* The user_data of cancels, whose completions nobody needs. */
#define CANCEL_TAG UINT64_MAX

struct ring {
	PyObject ob_base;
	struct context *context;
	struct stage_ring *ring;
};

/* What puts and reads have in common. */
struct request {
	unsigned long long tag, mask;
	struct handle *handle;
	PyObject *key_object;
	int64_t key;
	struct stage_opts opts;
	int fields[STAGE_MAX_FIELDS];
};

static PyObject *ring_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
	struct context *context;
	struct stage_ctx *ctx;
	unsigned int entries;
	struct ring *self;
	int ret;

	if (!PyArg_ParseTuple(args, "O!I", context_type, &context, &entries) ||
	    !context_is_open(context))
		return NULL;
	self = (struct ring *)PyType_GenericAlloc(type, 0);
	if (!self)
		return NULL;
	self->context = (struct context *)Py_NewRef((PyObject *)context);
	ctx = context->ctx;
	ret = UNLOCKED(context, stage_ring_new(ctx, entries, &self->ring));
	if (ret) {
		raise_last(ret);
		Py_CLEAR(self);
	}
	return (PyObject *)self;
}

static void ring_dealloc(struct ring *self)
{
	if (self->context->ctx)
		UNLOCKED(self->context, (stage_ring_free(self->ring), 0));
	Py_DECREF((PyObject *)self->context);
	object_free(self);
}

static bool request_settle(struct request *request)
{
	request->opts.size = sizeof(request->opts);
	for (uint64_t rest = request->mask; rest; rest &= rest - 1)
		request->fields[request->opts.nr_fields++] = __builtin_ctzll(rest);
	request->opts.fields = request->mask ? request->fields : NULL;
	if (request->key_object != Py_None)
		request->key = PyLong_AsLongLong(request->key_object);
	return !PyErr_Occurred();
}

static bool can_prep(const struct ring *self, const struct request *request)
{
	return context_is_open(self->context) && handle_is_open(request->handle);
}

static struct stage_sqe *begin(struct ring *self, const struct request *request)
{
	struct stage_sqe *sqe = stage_ring_get_sqe(self->ring);

	if (sqe)
		sqe->user_data = request->tag;
	return sqe;
}

/* False says that the ring has no room until something completes. */
static PyObject *queued(int ret)
{
	if (ret && ret != -EBUSY && ret != -ENOBUFS)
		return raise_last(ret);
	return PyBool_FromLong(!ret);
}

static int prep_put(struct ring *self, struct stage_map *map, const struct request *request,
		    const struct put_tensors *put)
{
	struct stage_sqe *sqe = begin(self, request);

	if (request->key_object == Py_None)
		return stage_prep_append(sqe, map, put->tensors, put->nr, &request->opts);
	return stage_prep_put(sqe, map, request->key, put->tensors, put->nr, &request->opts);
}

static PyObject *ring_put(struct ring *self, PyObject *args)
{
	struct request request = {};
	PyObject *values, *result = NULL;
	struct put_tensors put;

	if (!PyArg_ParseTuple(args, "KO!OKKO", &request.tag, handle_type, &request.handle,
			      &request.key_object, &request.mask, &request.opts.deadline,
			      &values) ||
	    !request_settle(&request))
		return NULL;
	if (put_tensors_parse(&put, self->context, values) && can_prep(self, &request)) {
		struct stage_map *map = request.handle->map;

		result = queued(put.slow ? UNLOCKED_ON(request.handle,
						       prep_put(self, map, &request, &put)) :
					   prep_put(self, map, &request, &put));
	}
	put_tensors_release(&put);
	return result;
}

static int prep_read(struct ring *self, int op, const struct request *request)
{
	const struct stage_opts *opts = &request->opts;
	struct stage_map *map = request->handle->map;
	struct stage_sqe *sqe = begin(self, request);

	if (request->key_object == Py_None)
		return op == STAGE_OP_LEASE ? stage_prep_leaseitem(sqe, map, opts) :
					      stage_prep_popitem(sqe, map, opts);
	if (op == STAGE_OP_LEASE)
		return stage_prep_lease(sqe, map, request->key, opts);
	return op == STAGE_OP_GET ? stage_prep_get(sqe, map, request->key, opts) :
				    stage_prep_pop(sqe, map, request->key, opts);
}

static PyObject *ring_read(struct ring *self, PyObject *args)
{
	struct request request = {};
	int op;

	if (!PyArg_ParseTuple(args, "KO!OKKiI", &request.tag, handle_type, &request.handle,
			      &request.key_object, &request.mask, &request.opts.deadline, &op,
			      &request.opts.flags) ||
	    !request_settle(&request) || !can_prep(self, &request))
		return NULL;
	return queued(prep_read(self, op, &request));
}

static PyObject *ring_cancel(struct ring *self, PyObject *tag)
{
	uint64_t target = tag == Py_None ? 0 : PyLong_AsUnsignedLongLong(tag);

	if (PyErr_Occurred() || !context_is_open(self->context))
		return NULL;
	return queued(tag == Py_None ? stage_ring_cancel_all(self->ring, CANCEL_TAG) :
				       stage_ring_cancel(self->ring, target, CANCEL_TAG));
}

/* Is done with the ring before it makes any object: that can run code that closes the session. */
static PyObject *take_outcome(struct ring *self, const struct stage_cqe *head)
{
	int ret = stage_cqe_result(self->ring, head);
	const struct stage_cqe cqe = *head;
	struct stage_tuple *tuple = NULL;
	PyObject *outcome;

	if (ret >= 0 && cqe.opcode != STAGE_OP_PUT)
		ret = stage_cqe_take(self->ring, head, &tuple);
	stage_ring_cqe_seen(self->ring);
	if (ret < 0)
		return error_new(ret, stage_last_error(), ret == -EOWNERDEAD ? cqe.value : 0);
	if (!tuple)
		return PyLong_FromLongLong(cqe.key);
	outcome = tuple_to_python(self->context, tuple);
	stage_tuple_release(tuple);
	return outcome;
}

static bool deliver(struct ring *self, const struct stage_cqe *cqe, PyObject *outcomes)
{
	PyObject *tag = PyLong_FromUnsignedLongLong(cqe->user_data);
	PyObject *outcome = tag ? take_outcome(self, cqe) : NULL;
	bool done = outcome && !PyDict_SetItem(outcomes, tag, outcome);

	Py_XDECREF(tag);
	Py_XDECREF(outcome);
	return done;
}

/*
 * Fills the caller's dictionary, because a signal's handler can raise between a function's return
 * and the assignment of its result.
 */
static PyObject *ring_reap(struct ring *self, PyObject *args)
{
	struct stage_ring *ring = self->ring;
	const struct stage_cqe *cqe;
	PyObject *outcomes;
	int wait, ret;

	if (!PyArg_ParseTuple(args, "O!p", &PyDict_Type, &outcomes, &wait) ||
	    !context_is_open(self->context))
		return NULL;
	ret = stage_ring_submit(ring);
	if (wait && !stage_ring_peek_cqe(ring))
		ret = UNLOCKED(self->context,
			       stage_ring_submit_and_wait(ring, 1, stage_deadline(SLICE)));
	if (!context_is_open(self->context))
		return NULL;
	if (ret < 0 && ret != -ETIMEDOUT && ret != -EINTR && !stage_ring_peek_cqe(ring))
		return raise_last(ret);

	while ((cqe = stage_ring_peek_cqe(ring))) {
		if (cqe->user_data == CANCEL_TAG)
			stage_ring_cqe_seen(ring);
		else if (!deliver(self, cqe, outcomes) || !context_is_open(self->context))
			return NULL;
	}
	return PyLong_FromLong(stage_ring_in_flight(ring));
}

static PyObject *ring_arm(struct ring *self, PyObject *unused)
{
	return context_is_open(self->context) ? int_or_raise(stage_ring_arm(self->ring)) : NULL;
}

static PyObject *ring_fileno(struct ring *self, PyObject *unused)
{
	return context_is_open(self->context) ? int_or_raise(stage_ring_fd(self->ring)) : NULL;
}

static PyMethodDef methods[] = {
	{ "put", (PyCFunction)ring_put, METH_VARARGS },
	{ "read", (PyCFunction)ring_read, METH_VARARGS },
	{ "cancel", (PyCFunction)ring_cancel, METH_O },
	{ "reap", (PyCFunction)ring_reap, METH_VARARGS },
	{ "arm", (PyCFunction)ring_arm, METH_NOARGS },
	{ "fileno", (PyCFunction)ring_fileno, METH_NOARGS },
	{},
};

static PyType_Slot slots[] = {
	{ Py_tp_new, ring_new },
	{ Py_tp_dealloc, ring_dealloc },
	{ Py_tp_methods, methods },
	{},
};

PyType_Spec ring_spec = {
	"libstage._core.Ring", sizeof(struct ring), 0, Py_TPFLAGS_DEFAULT, slots,
};
