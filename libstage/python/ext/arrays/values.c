/*
 * The usual values of a put, as arrays. This takes only what needs no judgement. _convert.py
 * defines what a put accepts, and words every error.
 */
#include "arrays.h"

#include <math.h>

/* Up to here, a double and a float hold every integer. */
#define EXACT_IN_DOUBLE (1LL << 53)
#define EXACT_IN_FLOAT	(1LL << 24)

#define STORE_IF_IT_FITS(type) (*(type *)to = number, *(type *)to == number)

static bool store_integer(void *to, long long number, uint32_t dtype)
{
	switch (dtype) {
	case STAGE_BOOL:
		return STORE_IF_IT_FITS(bool);
	case STAGE_INT8:
		return STORE_IF_IT_FITS(int8_t);
	case STAGE_INT16:
		return STORE_IF_IT_FITS(int16_t);
	case STAGE_INT32:
		return STORE_IF_IT_FITS(int32_t);
	case STAGE_INT64:
		return STORE_IF_IT_FITS(int64_t);
	case STAGE_UINT8:
		return STORE_IF_IT_FITS(uint8_t);
	case STAGE_UINT16:
		return STORE_IF_IT_FITS(uint16_t);
	case STAGE_UINT32:
		return STORE_IF_IT_FITS(uint32_t);
	case STAGE_UINT64:
		return number >= 0 && STORE_IF_IT_FITS(int64_t);
	case STAGE_FLOAT32:
		*(float *)to = (float)number;
		return number >= -EXACT_IN_FLOAT && number <= EXACT_IN_FLOAT;
	case STAGE_FLOAT64:
		*(double *)to = (double)number;
		return number >= -EXACT_IN_DOUBLE && number <= EXACT_IN_DOUBLE;
	default:
		return false;
	}
}

static bool store_float(void *to, double number, uint32_t dtype)
{
	if (dtype == STAGE_FLOAT64) {
		*(double *)to = number;
		return true;
	}
	if (dtype != STAGE_FLOAT32)
		return false;
	*(float *)to = (float)number;
	return isfinite(*(float *)to) || !isfinite(number);
}

/* Stores a scalar of NumPy's that has the dtype. */
static bool store_scalar(void *to, PyObject *scalar, size_t size)
{
	Py_buffer view;

	if (PyObject_GetBuffer(scalar, &view, PyBUF_SIMPLE))
		return false;
	memcpy(to, view.buf, size);
	PyBuffer_Release(&view);
	return true;
}

static bool is_number(PyObject *value, uint32_t dtype)
{
	return PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyBool_Check(value) ||
	       Py_TYPE(value) == dtype_table[dtype].scalar;
}

/* Runs no Python code. */
static bool store(void *to, PyObject *number, uint32_t dtype)
{
	long long integer;
	int overflow;

	if (PyFloat_CheckExact(number))
		return store_float(to, PyFloat_AsDouble(number), dtype);
	if (Py_TYPE(number) == dtype_table[dtype].scalar)
		return store_scalar(to, number, dtype_table[dtype].size);
	integer = PyLong_AsLongLongAndOverflow(number, &overflow);
	return !overflow && store_integer(to, integer, dtype);
}

static PyObject *from_number(PyObject *number, uint32_t dtype)
{
	struct array *array = array_new(dtype, 0, NULL);

	if (array && !store(array->data, number, dtype))
		Py_CLEAR(array);
	return (PyObject *)array;
}

static PyObject *from_numbers(PyObject *sequence, uint32_t dtype)
{
	bool list = PyList_CheckExact(sequence);
	int64_t nr = Py_SIZE(sequence);
	struct array *array = array_new(dtype, 1, &nr);

	for (Py_ssize_t i = 0; array && i < nr; i++) {
		PyObject *item = list ? PyList_GetItem(sequence, i) : PyTuple_GetItem(sequence, i);

		if (!item || !is_number(item, dtype) ||
		    !store(array->data + i * dtype_table[dtype].size, item, dtype))
			Py_CLEAR(array);
	}
	return (PyObject *)array;
}

static PyObject *from_bytes(PyObject *bytes)
{
	int64_t size = PyBytes_Size(bytes);

	return array_over(STAGE_UINT8, 1, &size, PyBytes_AsString(bytes), bytes, true);
}

static PyObject *convert(PyObject *value, uint32_t dtype)
{
	if (dtype_table[dtype].scalar && is_number(value, dtype))
		return from_number(value, dtype);
	if (dtype_table[dtype].scalar && (PyList_CheckExact(value) || PyTuple_CheckExact(value)))
		return from_numbers(value, dtype);
	if (dtype == STAGE_UINT8 && PyBytes_CheckExact(value))
		return from_bytes(value);
	return torch_as_array(value, dtype);
}

PyObject *value_as_array(PyObject *value, uint32_t dtype)
{
	const struct array *given = (struct array *)value;
	PyObject *array;

	if (dtype >= STAGE_STRING || !dtype_table[dtype].size)
		return NULL;
	if (Py_TYPE(value) == array_type) {
		bool fits = given->flags & ARRAY_CONTIGUOUS && given->ndim <= STAGE_MAX_DIMS &&
			    array_has_dtype(given, dtype);

		return fits ? Py_NewRef(value) : NULL;
	}
	array = convert(value, dtype);
	if (!array && PyErr_ExceptionMatches(PyExc_Exception))
		PyErr_Clear();
	return array;
}

bool value_as_scalar(PyObject *value, uint32_t dtype, void *to)
{
	if (dtype >= STAGE_STRING || !dtype_table[dtype].scalar || !is_number(value, dtype))
		return false;
	if (store(to, value, dtype))
		return true;
	PyErr_Clear();
	return false;
}

static PyObject *as_array(PyObject *module, PyObject *const *args, Py_ssize_t nr)
{
	unsigned long dtype;
	PyObject *array;

	if (nr != 2)
		return PyErr_Format(PyExc_TypeError, "as_array takes a value and a dtype's code");
	dtype = PyLong_AsUnsignedLong(args[1]);
	array = PyErr_Occurred() ? NULL : value_as_array(args[0], dtype);
	return array || PyErr_Occurred() ? array : Py_NewRef(Py_None);
}

/* Gives a list, or None unless every value is usual. */
static PyObject *as_arrays(PyObject *module, PyObject *args)
{
	PyObject *values, *arrays;
	unsigned int dtype;

	if (!PyArg_ParseTuple(args, "OI", &values, &dtype))
		return NULL;
	arrays = PySequence_List(values);
	for (Py_ssize_t i = 0; arrays && i < PyList_Size(arrays); i++) {
		PyObject *array = value_as_array(PyList_GetItem(arrays, i), dtype);

		if (!array || PyList_SetItem(arrays, i, array))
			Py_CLEAR(arrays);
	}
	return arrays || PyErr_Occurred() ? arrays : Py_NewRef(Py_None);
}

PyMethodDef value_functions[] = {
	{ "as_arrays", as_arrays, METH_VARARGS },
	{ "as_array", (PyCFunction)(void (*)(void))as_array, METH_FASTCALL },
	{},
};
