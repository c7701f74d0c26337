/* DLPack's capsules. */
#include "dlpack.h"

#include <sys/mman.h>

#define LEGACY_NAME    "dltensor"
#define VERSIONED_NAME "dltensor_versioned"

struct dl_legacy {
	struct dl_tensor tensor;
	void *manager;
	void (*deleter)(struct dl_legacy *self);
};

struct dl_versioned {
	uint32_t major;
	uint32_t minor;
	void *manager;
	void (*deleter)(struct dl_versioned *self);
	uint64_t flags;
	struct dl_tensor tensor;
};

struct export
{
	union {
		struct dl_legacy legacy;
		struct dl_versioned versioned;
	};
	PyObject *owner;
	int64_t shape[STAGE_MAX_DIMS];
	int64_t strides[STAGE_MAX_DIMS];
};

/* A consumer may call this on any thread, and even after the interpreter has ended. */
static void export_free(struct export *export)
{
	if (Py_IsInitialized()) {
		PyGILState_STATE state = PyGILState_Ensure();

		Py_DECREF(export->owner);
		PyGILState_Release(state);
	}
	free(export);
}

static void delete_legacy(struct dl_legacy *self)
{
	export_free(self->manager);
}

static void delete_versioned(struct dl_versioned *self)
{
	export_free(self->manager);
}

/* A consumer that took the tensor has renamed the capsule. */
static void capsule_destroy(PyObject *capsule)
{
	if (PyCapsule_IsValid(capsule, LEGACY_NAME) || PyCapsule_IsValid(capsule, VERSIONED_NAME))
		export_free(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)));
}

static bool export_shape(struct export *export, struct dl_tensor *tensor, PyObject *shape)
{
	uint64_t stride = 1;

	tensor->ndim = shape_parse(shape, export->shape);
	tensor->shape = export->shape;
	tensor->strides = export->strides;
	for (int i = tensor->ndim - 1; i >= 0; i--) {
		export->strides[i] = stride;
		stride *= export->shape[i];
	}
	return tensor->ndim >= 0;
}

static PyObject *dlpack_export(PyObject *module, PyObject *args)
{
	struct dl_tensor tensor = { .lanes = 1 };
	PyObject *owner, *shape, *capsule = NULL;
	unsigned long long address, flags;
	struct export *export;
	int versioned;

	if (!PyArg_ParseTuple(args, "OK(ii)bbOpK", &owner, &address, &tensor.device_type,
			      &tensor.device_id, &tensor.code, &tensor.bits, &shape, &versioned,
			      &flags))
		return NULL;
	export = malloc(sizeof(*export));
	if (!export)
		return PyErr_NoMemory();
	export->owner = Py_NewRef(owner);
	tensor.data = (void *)(uintptr_t)address;
	if (export_shape(export, &tensor, shape)) {
		if (versioned)
			export->versioned = (struct dl_versioned){
				DL_MAJOR, DL_MINOR, export, delete_versioned, flags, tensor,
			};
		else
			export->legacy = (struct dl_legacy){ tensor, export, delete_legacy };
		capsule = PyCapsule_New(export, versioned ? VERSIONED_NAME : LEGACY_NAME,
					capsule_destroy);
	}
	if (!capsule)
		export_free(export);
	return capsule;
}

static const struct dl_tensor *tensor_in(PyObject *capsule)
{
	const struct dl_versioned *versioned;

	if (!PyCapsule_IsValid(capsule, VERSIONED_NAME))
		return PyCapsule_GetPointer(capsule, LEGACY_NAME);
	versioned = PyCapsule_GetPointer(capsule, VERSIONED_NAME);
	if (versioned->major == DL_MAJOR)
		return &versioned->tensor;
	PyErr_Format(PyExc_BufferError, "DLPack %u is not supported", versioned->major);
	return NULL;
}

/* The capsule is not consumed: it keeps the memory, and frees it when it goes. */
static PyObject *dlpack_inspect(PyObject *module, PyObject *capsule)
{
	const struct dl_tensor *t = tensor_in(capsule);

	if (!t)
		return NULL;
	return Py_BuildValue("K(ii)(iii)NN",
			     t->data ? (unsigned long long)(uintptr_t)t->data + t->byte_offset : 0,
			     t->device_type, t->device_id, t->code, t->bits, t->lanes,
			     shape_new(t->shape, t->ndim),
			     t->strides ? shape_new(t->strides, t->ndim) : Py_NewRef(Py_None));
}

/* msync() fails at a hole, and does no more. */
static bool is_mapped(uintptr_t first, uintptr_t end)
{
	first -= first % getpagesize();
	return !msync((void *)first, end - first, MS_ASYNC) || errno != ENOMEM;
}

/* Views a capsule's elements, which are on the host. Gives None if no memory lies behind them. */
static PyObject *dlpack_view(PyObject *module, PyObject *args)
{
	int64_t strides[STAGE_MAX_DIMS];
	const struct dl_tensor *t;
	uintptr_t data, first, end;
	unsigned char dtype;
	PyObject *capsule;
	int64_t size, step;

	if (!PyArg_ParseTuple(args, "Ob", &capsule, &dtype) || !(t = tensor_in(capsule)))
		return NULL;
	if (t->ndim > STAGE_MAX_DIMS || dtype >= STAGE_STRING || !dtype_table[dtype].size)
		return raise_error(-EINVAL, "the value has too many dimensions");
	step = size = dtype_table[dtype].size;
	first = data = (uintptr_t)t->data + t->byte_offset;
	end = first + size;
	for (int i = t->ndim - 1; i >= 0; step *= t->shape[i--]) {
		strides[i] = t->strides ? t->strides[i] * size : step;
		*(strides[i] < 0 ? &first : &end) += (t->shape[i] - 1) * strides[i];
	}
	if (!is_mapped(first, end))
		return Py_NewRef(Py_None);
	return array_strided(dtype, t->ndim, t->shape, strides, (void *)data, capsule, true);
}

static PyObject *dlpack_record_stream(PyObject *module, PyObject *args)
{
	unsigned long long stream;
	struct buffer *buffer;

	if (!PyArg_ParseTuple(args, "O!K", buffer_type, &buffer, &stream))
		return NULL;
	return int_or_raise(
		stage_buf_record_foreign_stream(buffer->buf, (void *)(uintptr_t)stream));
}

static PyObject *dlpack_copy(PyObject *module, PyObject *args)
{
	struct buffer *buffer;
	struct stage_buf *copy;
	size_t offset;
	PyThreadState *thread;
	int ret;

	if (!PyArg_ParseTuple(args, "O!", buffer_type, &buffer))
		return NULL;
	thread = PyEval_SaveThread();
	ret = stage_buf_copy(buffer->buf, &copy);
	PyEval_RestoreThread(thread);
	if (ret)
		return raise_last(ret);
	offset = buffer->start - (uintptr_t)stage_buf_data(buffer->buf);
	return buffer_of_part(buffer->context, copy, (char *)stage_buf_data(copy) + offset,
			      buffer->size, false, true);
}

PyMethodDef dlpack_functions[] = {
	{ "dlpack_copy", dlpack_copy, METH_VARARGS },
	{ "dlpack_record_stream", dlpack_record_stream, METH_VARARGS },
	{ "dlpack_view", dlpack_view, METH_VARARGS },
	{ "dlpack_export", dlpack_export, METH_VARARGS },
	{ "dlpack_inspect", dlpack_inspect, METH_O },
	{},
};
