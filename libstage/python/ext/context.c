/* Context: a struct stage_ctx. */
#include "core.h"

bool context_is_open(const struct context *context)
{
	if (!context->ctx)
		raise_closed("session");
	return context->ctx;
}

static PyObject *context_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
	struct stage_open_opts opts = { .size = sizeof(opts) };
	struct context *self;
	const char *endpoint;
	int ret;

	if (!PyArg_ParseTuple(args, "zK(IzzK)|IKziizz", &endpoint, &opts.deadline, &opts.flags,
			      &opts.secret_file, &opts.cluster_file, &opts.peer_timeout, &opts.mode,
			      &opts.pool_limit, &opts.job, &opts.replica, &opts.task,
			      &opts.visible_devices, &opts.listen))
		return NULL;
	self = (struct context *)PyType_GenericAlloc(type, 0);
	if (!self)
		return NULL;
	ret = UNLOCKED(self, stage_open(endpoint, &opts, &self->ctx));
	if (ret) {
		raise_last(ret);
		Py_CLEAR(self);
	}
	return (PyObject *)self;
}

static void shut(struct context *self)
{
	struct stage_ctx *ctx = self->ctx;
	PyThreadState *thread;

	if (!ctx)
		return;
	self->ctx = NULL;
	wait_for_users(&self->users);
	thread = PyEval_SaveThread();
	stage_close(ctx);
	PyEval_RestoreThread(thread);
}

static PyObject *context_close(struct context *self, PyObject *unused)
{
	direct_call_wait(self, NULL);
	shut(self);
	return Py_NewRef(Py_None);
}

void context_dealloc(struct context *self)
{
	if (!buffers_let_go(self))
		return;
	/* A user that is still counted is a thread that did not survive a fork. */
	self->users = 0;
	shut(self);
	object_free(self);
}

static PyObject *context_endpoint(struct context *self, PyObject *unused)
{
	return context_is_open(self) ? text_new(stage_endpoint(self->ctx)) : NULL;
}

static PyObject *context_listening(struct context *self, PyObject *unused)
{
	return context_is_open(self) ? Py_BuildValue("z", stage_listening(self->ctx)) : NULL;
}

static PyObject *context_alloc(struct context *self, PyObject *args)
{
	struct stage_opts opts = { .size = sizeof(opts) };
	struct stage_ctx *ctx = self->ctx;
	struct stage_buf *buf;
	Py_ssize_t size;
	int ret;

	if (!PyArg_ParseTuple(args, "nIK", &size, &opts.flags, &opts.deadline) ||
	    !context_is_open(self))
		return NULL;
	ret = UNLOCKED(self, stage_buf_alloc(ctx, size, &opts, &buf));
	return ret ? raise_last(ret) : buffer_new(self, buf, false, false);
}

static PyObject *context_remove(struct context *self, PyObject *args)
{
	struct stage_ctx *ctx = self->ctx;
	const char *name;
	int container;

	if (!PyArg_ParseTuple(args, "sp", &name, &container) || !context_is_open(self))
		return NULL;
	return int_or_raise(UNLOCKED(self, container ? stage_container_remove(ctx, name) :
						       stage_map_remove(ctx, name)));
}

static PyMethodDef methods[] = {
	{ "close", (PyCFunction)context_close, METH_NOARGS },
	{ "endpoint", (PyCFunction)context_endpoint, METH_NOARGS },
	{ "listening", (PyCFunction)context_listening, METH_NOARGS },
	{ "alloc", (PyCFunction)context_alloc, METH_VARARGS },
	{ "remove", (PyCFunction)context_remove, METH_VARARGS },
	{ "open_map", (PyCFunction)context_open_map, METH_VARARGS },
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
