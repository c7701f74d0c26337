/* Tensors on their way in and out. _core.pyi gives the Python forms, as Value and Result. */
#include "core.h"

static bool locate_on_host(struct stage_tensor *tensor, Py_buffer *view, PyObject *memory)
{
	if (PyObject_GetBuffer(memory, view, PyBUF_SIMPLE))
		return false;
	tensor->data = view->buf;
	tensor->nbytes = view->len;
	return true;
}

static bool locate_on_device(struct stage_tensor *tensor, PyObject *place)
{
	unsigned long long address;
	Py_ssize_t nbytes;
	PyObject *owner;
	int complete;

	if (!PyArg_ParseTuple(place, "KnipO", &address, &nbytes, &tensor->device_id, &complete,
			      &owner))
		return false;
	tensor->data = (void *)(uintptr_t)address;
	tensor->nbytes = nbytes;
	tensor->device_type = STAGE_ON_CUDA;
	tensor->stream = complete ? STAGE_NO_STREAM : NULL;
	return true;
}

static bool add_value(struct put_tensors *put, struct context *context, PyObject *value)
{
	struct stage_tensor *tensor = &put->tensors[put->nr];
	Py_buffer *view = &put->views[put->nr];
	PyObject *shape, *memory;
	int ndim;

	*tensor = (struct stage_tensor){ .shape = put->shapes[put->nr] };
	view->obj = NULL;
	if (!PyArg_ParseTuple(value, "IOO", &tensor->dtype, &shape, &memory))
		return false;
	ndim = shape_parse(shape, put->shapes[put->nr]);
	if (ndim < 0 || !(PyTuple_Check(memory) ? locate_on_device(tensor, memory) :
						  locate_on_host(tensor, view, memory)))
		return false;
	tensor->ndim = ndim;
	tensor->buf = buffer_around(context, tensor->data, tensor->nbytes);
	if (tensor->buf)
		stage_buf_ref(tensor->buf);
	put->slow |= tensor->device_type || (!tensor->buf && tensor->nbytes > STAGE_MAX_INLINE);
	put->nr++;
	return true;
}

bool put_tensors_parse(struct put_tensors *put, struct context *context, PyObject *values)
{
	Py_ssize_t nr = PyList_Size(values);

	put->nr = 0;
	put->slow = false;
	if (nr > STAGE_MAX_FIELDS)
		PyErr_SetString(PyExc_ValueError, "there are more values than a map has fields");
	if (nr < 0 || nr > STAGE_MAX_FIELDS)
		return false;
	while (put->nr < nr)
		if (!add_value(put, context, PyList_GetItem(values, put->nr)))
			return false;
	return true;
}

void put_tensors_release(struct put_tensors *put)
{
	for (unsigned int i = 0; i < put->nr; i++) {
		stage_buf_release(put->tensors[i].buf);
		PyBuffer_Release(&put->views[i]);
	}
}

/* A small tensor lies in the tuple, whose other tensors it should not keep alive. */
static PyObject *memory_of(struct context *context, const struct stage_tensor *tensor, bool shared)
{
	if (tensor->buf)
		return buffer_new(context, stage_buf_ref(tensor->buf), shared, tensor->device_type);
	if (shared)
		return PyBytes_FromStringAndSize(tensor->data, tensor->nbytes);
	return PyByteArray_FromStringAndSize(tensor->data, tensor->nbytes);
}

PyObject *tuple_to_python(struct context *context, const struct stage_tuple *tuple)
{
	PyObject *tensors = PyTuple_New(tuple->nr_tensors);

	for (uint32_t i = 0; tensors && i < tuple->nr_tensors; i++) {
		const struct stage_tensor *tensor = &tuple->tensors[i];
		bool shared = tensor->flags & STAGE_TENSOR_SHARED;
		PyObject *item = Py_BuildValue(
			"INNiO", tensor->field, shape_new(tensor->shape, tensor->ndim),
			memory_of(context, tensor, shared),
			tensor->device_type ? tensor->device_id : -1, shared ? Py_True : Py_False);

		if (!item || PyTuple_SetItem(tensors, i, item))
			Py_CLEAR(tensors);
	}
	return Py_BuildValue("LKIN", tuple->key, tuple->token, tuple->deliveries, tensors);
}
