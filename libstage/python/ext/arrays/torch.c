/* Viewing a tensor of PyTorch's without its __dlpack__(), which is Python and slow. */
#include "dlpack.h"

/* The C functions that a library offers as its tensors' __dlpack_c_exchange_api__. */
struct dl_exchange {
	uint32_t major;
	uint32_t minor;
	void *older;
	void *unused[3];
	/* May be NULL. Its result lasts until Python code runs. */
	int (*describe)(void *object, struct dl_tensor *tensor);
};

/* Known from the first put of one of its tensors. The methods are unbound. */
static struct {
	const struct dl_exchange *exchange;
	PyObject *tensor, *parameter;
	PyObject *is_neg, *is_conj, *storage_offset, *untyped_storage, *storage_nbytes;
} torch;

static PyObject *use_torch(PyObject *module, PyObject *args)
{
	const struct dl_exchange *exchange;
	PyObject *capsule;

	if (torch.tensor)
		return Py_NewRef(Py_None);
	if (!PyArg_ParseTuple(args, "OOOOOOOO", &capsule, &torch.tensor, &torch.parameter,
			      &torch.is_neg, &torch.is_conj, &torch.storage_offset,
			      &torch.untyped_storage, &torch.storage_nbytes))
		return NULL;
	Py_INCREF(args);
	if (!PyCapsule_IsValid(capsule, "dlpack_exchange_api"))
		return Py_NewRef(Py_None);
	exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
	if (exchange->major == DL_MAJOR && exchange->describe)
		torch.exchange = exchange;
	return Py_NewRef(Py_None);
}

static bool answers_no(PyObject *method, PyObject *object)
{
	PyObject *answer = PyObject_CallFunctionObjArgs(method, object, NULL);

	Py_XDECREF(answer);
	return answer == Py_False;
}

/* Negative if it fails. */
static Py_ssize_t ask_size(PyObject *method, PyObject *object)
{
	PyObject *answer = PyObject_CallFunctionObjArgs(method, object, NULL);
	Py_ssize_t size = answer ? PyLong_AsSsize_t(answer) : -1;

	Py_XDECREF(answer);
	return size;
}

/* The size of a tensor that is row-major, on the host and of the dtype. Otherwise 0. */
static int64_t dense_size(const struct dl_tensor *t, const struct dtype *dtype)
{
	int64_t count = 1;

	if (t->device_type != DL_CPU || t->code != dtype->dlpack || t->bits != dtype->size * 8 ||
	    t->lanes != 1 || t->ndim > STAGE_MAX_DIMS)
		return 0;
	for (int i = t->ndim - 1; i >= 0; count *= t->shape[i--])
		if (t->strides && t->shape[i] != 1 && t->strides[i] != count)
			return 0;
	return count * dtype->size;
}

/* The storage may have been freed or shrunk under the tensor, or never have had memory. */
static PyObject *view_in_storage(PyObject *value, PyObject *storage, uint32_t code)
{
	const struct dtype *dtype = &dtype_table[code];
	int64_t room = ask_size(torch.storage_nbytes, storage);
	int64_t offset = room < 0 ? -1 : ask_size(torch.storage_offset, value), size;
	struct dl_tensor t;
	char *data;

	if (offset < 0 || torch.exchange->describe(value, &t))
		return NULL;
	size = dense_size(&t, dtype);
	offset *= dtype->size;
	if (!size || offset + size > room || !t.data)
		return NULL;
	data = (char *)t.data + t.byte_offset;
	if ((uintptr_t)data == (uintptr_t)offset)
		return NULL;
	return array_over(code, t.ndim, t.shape, data, storage, true);
}

PyObject *torch_as_array(PyObject *value, uint32_t dtype)
{
	PyObject *type = (PyObject *)Py_TYPE(value), *storage, *array;

	/* DLPack has no place for a negation or a conjugation that is pending. */
	if (!torch.exchange || (type != torch.tensor && type != torch.parameter) ||
	    !answers_no(torch.is_neg, value) ||
	    (dtype_table[dtype].dlpack == DL_COMPLEX && !answers_no(torch.is_conj, value)))
		return NULL;
	storage = PyObject_CallFunctionObjArgs(torch.untyped_storage, value, NULL);
	array = storage ? view_in_storage(value, storage, dtype) : NULL;
	Py_XDECREF(storage);
	return array;
}

PyMethodDef torch_functions[] = {
	{ "use_torch", use_torch, METH_VARARGS },
	{},
};
