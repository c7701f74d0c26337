/* Tensors on their way in and out. Their Python forms are _args.Value and _core.Result. */
#include "core.h"

/* NumPy's array type, and its dtype or None for each of ours. The package gives them at import. */
static PyObject *ndarray, *numpy_dtypes, *dtype_attribute;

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
	unsigned long long address, stream;
	Py_ssize_t nbytes;
	PyObject *owner;

	if (!PyArg_ParseTuple(place, "KniKO", &address, &nbytes, &tensor->device_id, &stream,
			      &owner))
		return false;
	tensor->data = (void *)(uintptr_t)address;
	tensor->nbytes = nbytes;
	tensor->device_type = STAGE_ON_CUDA;
	tensor->stream = (void *)(uintptr_t)stream;
	/* The put waits for the streams of this very buffer, whichever session read it. */
	if (Py_TYPE(owner) == buffer_type)
		tensor->buf = ((struct buffer *)owner)->buf;
	return true;
}

/* Adds the tensor that was just filled in to the put, with its pool buffer if it has one. */
static void finish_tensor(struct put_tensors *put, struct context *context)
{
	struct stage_tensor *tensor = &put->tensors[put->nr++];

	if (!tensor->buf)
		tensor->buf = buffer_around(context, tensor->data, tensor->nbytes);
	if (tensor->buf)
		stage_buf_ref(tensor->buf);
	put->slow |= tensor->device_type || (!tensor->buf && tensor->nbytes > STAGE_MAX_INLINE);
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
	finish_tensor(put, context);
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

static bool add_array(struct put_tensors *put, struct context *context, uint32_t code,
		      PyObject *array)
{
	Py_buffer *view = &put->views[put->nr];
	int64_t *shape = put->shapes[put->nr];
	PyObject *dtype;
	bool fits;

	if ((PyObject *)Py_TYPE(array) != ndarray)
		return false;
	dtype = PyObject_GetAttr(array, dtype_attribute);
	fits = dtype && dtype == PyTuple_GetItem(numpy_dtypes, code);
	Py_XDECREF(dtype);
	if (!fits || PyObject_GetBuffer(array, view, PyBUF_ND)) {
		PyErr_Clear();
		return false;
	}
	for (int i = 0; i < view->ndim && i < STAGE_MAX_DIMS; i++)
		shape[i] = view->shape[i];
	put->tensors[put->nr] = (struct stage_tensor){
		.data = view->buf,
		.shape = shape,
		.nbytes = view->len,
		.ndim = view->ndim,
		.dtype = code,
	};
	finish_tensor(put, context);
	return view->ndim <= STAGE_MAX_DIMS;
}

bool put_tensors_of_arrays(struct put_tensors *put, struct handle *handle, PyObject *values)
{
	const struct stage_map_desc *desc = stage_map_describe(handle->map);
	bool list = PyList_CheckExact(values), tuple = PyTuple_Check(values);
	Py_ssize_t nr = list ? PyList_Size(values) : tuple ? PyTuple_Size(values) : 1;
	bool fits = nr == desc->nr_fields;

	put->nr = 0;
	put->slow = false;
	for (Py_ssize_t i = 0; fits && i < nr; i++)
		fits = add_array(put, handle->context, desc->fields[i].dtype,
				 list  ? PyList_GetItem(values, i) :
				 tuple ? PyTuple_GetItem(values, i) :
					 values);
	return fits;
}

void put_tensors_release(struct put_tensors *put)
{
	for (unsigned int i = 0; i < put->nr; i++) {
		stage_buf_release(put->tensors[i].buf);
		PyBuffer_Release(&put->views[i]);
	}
}

/* Copies a small tensor out of its tuple, so that it does not keep the other tensors alive. */
static PyObject *memory_of(struct context *context, const struct stage_tensor *tensor, bool shared)
{
	if (tensor->buf)
		return buffer_new(context, stage_buf_ref(tensor->buf), shared, tensor->device_type);
	if (shared)
		return PyBytes_FromStringAndSize(tensor->data, tensor->nbytes);
	return PyByteArray_FromStringAndSize(tensor->data, tensor->nbytes);
}

static PyObject *use_numpy(PyObject *module, PyObject *args)
{
	if (!PyArg_ParseTuple(args, "OO!", &ndarray, &PyTuple_Type, &numpy_dtypes))
		return NULL;
	Py_INCREF(args);
	dtype_attribute = PyUnicode_InternFromString("dtype");
	return dtype_attribute ? Py_NewRef(Py_None) : NULL;
}

/* Runs no Python code, in which a signal's handler could raise and lose the tuple. */
PyObject *tensor_to_python(struct context *context, const struct stage_tensor *tensor, bool *raw)
{
	PyObject *dtype = PyTuple_GetItem(numpy_dtypes, tensor->dtype), *result;
	PyObject *shape = dtype ? shape_new(tensor->shape, tensor->ndim) : NULL;
	bool shared = tensor->flags & STAGE_TENSOR_SHARED;
	PyObject *memory = shape ? memory_of(context, tensor, shared) : NULL;

	if (!memory) {
		result = NULL;
	} else if (dtype != Py_None && !tensor->device_type) {
		result = PyObject_CallFunctionObjArgs(ndarray, shape, dtype, memory, NULL);
	} else {
		*raw = true;
		result = Py_BuildValue("OOiO", shape, memory,
				       tensor->device_type ? tensor->device_id : -1,
				       shared ? Py_True : Py_False);
	}
	Py_XDECREF(shape);
	Py_XDECREF(memory);
	return result;
}

/* Fields: a tuple that a name indexes too. It is in C because every result is indexed. */
static PyObject *fields_subscript(PyObject *self, PyObject *index)
{
	binaryfunc subscript = (binaryfunc)PyType_GetSlot(&PyTuple_Type, Py_mp_subscript);

	if (PyUnicode_Check(index))
		return PyObject_CallMethod(self, "_by_name", "O", index);
	return subscript(self, index);
}

static PyType_Slot fields_slots[] = {
	{ Py_tp_base, &PyTuple_Type },
	{ Py_mp_subscript, fields_subscript },
	{},
};

PyType_Spec fields_spec = {
	"libstage._core.Fields", 0, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, fields_slots,
};

PyMethodDef tensor_functions[] = {
	{ "use_numpy", use_numpy, METH_VARARGS },
	{},
};
