/* Buffer: a reference to a struct stage_buf. */
#include "core.h"

PyObject *buffer_of_part(struct context *context, struct stage_buf *buf, const void *start,
			 size_t size, bool readonly, bool on_device)
{
	struct buffer *self = (struct buffer *)PyType_GenericAlloc(buffer_type, 0);

	if (!self) {
		stage_buf_release(buf);
		return NULL;
	}
	self->context = context;
	self->buf = buf;
	self->start = (uintptr_t)start;
	self->size = size;
	self->readonly = readonly;
	self->on_device = on_device;
	/* The copy of a buffer that has outlived its session has no context either. */
	if (context)
		context->buffers = buffer_tree_add(context->buffers, self);
	return (PyObject *)self;
}

PyObject *buffer_new(struct context *context, struct stage_buf *buf, bool readonly, bool on_device)
{
	return buffer_of_part(context, buf, stage_buf_data(buf), stage_buf_size(buf), readonly,
			      on_device);
}

static void disown(struct context *context, struct buffer *buffer)
{
	context->buffers = buffer_tree_remove(context->buffers, buffer);
	buffer->context = NULL;
}

bool buffers_let_go(struct context *context)
{
	/* Others may be using a server that nothing but an array keeps, which 0.1.0 allowed. */
	bool serves = context->hosts && !context->closed &&
		      (context->known || context->nr_forks != nr_forks);

	/* A close copies the buffers in hand, which is wasted when they are all about to go. */
	context->awaits_buffers = context->buffers && (serves || !Py_IsInitialized());
	if (context->awaits_buffers)
		return false;
	while (context->buffers)
		disown(context, context->buffers);
	return true;
}

static void buffer_dealloc(struct buffer *self)
{
	struct context *context = self->context;

	if (context)
		disown(context, self);
	stage_buf_release(self->buf);
	if (context && context->awaits_buffers && !context->buffers)
		context_dealloc(context);
	object_free(self);
}

static int buffer_view(struct buffer *self, Py_buffer *view, int flags)
{
	if (self->on_device) {
		view->obj = NULL;
		PyErr_SetString(PyExc_BufferError, "the buffer is in a GPU's memory");
		return -1;
	}
	return PyBuffer_FillInfo(view, (PyObject *)self, (void *)self->start, self->size,
				 self->readonly, flags);
}

static PyObject *buffer_address(struct buffer *self, PyObject *unused)
{
	return PyLong_FromSize_t(self->start);
}

static PyObject *buffer_record_stream(struct buffer *self, PyObject *number)
{
	void *stream = PyLong_AsVoidPtr(number);

	return PyErr_Occurred() ? NULL : int_or_raise(stage_buf_record_stream(self->buf, stream));
}

static PyObject *buffer_mark_copy(struct buffer *self, PyObject *unused)
{
	stage_buf_mark_copy(self->buf);
	return Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
	{ "mark_copy", (PyCFunction)buffer_mark_copy, METH_NOARGS },
	{ "address", (PyCFunction)buffer_address, METH_NOARGS },
	{ "record_stream", (PyCFunction)buffer_record_stream, METH_O },
	{},
};

static PyType_Slot slots[] = {
	{ Py_tp_dealloc, buffer_dealloc },
	{ Py_tp_methods, methods },
	{ Py_bf_getbuffer, buffer_view },
	{},
};

PyType_Spec buffer_spec = {
	"libstage._core.Buffer",
	sizeof(struct buffer),
	0,
	Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
	slots,
};
