/* Context: a struct stage_ctx. */
#include "core.h"

bool context_is_open(const struct context *context)
{
	if (context->closed)
		raise_closed("session");
	return !context->closed;
}

uint64_t give_up_time(const struct context *context, uint64_t deadline)
{
	struct stage_opts opts = { sizeof(opts), .deadline = deadline };

	if (deadline == AT_ONCE)
		opts = (struct stage_opts){ sizeof(opts), STAGE_NOWAIT };
	return deadline ? stage_give_up_time(context->ctx, &opts) : 0;
}

uint64_t moment_end(const struct context *context)
{
	uint64_t grace = context->ctx ? stage_grace(context->ctx) : 0;

	return stage_deadline(grace < MOMENT ? grace : MOMENT);
}

/* A wait leaves within a slice, but then may give a stopped server its grace. */
uint64_t close_deadline(const struct context *context, bool patient)
{
	/* This thread's own call cannot leave before the handler has returned. */
	if (watch_is_nested())
		return AT_ONCE;
	return patient || context->hosts ? 0 : stage_deadline(SLICE + 2 * MOMENT);
}

static PyObject *context_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
	struct stage_open_opts opts = { .size = sizeof(opts) };
	struct context *self;
	const char *endpoint;
	int ret;

	if (!PyArg_ParseTuple(args, "zK(IzzKK)|IKziizz", &endpoint, &opts.deadline, &opts.flags,
			      &opts.secret_file, &opts.cluster_file, &opts.peer_timeout,
			      &opts.grace, &opts.mode, &opts.pool_limit, &opts.job, &opts.replica,
			      &opts.task, &opts.visible_devices, &opts.listen))
		return NULL;
	self = (struct context *)PyType_GenericAlloc(type, 0);
	if (!self)
		return NULL;
	self->nr_forks = nr_forks;
	self->hosts = !endpoint || opts.flags & STAGE_OPEN_LISTEN;
	self->known = endpoint || opts.listen;
	ret = RESTARTING(self, UNLOCKED(self, stage_open(endpoint, &opts, &self->ctx)));
	if (ret)
		raise_last(ret);
	/*
	 * Make the first call ring while the server is known to answer, so that no call waits for
	 * it.
	 */
	else if (!self->hosts)
		self->spare_call_rings = call_ring_new(self, NULL, SMALL_RING, opts.deadline);
	if (PyErr_Occurred())
		Py_CLEAR(self);
	return (PyObject *)self;
}

static void shut(struct context *self)
{
	struct stage_ctx *ctx = self->ctx;
	PyThreadState *thread;

	self->ctx = NULL;
	thread = PyEval_SaveThread();
	stage_close(ctx);
	PyEval_RestoreThread(thread);
	errands_forget(self);
	call_rings_forget(self);
}

/* Returns False if calls or returns have yet to end. Then close it again, patiently. */
static PyObject *context_close(struct context *self, PyObject *patient)
{
	bool was_open = !self->closed;

	self->closed = true;
	if (was_open && !self->hosts)
		results_give_back(self);
	if (!wait_for_users(&self->users, close_deadline(self, patient == Py_True)) ||
	    (self->ctx && !errands_leave_to_server(self, patient == Py_True)))
		return Py_NewRef(Py_False);
	shut(self);
	return Py_NewRef(Py_True);
}

void context_dealloc(struct context *self)
{
	if (!buffers_let_go(self))
		return;
	shut(self);
	object_free(self);
}

static PyObject *context_check(struct context *self, PyObject *unused)
{
	return context_is_open(self) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *context_hosts(struct context *self, PyObject *unused)
{
	return PyBool_FromLong(self->hosts);
}

static PyObject *context_mark_known(struct context *self, PyObject *unused)
{
	self->known = true;
	return Py_NewRef(Py_None);
}

static PyObject *context_give_up_time(struct context *self, PyObject *number)
{
	uint64_t deadline = PyLong_AsUnsignedLongLong(number);

	if (PyErr_Occurred() || !context_is_open(self))
		return NULL;
	return PyLong_FromUnsignedLongLong(give_up_time(self, deadline));
}

static PyObject *context_endpoint(struct context *self, PyObject *unused)
{
	return context_is_open(self) ? text_new(stage_endpoint(self->ctx)) : NULL;
}

static PyObject *context_listening(struct context *self, PyObject *unused)
{
	return context_is_open(self) ? Py_BuildValue("z", stage_listening(self->ctx)) : NULL;
}

/* It may also take the handle of the put that needs it, or None. */
static PyObject *context_alloc(struct context *self, PyObject *args)
{
	struct stage_opts opts = { .size = sizeof(opts) };
	struct stage_ctx *ctx = self->ctx;
	PyObject *putting = Py_None;
	struct stage_buf *buf;
	Py_ssize_t size;
	int ret;

	if (!PyArg_ParseTuple(args, "nIK|O", &size, &opts.flags, &opts.deadline, &putting) ||
	    !(putting == Py_None ? context_is_open(self) : handle_is_open((void *)putting)))
		return NULL;
	if (putting == Py_None) {
		ret = RESTARTING(self, UNLOCKED(self, stage_buf_alloc(ctx, size, &opts, &buf)));
	} else {
		struct handle *handle = (void *)putting;
		struct stage_map *map = handle->map;

		ret = RESTARTING(handle,
				 UNLOCKED_ON(handle, stage_buf_alloc_for(map, size, &opts, &buf)));
	}
	return ret ? raise_last(ret) : buffer_new(self, buf, false, false);
}

/* Gives how many of the bytes of a Value's memory a put would have to copy into the pool. */
static PyObject *context_bytes_to_copy(struct context *self, PyObject *memory)
{
	Py_ssize_t size;
	Py_buffer view;

	if (PyTuple_Check(memory))
		return PyLong_FromLong(0);
	if (PyObject_GetBuffer(memory, &view, PyBUF_SIMPLE))
		return NULL;
	size = view.len <= STAGE_MAX_INLINE || buffer_around(self, view.buf, view.len) ? 0 :
											 view.len;
	PyBuffer_Release(&view);
	return PyLong_FromSsize_t(size);
}

static PyObject *context_copy(struct context *self, PyObject *args)
{
	struct stage_ctx *ctx = self->ctx;
	Py_buffer to, from;

	if (!PyArg_ParseTuple(args, "w*y*", &to, &from))
		return NULL;
	if (to.len != from.len)
		PyErr_SetString(PyExc_ValueError, "the sizes differ");
	else if (context_is_open(self))
		UNLOCKED(self,
			 (stage_parallel_memcpy(stage_threads(ctx), to.buf, from.buf, to.len), 0));
	PyBuffer_Release(&to);
	PyBuffer_Release(&from);
	return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *context_remove(struct context *self, PyObject *args)
{
	struct stage_ctx *ctx = self->ctx;
	const char *name;
	int container;

	if (!PyArg_ParseTuple(args, "sp", &name, &container) || !context_is_open(self))
		return NULL;
	return int_or_raise(
		RESTARTING(self, UNLOCKED(self, container ? stage_container_remove(ctx, name) :
							    stage_map_remove(ctx, name))));
}

static PyMethodDef methods[] = {
	{ "close", (PyCFunction)context_close, METH_O },
	{ "check", (PyCFunction)context_check, METH_NOARGS },
	{ "hosts", (PyCFunction)context_hosts, METH_NOARGS },
	{ "mark_known", (PyCFunction)context_mark_known, METH_NOARGS },
	{ "give_up_time", (PyCFunction)context_give_up_time, METH_O },
	{ "ring", (PyCFunction)context_ring, METH_VARARGS },
	{ "bytes_to_copy", (PyCFunction)context_bytes_to_copy, METH_O },
	{ "copy", (PyCFunction)context_copy, METH_VARARGS },
	{ "endpoint", (PyCFunction)context_endpoint, METH_NOARGS },
	{ "listening", (PyCFunction)context_listening, METH_NOARGS },
	{ "alloc", (PyCFunction)context_alloc, METH_VARARGS },
	{ "empty_usual", (PyCFunction)(void (*)(void))context_empty_usual, METH_FASTCALL },
	{ "remove", (PyCFunction)context_remove, METH_VARARGS },
	{ "open_map", (PyCFunction)context_open_map, METH_VARARGS },
	{ "snapshot", (PyCFunction)context_snapshot, METH_VARARGS },
	{ "stats", (PyCFunction)context_stats, METH_NOARGS },
	{ "records", (PyCFunction)context_records, METH_VARARGS },
	{},
};

static PyType_Slot slots[] = {
	{ Py_tp_new, context_new },
	{ Py_tp_dealloc, context_dealloc },
	{ Py_tp_methods, methods },
	{},
};

PyType_Spec context_spec = {
	"libstage._core.Context", sizeof(struct context), 0, Py_TPFLAGS_DEFAULT, slots,
};
