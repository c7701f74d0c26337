/* Tensors on their way in and out. Their Python forms are _args.Value and _core.Result. */
#include "arrays/arrays.h"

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

void tensor_find_buffer(struct stage_tensor *tensor, struct context *context)
{
	if (!tensor->buf)
		tensor->buf = buffer_around(context, tensor->data, tensor->nbytes);
	if (tensor->buf)
		stage_buf_ref(tensor->buf);
}

/* Adds the tensor that was just filled in to the put, with its pool buffer if it has one. */
static void finish_tensor(struct put_tensors *put, struct context *context)
{
	struct stage_tensor *tensor = &put->tensors[put->nr++];

	put->nbytes += tensor->nbytes;
	tensor_find_buffer(tensor, context);
	put->slow |= tensor->device_type || (!tensor->buf && tensor->nbytes > STAGE_MAX_INLINE);
}

bool value_parse(PyObject *value, struct stage_tensor *tensor, int64_t *shape, Py_buffer *view)
{
	PyObject *dims, *memory;
	int ndim;

	*tensor = (struct stage_tensor){ .shape = shape };
	view->obj = NULL;
	if (!PyArg_ParseTuple(value, "IOO", &tensor->dtype, &dims, &memory))
		return false;
	ndim = shape_parse(dims, shape);
	if (ndim < 0)
		return false;
	tensor->ndim = ndim;
	return PyTuple_Check(memory) ? locate_on_device(tensor, memory) :
				       locate_on_host(tensor, view, memory);
}

static bool add_value(struct put_tensors *put, struct context *context, PyObject *value)
{
	put->arrays[put->nr] = NULL;
	if (!value_parse(value, &put->tensors[put->nr], put->shapes[put->nr], &put->views[put->nr]))
		return false;
	finish_tensor(put, context);
	return true;
}

static void put_tensors_init(struct put_tensors *put)
{
	put->nr = 0;
	put->nbytes = 0;
	put->slow = false;
}

bool put_tensors_parse(struct put_tensors *put, struct context *context, PyObject *values)
{
	Py_ssize_t nr = PyList_Size(values);

	put_tensors_init(put);
	if (nr > STAGE_MAX_FIELDS)
		PyErr_SetString(PyExc_ValueError, "there are more values than a map has fields");
	if (nr < 0 || nr > STAGE_MAX_FIELDS)
		return false;
	while (put->nr < nr)
		if (!add_value(put, context, PyList_GetItem(values, put->nr)))
			return false;
	return true;
}

static bool add_usual(struct put_tensors *put, const struct handle *handle, unsigned int field,
		      PyObject *value)
{
	uint32_t dtype = handle->dtypes[field];
	PyObject *array;

	if (!value)
		return false;
	/* A scalar has no shape, so its bits can lie there. */
	if (Py_TYPE(value) != array_type && value_as_scalar(value, dtype, put->shapes[put->nr])) {
		put->arrays[put->nr] = NULL;
		put->views[put->nr].obj = NULL;
		put->tensors[put->nr] =
			(struct stage_tensor){ put->shapes[put->nr],
					       .nbytes = dtype_table[dtype].size, .dtype = dtype };
		finish_tensor(put, handle->context);
		return true;
	}
	/* A conversion can run Python code, which may take the value out of its container. */
	Py_INCREF(value);
	array = value_as_array(value, dtype);
	Py_DECREF(value);
	if (!array)
		return false;
	put->arrays[put->nr] = array;
	array_describe(array, dtype, &put->tensors[put->nr], put->shapes[put->nr]);
	finish_tensor(put, handle->context);
	return true;
}

static bool add_by_name(struct put_tensors *put, struct request *request, PyObject *values)
{
	const struct handle *handle = request->handle;
	Py_ssize_t nr = PyDict_Size(values);

	for (unsigned int i = 0; i < handle->nr_fields && put->nr < nr; i++) {
		PyObject *name = PyTuple_GetItem(handle->field_names, i);
		PyObject *value = name == Py_None ? NULL : PyDict_GetItemWithError(values, name);

		request->fields[put->nr] = (int)i;
		if (value ? !add_usual(put, handle, i, value) : !!PyErr_Occurred())
			return false;
	}
	if (nr < handle->nr_fields) {
		request->opts.fields = request->fields;
		request->opts.nr_fields = nr;
	}
	return nr && put->nr == nr;
}

bool put_tensors_of_usual(struct put_tensors *put, struct request *request, PyObject *values)
{
	const struct handle *handle = request->handle;
	PyObject *(*item)(PyObject * sequence, Py_ssize_t index);

	put_tensors_init(put);
	if (!handle->field_names)
		return false;
	if (PyDict_CheckExact(values))
		return add_by_name(put, request, values);
	if (PyList_CheckExact(values))
		item = PyList_GetItem;
	else if (Py_TYPE(values) != array_type && PyTuple_Check(values))
		item = PyTuple_GetItem;
	else
		return handle->nr_fields == 1 && add_usual(put, handle, 0, values);
	for (unsigned int i = 0; i < handle->nr_fields; i++)
		if (Py_SIZE(values) != handle->nr_fields ||
		    !add_usual(put, handle, i, item(values, i)))
			return false;
	return true;
}

void put_tensors_release(struct put_tensors *put)
{
	for (unsigned int i = 0; i < put->nr; i++) {
		stage_buf_release(put->tensors[i].buf);
		if (put->arrays[i])
			Py_DECREF(put->arrays[i]);
		else
			PyBuffer_Release(&put->views[i]);
	}
}

/* Copies a small tensor out of its tuple, so that it does not keep the other tensors alive. */
static PyObject *memory_of(struct context *context, const struct stage_tensor *tensor, bool shared)
{
	if (tensor->buf)
		return buffer_of_part(context, stage_buf_ref(tensor->buf), tensor->data,
				      tensor->nbytes, shared, tensor->device_type);
	if (shared)
		return PyBytes_FromStringAndSize(tensor->data, tensor->nbytes);
	return PyByteArray_FromStringAndSize(tensor->data, tensor->nbytes);
}

static PyObject *array_of(struct context *context, const struct stage_tensor *tensor, bool shared)
{
	PyObject *memory, *view;

	if (!tensor->buf && !shared) {
		struct array *copy = array_new(tensor->dtype, tensor->ndim, tensor->shape);

		if (copy && tensor->nbytes)
			memcpy(copy->data, tensor->data, tensor->nbytes);
		return (PyObject *)copy;
	}
	memory = memory_of(context, tensor, shared);
	if (!memory)
		return NULL;
	view = array_over(tensor->dtype, tensor->ndim, tensor->shape,
			  tensor->buf ? tensor->data : PyBytes_AsString(memory), memory, shared);
	Py_DECREF(memory);
	return view;
}

/* Runs no Python code, in which a signal's handler could raise and lose the tuple. */
PyObject *tensor_to_python(struct context *context, const struct stage_tensor *tensor, bool *raw)
{
	bool shared = tensor->flags & STAGE_TENSOR_SHARED;

	if (tensor->flags & STAGE_TENSOR_MISSING)
		return Py_NewRef(Py_None);
	if (dtype_table[tensor->dtype].scalar && !tensor->device_type)
		return array_of(context, tensor, shared);
	*raw = true;
	return Py_BuildValue(
		"NNiO", shape_new(tensor->shape, tensor->ndim), memory_of(context, tensor, shared),
		tensor->device_type ? tensor->device_id : -1, shared ? Py_True : Py_False);
}

/*
 * The class that was last indexed by name. Its names are interned, like those in a program's text.
 */
static struct {
	PyObject *type, *names;
	PyObject *each[STAGE_MAX_FIELDS];
	Py_ssize_t nr;
} last;

static bool learn_names(PyObject *type)
{
	static PyObject *attribute;
	PyObject *names, *old_type = last.type, *old_names = last.names;
	Py_ssize_t nr;

	attribute = attribute ?: PyUnicode_InternFromString("names");
	names = attribute ? PyObject_GetAttr(type, attribute) : NULL;
	nr = names ? PyTuple_Size(names) : -1;
	if (nr < 0) {
		Py_XDECREF(names);
		return false;
	}
	last.type = Py_NewRef(type);
	last.names = names;
	for (last.nr = 0; last.nr < nr && last.nr < STAGE_MAX_FIELDS; last.nr++)
		last.each[last.nr] = PyTuple_GetItem(names, last.nr);
	Py_XDECREF(old_type);
	Py_XDECREF(old_names);
	return true;
}

static PyObject *field_by_name(PyObject *self, PyObject *name)
{
	static PyObject *attribute;
	PyObject *positions, *value;

	if (last.type != (PyObject *)Py_TYPE(self) && !learn_names((PyObject *)Py_TYPE(self)))
		return NULL;
	for (Py_ssize_t i = 0; i < last.nr; i++)
		if (last.each[i] == name)
			return Py_XNewRef(PyTuple_GetItem(self, i));
	attribute = attribute ?: PyUnicode_InternFromString("_positions");
	positions = attribute ? PyObject_GetAttr(self, attribute) : NULL;
	if (!positions)
		return NULL;
	value = PyDict_GetItemWithError(positions, name);
	if (value)
		value = Py_XNewRef(PyTuple_GetItem(self, PyLong_AsSsize_t(value)));
	else if (!PyErr_Occurred())
		PyErr_SetObject(PyExc_KeyError, name);
	Py_DECREF(positions);
	return value;
}

/* Fields: a tuple that a name indexes too, through the dictionary in its class's _positions. */
static PyObject *fields_subscript(PyObject *self, PyObject *index)
{
	static binaryfunc subscript;

	if (!PyLong_CheckExact(index) && PyUnicode_Check(index))
		return field_by_name(self, index);
	subscript = subscript ?: (binaryfunc)PyType_GetSlot(&PyTuple_Type, Py_mp_subscript);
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

static void fields_dealloc(PyObject *self)
{
	static destructor dealloc;
	PyTypeObject *type = Py_TYPE(self);

	dealloc = dealloc ?: (destructor)PyType_GetSlot(&PyTuple_Type, Py_tp_dealloc);
	dealloc(self);
	Py_DECREF((PyObject *)type);
}

/* A class that Python makes looks for a finalizer and for slots in each instance that it frees. */
static PyObject *fields_subclass(PyObject *module, PyObject *base)
{
	static PyType_Slot slots[] = { { Py_tp_dealloc, fields_dealloc }, {} };
	static PyType_Spec spec = { "libstage._results.Tuple", 0, 0,
				    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots };

	return PyType_FromSpecWithBases(&spec, base);
}

PyMethodDef fields_functions[] = {
	{ "fields_subclass", fields_subclass, METH_O },
	{},
};
