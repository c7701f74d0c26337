/*
 * Ring: a call ring on which Python keeps many requests in flight. One thread uses it at a time.
 *
 * Each prep takes a book and a position. A book is a tuple of three dictionaries by position: the
 * tags of the requests that are pending, the outcomes of those that succeeded, and the errors of
 * the rest. They are kept up here, because a signal's handler can raise between a function's return
 * and the assignment of its result.
 */
#include "core.h"

enum {
	PENDING,
	OUTCOMES,
	ERRORS
};
/* The first arguments of every prep. The last may be None. */
enum {
	BOOK,
	POSITION,
	HANDLE
};

/* With no entries, this gives a spare ring or None, and so does not ask the server. */
PyObject *context_ring(struct context *context, PyObject *args)
{
	PyObject *handle = Py_None;
	unsigned long long deadline;
	unsigned int entries;
	struct call_ring *call_ring;
	struct ring *self;

	if (!PyArg_ParseTuple(args, "IK|O", &entries, &deadline, &handle) ||
	    !context_is_open(context))
		return NULL;
	call_ring = entries ? call_ring_new(context, handle == Py_None ? NULL : (void *)handle,
					    entries, deadline) :
			      call_ring_borrow(context);
	if (!call_ring)
		return entries ? NULL : Py_NewRef(Py_None);
	self = (struct ring *)PyType_GenericAlloc(ring_type, 0);
	if (!self) {
		call_ring_close(context, call_ring);
		return NULL;
	}
	self->context = (struct context *)Py_NewRef((PyObject *)context);
	self->call_ring = call_ring;
	return (PyObject *)self;
}

static PyObject *page_of(PyObject *args, int page)
{
	return PyTuple_GetItem(PyTuple_GetItem(args, BOOK), page);
}

/* Returns whether the request is sure to have no effect. Its position stays pending. */
static bool give_up(struct ring *self, PyObject *tag, PyObject *args)
{
	PyObject *handle = PyTuple_GetItem(args, HANDLE);

	return call_ring_give_up(self->call_ring, PyLong_AsUnsignedLongLong(tag), handle) > 0;
}

/* Gives up the puts and reads that an exception left behind. An ack stays queued. */
static void ring_dealloc(struct ring *self)
{
	PyObject *tag, *args, *type, *value, *traceback;
	Py_ssize_t at = 0;

	PyErr_Fetch(&type, &value, &traceback);
	while (self->context->ctx && PyDict_Next(self->call_ring->requests, &at, &tag, &args))
		if (PyTuple_Check(args) && PyTuple_GetItem(args, HANDLE) != Py_None)
			give_up(self, tag, args);
	while (self->context->ctx && stage_ring_peek_cqe(self->call_ring->ring))
		call_ring_drop(self->context, self->call_ring);
	/* Freeing a ring with requests in flight would wait for the server. */
	if (self->context->ctx &&
	    (stage_ring_in_flight(self->call_ring->ring) ||
	     (self->call_ring->entries == SMALL_RING && !self->context->spare_call_rings)))
		call_ring_release(self->context, self->call_ring);
	else
		call_ring_close(self->context, self->call_ring);
	PyErr_Restore(type, value, traceback);
	Py_DECREF((PyObject *)self->context);
	object_free(self);
}

bool ring_enter(struct ring *self, PyObject *args, uint64_t number)
{
	PyObject *tag = PyLong_FromUnsignedLongLong(number);
	bool done = tag && !PyDict_SetItem(self->call_ring->requests, tag, args) &&
		    !PyDict_SetItem(page_of(args, PENDING), PyTuple_GetItem(args, POSITION), tag);

	Py_XDECREF(tag);
	return done;
}

bool book_enter(PyObject *book, PyObject *position, PyObject *outcome)
{
	int page = PyExceptionInstance_Check(outcome) ? ERRORS : OUTCOMES;

	return !PyDict_SetItem(PyTuple_GetItem(book, page), position, outcome);
}

/* Enters a request whose prep returned @ret in its book. False says to try again later. */
static PyObject *queued(struct ring *self, PyObject *args, uint64_t tag, int ret)
{
	if (ret)
		return prep_may_retry(ret) || ret == -EAGAIN ? Py_NewRef(Py_False) :
							       raise_last(ret);
	return ring_enter(self, args, tag) ? Py_NewRef(Py_True) : NULL;
}

static PyObject *ring_put(struct ring *self, PyObject *args)
{
	struct request request = { .tag = ++self->context->last_tag };
	PyObject *unused, *values, *result = NULL;
	struct put_tensors put;

	if (!PyArg_ParseTuple(args, "OOO!OKKOI", &unused, &unused, handle_type, &request.handle,
			      &request.key_object, &request.mask, &request.opts.deadline, &values,
			      &request.opts.flags) ||
	    !request_parse(&request))
		return NULL;
	request.has_waited = request.opts.flags & STAGE_WAIT;
	request.opts.flags &= ~STAGE_WAIT;
	if (put_tensors_parse(&put, self->context, values) && handle_is_open(request.handle))
		result = queued(self, args, request.tag,
				queue_put(self->call_ring->ring, &request, &put));
	put_tensors_release(&put);
	return result;
}

static PyObject *ring_put_batch(struct ring *self, PyObject *args)
{
	struct request request = { .tag = ++self->context->last_tag, .key_object = Py_None };
	PyObject *unused, *keys, *columns, *room;
	unsigned int nr_keys;
	int ret;

	if (!PyArg_ParseTuple(args, "OOO!OIKKO!IO!", &unused, &unused, handle_type, &request.handle,
			      &keys, &nr_keys, &request.mask, &request.opts.deadline, &PyList_Type,
			      &columns, &request.opts.flags, &PyList_Type, &room) ||
	    !request_parse(&request))
		return NULL;
	ret = queue_put_batch(self->call_ring->ring, &request, keys, nr_keys, columns, room);
	return PyErr_Occurred() ? NULL : queued(self, args, request.tag, ret);
}

static PyObject *ring_read(struct ring *self, PyObject *args)
{
	struct request request = { .tag = ++self->context->last_tag };
	PyObject *unused;
	int op;

	if (!PyArg_ParseTuple(args, "OOO!iOO&", &unused, &unused, handle_type, &request.handle, &op,
			      &request.key_object, to_read_params, &request) ||
	    !request_parse(&request) || !handle_is_open(request.handle))
		return NULL;
	return queued(self, args, request.tag, queue_read(self->call_ring->ring, op, &request));
}

static PyObject *ring_end(struct ring *self, PyObject *args)
{
	uint64_t tag = ++self->context->last_tag;
	PyObject *unused, *answer;
	struct handle *handle;
	struct result *result;
	int ending, ret;

	if (!PyArg_ParseTuple(args, "OOOO!i", &unused, &unused, &unused, result_type, &result,
			      &ending))
		return NULL;
	if (!result->handle)
		return Py_NewRef(Py_True);
	handle = handle_reopen(result->handle);
	/* As when there is no room, the caller then has a thread see it through. */
	if (!handle && (ending == END_ACK || ending == END_NACK) &&
	    PyErr_ExceptionMatches(PyExc_TimeoutError)) {
		PyErr_Clear();
		return Py_NewRef(Py_False);
	}
	if (!handle)
		return NULL;
	ret = result_prep_end(result, sqe_begin_on(self->call_ring->ring, handle, tag), handle->map,
			      ending);
	if (!ret)
		stage_ring_submit(self->call_ring->ring);
	answer = queued(self, args, tag, ret);
	/* A handle that was opened for this closes now, and must not overtake the request. */
	if (!ret && handle != result->handle)
		call_ring_sleep(self->context, self->call_ring, moment_end(self->context));
	if (!ret && ending != END_RENEW)
		result_ended(result, ending);
	Py_DECREF((PyObject *)handle);
	return answer;
}

static PyObject *ring_open(struct ring *self, PyObject *args)
{
	struct stage_opts opts = { .size = sizeof(opts) };
	uint64_t tag = ++self->context->last_tag;
	struct description wanted;
	struct stage_sqe *sqe;
	const char *name;
	PyObject *unused;

	if (!PyArg_ParseTuple(args, "OOOsO&IK", &unused, &unused, &unused, &name, to_description,
			      &wanted, &opts.flags, &opts.deadline) ||
	    !context_is_open(self->context))
		return NULL;
	sqe = sqe_begin(self->call_ring->ring, tag);
	return queued(self, args, tag,
		      UNLOCKED(self->context,
			       stage_prep_map_open(sqe, name,
						   wanted.desc.size ? &wanted.desc : NULL, &opts)));
}

static PyObject *ring_alloc(struct ring *self, PyObject *args)
{
	uint64_t tag = ++self->context->last_tag;
	PyObject *unused;
	Py_ssize_t size;

	if (!PyArg_ParseTuple(args, "OOOn", &unused, &unused, &unused, &size) ||
	    !context_is_open(self->context))
		return NULL;
	return queued(self, args, tag,
		      stage_prep_buf_alloc(sqe_begin(self->call_ring->ring, tag), size));
}

/* With a handle, it also starts after that one's posted puts. */
static PyObject *ring_nop(struct ring *self, PyObject *args)
{
	struct stage_ring *ring = self->call_ring->ring;
	uint64_t tag = ++self->context->last_tag;
	PyObject *unused, *handle;

	if (!PyArg_ParseTuple(args, "OOO", &unused, &unused, &handle))
		return NULL;
	if (handle == Py_None ? !context_is_open(self->context) : !handle_is_open((void *)handle))
		return NULL;
	return queued(self, args, tag,
		      stage_prep_nop(handle == Py_None ? sqe_begin(ring, tag) :
							 sqe_begin_on(ring, (void *)handle, tag)));
}

/* The arguments of a request of this ring that somebody still waits for, or NULL. */
static PyObject *find_live(struct ring *self, PyObject *tag)
{
	PyObject *args = self->context->ctx ? PyDict_GetItem(self->call_ring->requests, tag) : NULL;

	return args && PyTuple_Check(args) ? args : NULL;
}

static PyObject *ring_cancel(struct ring *self, PyObject *tag)
{
	if (find_live(self, tag))
		stage_ring_cancel(self->call_ring->ring, PyLong_AsUnsignedLongLong(tag),
				  UNWANTED_TAG);
	return Py_NewRef(Py_None);
}

static PyObject *ring_give_up(struct ring *self, PyObject *tag)
{
	PyObject *args = find_live(self, tag);

	return PyBool_FromLong(args && give_up(self, tag, args));
}

/* Enters the oldest completion in its book, and that in @touched. */
static bool deliver(struct ring *self, const struct stage_cqe *cqe, PyObject *touched)
{
	PyObject *tag = PyLong_FromUnsignedLongLong(cqe->user_data);
	PyObject *args = tag ? Py_XNewRef(find_live(self, tag)) : NULL, *outcome, *position;
	bool done = tag;

	if (args) {
		position = PyTuple_GetItem(args, POSITION);
		PyDict_DelItem(self->call_ring->requests, tag);
		outcome = call_ring_take(self->context, self->call_ring,
					 (void *)PyTuple_GetItem(args, HANDLE), false);
		done = outcome && book_enter(PyTuple_GetItem(args, BOOK), position, outcome) &&
		       !PyDict_DelItem(page_of(args, PENDING), position) &&
		       (touched == Py_None || !PyList_Append(touched, PyTuple_GetItem(args, BOOK)));
		Py_XDECREF(outcome);
	} else if (tag) {
		call_ring_drop(self->context, self->call_ring);
	}
	Py_XDECREF(args);
	Py_XDECREF(tag);
	return done;
}

static PyObject *ring_reap(struct ring *self, PyObject *args)
{
	struct stage_ring *ring = self->call_ring->ring;
	const struct stage_cqe *cqe;
	unsigned long long until;
	PyObject *touched;
	int ret;

	if (!PyArg_ParseTuple(args, "KO", &until, &touched) || !context_is_open(self->context))
		return NULL;
	ret = stage_ring_submit(ring);
	if (until != AT_ONCE && !stage_ring_peek_cqe(ring))
		ret = call_ring_sleep(self->context, self->call_ring, until);
	if (!context_is_open(self->context))
		return NULL;
	if (ret < 0 && ret != -ETIMEDOUT && ret != -EINTR && !stage_ring_peek_cqe(ring))
		return raise_last(ret);

	while ((cqe = stage_ring_peek_cqe(ring)))
		if (!deliver(self, cqe, touched) || !context_is_open(self->context))
			return NULL;
	return Py_NewRef(Py_None);
}

static PyObject *ring_in_flight(struct ring *self, PyObject *unused)
{
	return PyLong_FromLong(self->context->ctx ? stage_ring_in_flight(self->call_ring->ring) :
						    0);
}

static PyObject *ring_room(struct ring *self, PyObject *unused)
{
	long used = self->context->ctx ? stage_ring_in_flight(self->call_ring->ring) : 0;

	return PyLong_FromLong((long)self->call_ring->entries - used);
}

static PyObject *ring_arm(struct ring *self, PyObject *unused)
{
	return context_is_open(self->context) ?
		       int_or_raise(stage_ring_arm(self->call_ring->ring)) :
		       NULL;
}

static PyObject *ring_fileno(struct ring *self, PyObject *unused)
{
	return context_is_open(self->context) ? int_or_raise(stage_ring_fd(self->call_ring->ring)) :
						NULL;
}

static PyMethodDef methods[] = {
	{ "put", (PyCFunction)ring_put, METH_VARARGS },
	{ "put_many", (PyCFunction)ring_put_many, METH_VARARGS },
	{ "put_batch", (PyCFunction)ring_put_batch, METH_VARARGS },
	{ "read", (PyCFunction)ring_read, METH_VARARGS },
	{ "read_many", (PyCFunction)ring_read_many, METH_VARARGS },
	{ "end", (PyCFunction)ring_end, METH_VARARGS },
	{ "open", (PyCFunction)ring_open, METH_VARARGS },
	{ "alloc", (PyCFunction)ring_alloc, METH_VARARGS },
	{ "nop", (PyCFunction)ring_nop, METH_VARARGS },
	{ "cancel", (PyCFunction)ring_cancel, METH_O },
	{ "give_up", (PyCFunction)ring_give_up, METH_O },
	{ "reap", (PyCFunction)ring_reap, METH_VARARGS },
	{ "in_flight", (PyCFunction)ring_in_flight, METH_NOARGS },
	{ "room", (PyCFunction)ring_room, METH_NOARGS },
	{ "arm", (PyCFunction)ring_arm, METH_NOARGS },
	{ "fileno", (PyCFunction)ring_fileno, METH_NOARGS },
	{},
};

static PyType_Slot slots[] = {
	{ Py_tp_dealloc, ring_dealloc },
	{ Py_tp_methods, methods },
	{},
};

PyType_Spec ring_spec = {
	"libstage._core.Ring",
	sizeof(struct ring),
	0,
	Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
	slots,
};
