/* Ring: a struct stage_ring, on which every put and read runs. One thread uses it at a time. */
#include "core.h"

struct ring {
	PyObject ob_base;
	struct context *context;
	struct stage_ring *ring;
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

int to_read_params(PyObject *params, void *out)
{
	struct request *request = out;

	if (PyTuple_Size(params) != 4)
		return !!PyErr_Format(PyExc_TypeError, "a read has four parameters");
	request->mask = PyLong_AsUnsignedLongLong(PyTuple_GetItem(params, 0));
	request->opts.deadline = PyLong_AsUnsignedLongLong(PyTuple_GetItem(params, 1));
	request->opts.flags = PyLong_AsUnsignedLong(PyTuple_GetItem(params, 2));
	request->opts.max_bytes = PyLong_AsUnsignedLongLong(PyTuple_GetItem(params, 3));
	return !PyErr_Occurred();
}

bool request_parse(struct request *request)
{
	int overflow = 0;

	request->opts.size = sizeof(request->opts);
	for (uint64_t rest = request->mask; rest; rest &= rest - 1)
		request->fields[request->opts.nr_fields++] = __builtin_ctzll(rest);
	request->opts.fields = request->mask ? request->fields : NULL;
	if (request->key_object != Py_None)
		request->key = PyLong_AsLongLongAndOverflow(request->key_object, &overflow);
	if (overflow)
		raise_error(-EINVAL, "the key does not fit in 64 bits with a sign");
	return !PyErr_Occurred();
}

static bool can_prep(const struct ring *self, const struct request *request)
{
	return context_is_open(self->context) && handle_is_open(request->handle);
}

static struct stage_sqe *begin(struct stage_ring *ring, uint64_t tag)
{
	struct stage_sqe *sqe = stage_ring_get_sqe(ring);

	if (sqe)
		sqe->user_data = tag;
	return sqe;
}

/* False says that the ring has no room until something completes. */
static PyObject *queued(int ret)
{
	if (ret && ret != -EBUSY && ret != -ENOBUFS)
		return raise_last(ret);
	return PyBool_FromLong(!ret);
}

int queue_put(struct stage_ring *ring, struct stage_map *map, const struct request *request,
	      const struct put_tensors *put)
{
	struct stage_sqe *sqe = begin(ring, request->tag);
	int ret;

	if (request->key_object == Py_None)
		ret = stage_prep_append(sqe, map, put->tensors, put->nr, &request->opts);
	else
		ret = stage_prep_put(sqe, map, request->key, put->tensors, put->nr, &request->opts);
	/* Submit now, since the batch's next put may be slow to come. A failure shows in the reap.
	 */
	if (!ret)
		stage_ring_submit(ring);
	return ret;
}

static PyObject *ring_put(struct ring *self, PyObject *args)
{
	struct request request = {};
	PyObject *values, *result = NULL;
	struct put_tensors put;

	if (!PyArg_ParseTuple(args, "KO!OKKO", &request.tag, handle_type, &request.handle,
			      &request.key_object, &request.mask, &request.opts.deadline,
			      &values) ||
	    !request_parse(&request))
		return NULL;
	if (put_tensors_parse(&put, self->context, values) && can_prep(self, &request)) {
		struct stage_map *map = request.handle->map;

		result = queued(put.slow ? UNLOCKED_ON(request.handle,
						       queue_put(self->ring, map, &request, &put)) :
					   queue_put(self->ring, map, &request, &put));
	}
	put_tensors_release(&put);
	return result;
}

static int put_blocking(struct stage_map *map, struct request *request,
			const struct put_tensors *put)
{
	if (request->key_object == Py_None)
		return stage_append(map, put->tensors, put->nr, &request->opts, &request->key);
	return stage_put(map, request->key, put->tensors, put->nr, &request->opts);
}

/* Makes a blocking call, because a request on a ring cannot wait for memory to copy into. */
PyObject *handle_put_waiting_for_memory(struct handle *handle, PyObject *args)
{
	struct request request = { .opts.flags = STAGE_WAIT };
	PyObject *values, *result = NULL;
	struct put_tensors put;

	if (!PyArg_ParseTuple(args, "OKKO", &request.key_object, &request.mask,
			      &request.opts.deadline, &values) ||
	    !request_parse(&request))
		return NULL;
	if (put_tensors_parse(&put, handle->context, values) && handle_is_open(handle)) {
		struct stage_map *map = handle->map;
		int ret = UNLOCKED_ON(handle, put_blocking(map, &request, &put));

		result = ret ? raise_last(ret) : PyLong_FromLongLong(request.key);
	}
	put_tensors_release(&put);
	return result;
}

int queue_read(struct stage_ring *ring, struct stage_map *map, int op,
	       const struct request *request)
{
	const struct stage_opts *opts = &request->opts;
	struct stage_sqe *sqe = begin(ring, request->tag);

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
	struct stage_map *map;
	int op;

	if (!PyArg_ParseTuple(args, "KO!iOO&", &request.tag, handle_type, &request.handle, &op,
			      &request.key_object, to_read_params, &request) ||
	    !request_parse(&request) || !can_prep(self, &request))
		return NULL;
	map = request.handle->map;
	if (!request.handle->on_gpu)
		return queued(queue_read(self->ring, map, op, &request));
	/* This may initialise CUDA. */
	request.opts.flags |= STAGE_IMPORT_FIRST;
	return queued(UNLOCKED_ON(request.handle, queue_read(self->ring, map, op, &request)));
}

static PyObject *ring_end_lease(struct ring *self, PyObject *args)
{
	struct request request = {};
	unsigned long long token;
	struct stage_sqe *sqe;
	int ack;

	if (!PyArg_ParseTuple(args, "KO!Kp", &request.tag, handle_type, &request.handle, &token,
			      &ack) ||
	    !can_prep(self, &request))
		return NULL;
	sqe = begin(self->ring, request.tag);
	return queued((ack ? stage_prep_ack : stage_prep_nack)(sqe, request.handle->map, token));
}

static PyObject *ring_open(struct ring *self, PyObject *args)
{
	struct stage_opts opts = { .size = sizeof(opts) };
	struct description wanted;
	unsigned long long tag;
	const char *name;

	if (!PyArg_ParseTuple(args, "KsO&IK", &tag, &name, to_description, &wanted, &opts.flags,
			      &opts.deadline) ||
	    !context_is_open(self->context))
		return NULL;
	return queued(UNLOCKED(self->context,
			       stage_prep_map_open(begin(self->ring, tag), name,
						   wanted.desc.size ? &wanted.desc : NULL, &opts)));
}

static PyObject *ring_cancel(struct ring *self, PyObject *tag)
{
	uint64_t target = tag == Py_None ? 0 : PyLong_AsUnsignedLongLong(tag);

	if (PyErr_Occurred() || !context_is_open(self->context))
		return NULL;
	return queued(tag == Py_None ? stage_ring_cancel_all(self->ring, CANCEL_TAG) :
				       stage_ring_cancel(self->ring, target, CANCEL_TAG));
}

/* What a request leaves to be taken: at most one of these. */
struct taken {
	struct stage_tuple *tuple;
	struct stage_map *map;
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
	default:
		return stage_cqe_result(ring, cqe);
	}
}

/* Is done with the ring before it makes any object: that can run code that closes the session. */
PyObject *take_outcome(struct context *context, struct stage_ring *ring,
		       const struct stage_cqe *head, bool raising)
{
	const struct stage_cqe cqe = *head;
	struct taken taken = {};
	int ret = take(context, ring, head, &taken);
	PyObject *outcome;

	stage_ring_cqe_seen(ring);
	if (ret < 0) {
		outcome = error_new(ret, stage_last_error(), ret == -EOWNERDEAD ? cqe.value : 0);
		return raising ? raise_object(outcome) : outcome;
	}
	if (taken.map)
		return handle_new(context, taken.map);
	if (!taken.tuple)
		return PyLong_FromLongLong(cqe.key);
	outcome = tuple_to_python(context, taken.tuple);
	stage_tuple_release(taken.tuple);
	return outcome;
}

static bool deliver(struct ring *self, const struct stage_cqe *cqe, PyObject *outcomes,
		    bool raising)
{
	PyObject *tag = PyLong_FromUnsignedLongLong(cqe->user_data);
	PyObject *outcome = tag ? take_outcome(self->context, self->ring, cqe, raising) : NULL;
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
	int wait, raising, ret;

	if (!PyArg_ParseTuple(args, "O!pp", &PyDict_Type, &outcomes, &wait, &raising) ||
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
		else if (!deliver(self, cqe, outcomes, raising) || !context_is_open(self->context))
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
	{ "end_lease", (PyCFunction)ring_end_lease, METH_VARARGS },
	{ "open", (PyCFunction)ring_open, METH_VARARGS },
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
