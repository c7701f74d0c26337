/* Making NumPy's arrays. */
#include "arrays.h"

#define NEWEST_ABI 2

/* Positions in NumPy's table of functions. */
enum {
	API_VERSION = 0,
	API_ARRAY_TYPE = 2,
	API_NEW_FROM_DESCR = 94,
	API_EQUIV_TYPES = 182,
	API_SET_BASE_OBJECT = 282,
};

struct dtype dtype_table[STAGE_STRING + 1];
PyTypeObject *array_type;

/* The first takes over a reference to @descr, and the second to @base, even if they fail. */
static PyObject *(*new_from_descr)(PyTypeObject *type, PyObject *descr, int ndim,
				   const Py_ssize_t *shape, const Py_ssize_t *strides, void *data,
				   int flags, PyObject *prototype);
static int (*set_base_object)(PyObject *array, PyObject *base);
static unsigned char (*equiv_types)(PyObject *a, PyObject *b);

bool array_has_dtype(const struct array *array, uint32_t dtype)
{
	const struct dtype *wanted = &dtype_table[dtype];

	/* An array that was unpickled has a dtype object of its own. */
	return wanted->scalar &&
	       (array->descr == wanted->descr || equiv_types(array->descr, wanted->descr));
}

static PyObject *make(uint32_t dtype, unsigned int ndim, const int64_t *shape,
		      const int64_t *strides, void *data, int flags)
{
	Py_ssize_t dims[STAGE_MAX_DIMS], steps[STAGE_MAX_DIMS];

	for (unsigned int i = 0; i < ndim; i++) {
		dims[i] = shape[i];
		steps[i] = strides ? strides[i] : 0;
	}
	return new_from_descr(array_type, Py_NewRef(dtype_table[dtype].descr), ndim, dims,
			      strides ? steps : NULL, data, flags, NULL);
}

struct array *array_new(uint32_t dtype, unsigned int ndim, const int64_t *shape)
{
	return (struct array *)make(dtype, ndim, shape, NULL, NULL, 0);
}

PyObject *array_strided(uint32_t dtype, unsigned int ndim, const int64_t *shape,
			const int64_t *strides, void *data, PyObject *owner, bool readonly)
{
	/* NumPy would take NULL, which an empty tensor may have, as a request to allocate. */
	PyObject *array =
		make(dtype, ndim, shape, strides, data ?: owner, readonly ? 0 : ARRAY_WRITEABLE);

	if (array && set_base_object(array, Py_NewRef(owner)))
		Py_CLEAR(array);
	return array;
}

static PyObject *use_numpy(PyObject *module, PyObject *capsule)
{
	void **api = PyCapsule_GetPointer(capsule, NULL);
	unsigned int abi;

	if (!api)
		return NULL;
	abi = ((unsigned int (*)(void))api[API_VERSION])() >> 24;
	if (abi > NEWEST_ABI)
		return PyErr_Format(PyExc_ImportError, "libstage does not know NumPy's ABI %u",
				    abi);
	array_type = api[API_ARRAY_TYPE];
	new_from_descr = api[API_NEW_FROM_DESCR];
	equiv_types = api[API_EQUIV_TYPES];
	set_base_object = api[API_SET_BASE_OBJECT];
	return Py_NewRef(Py_None);
}

static PyObject *use_dtype(PyObject *module, PyObject *args)
{
	PyObject *descr, *scalar;
	unsigned int code;
	int dlpack;

	if (!PyArg_ParseTuple(args, "IOOi", &code, &descr, &scalar, &dlpack))
		return NULL;
	if (!stage_dtype_size(code) || code >= STAGE_STRING)
		return PyErr_Format(PyExc_ValueError, "%u is no dtype of a fixed size", code);
	dtype_table[code] = (struct dtype){
		.descr = Py_NewRef(descr),
		.scalar = scalar == Py_None ? NULL : (PyTypeObject *)Py_NewRef(scalar),
		.size = stage_dtype_size(code),
		.dlpack = dlpack,
	};
	return Py_NewRef(Py_None);
}

PyMethodDef array_functions[] = {
	{ "use_numpy", use_numpy, METH_O },
	{ "use_dtype", use_dtype, METH_VARARGS },
	{},
};

bool array_refill(PyObject *object, const struct stage_tensor *tensor)
{
	const int as_new = ARRAY_CONTIGUOUS | ARRAY_OWNS_DATA | ARRAY_ALIGNED | ARRAY_WRITEABLE;
	struct array *array = (struct array *)object;

	if (Py_TYPE(object) != array_type || Py_REFCNT(object) != 1 || array->weak_references ||
	    (array->flags & as_new) != as_new || array->descr != dtype_table[tensor->dtype].descr ||
	    array->ndim != (int)tensor->ndim || tensor->flags || tensor->buf)
		return false;
	for (int i = 0; i < array->ndim; i++)
		if (array->shape[i] != tensor->shape[i])
			return false;
	if (tensor->nbytes)
		memcpy(array->data, tensor->data, tensor->nbytes);
	return true;
}
