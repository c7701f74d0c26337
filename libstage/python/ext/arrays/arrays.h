/*
 * NumPy's arrays, through its C ABI. What is used of that is the same in NumPy 1 and 2, and is
 * declared here so that building the extension does not need NumPy.
 */
#pragma once

#include "../core.h"

#define ARRAY_CONTIGUOUS 0x0001
#define ARRAY_OWNS_DATA	 0x0004
#define ARRAY_ALIGNED	 0x0100
#define ARRAY_WRITEABLE	 0x0400

/* The start of a PyArrayObject. */
struct array {
	PyObject ob_base;
	char *data;
	int ndim;
	Py_ssize_t *shape;
	Py_ssize_t *strides;
	PyObject *base;
	PyObject *descr;
	int flags;
	PyObject *weak_references;
};

struct dtype {
	PyObject *descr;      /* NumPy's dtype for it, or for unsigned integers of its size */
	PyTypeObject *scalar; /* NULL if NumPy lacks the dtype */
	size_t size;
	int dlpack; /* its type code there */
};

/* By enum stage_dtype. That of strings is blank. */
extern struct dtype dtype_table[STAGE_STRING + 1];
extern PyTypeObject *array_type;

/* Whether an array has the dtype, in the machine's byte order. */
bool array_has_dtype(const struct array *array, uint32_t dtype);
/* Makes an array with memory of its own, which is not cleared. */
struct array *array_new(uint32_t dtype, unsigned int ndim, const int64_t *shape);
/*
 * Copies a small @tensor into @array, if nobody else can see that and it is as a new one would be.
 */
bool array_refill(PyObject *array, const struct stage_tensor *tensor);
/* Makes a view of memory that @owner keeps. @strides are in bytes, or NULL for row-major. */
PyObject *array_strided(uint32_t dtype, unsigned int ndim, const int64_t *shape,
			const int64_t *strides, void *data, PyObject *owner, bool readonly);

static inline PyObject *array_over(uint32_t dtype, unsigned int ndim, const int64_t *shape,
				   void *data, PyObject *owner, bool readonly)
{
	return array_strided(dtype, ndim, shape, NULL, data, owner, readonly);
}

/*
 * Describes a result of value_as_array(). The shape is copied, since another thread may change it.
 */
static inline void array_describe(PyObject *object, uint32_t dtype, struct stage_tensor *tensor,
				  int64_t *shape)
{
	const struct array *array = (struct array *)object;
	size_t nbytes = dtype_table[dtype].size;

	for (int i = 0; i < array->ndim; i++)
		nbytes *= shape[i] = array->shape[i];
	*tensor = (struct stage_tensor){ array->data, NULL, shape, nbytes, array->ndim, dtype };
}

/* values.c */
/*
 * Gives a usual value as a contiguous array of the dtype's bits. Any other, mistakes included,
 * gives NULL and is left to _convert.py. Only an interrupt is raised.
 */
PyObject *value_as_array(PyObject *value, uint32_t dtype);

/* The same for a number that suits the dtype, whose bits go to @to. False for any other value. */
bool value_as_scalar(PyObject *value, uint32_t dtype, void *to);

/* torch.c. Returns as value_as_array(), for a plain tensor of PyTorch's in host memory. */
PyObject *torch_as_array(PyObject *value, uint32_t dtype);
