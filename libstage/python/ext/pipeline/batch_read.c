/* The Result of a read of several keys, and the rows of a ragged column. */
#include "../arrays/arrays.h"

static void release_batch(PyObject *capsule)
{
	stage_batch_release(batch_of(capsule));
}

PyObject *integers_new(const int64_t *integers, int64_t nr)
{
	struct array *array = array_new(STAGE_INT64, 1, &nr);

	if (array)
		memcpy(array->data, integers, nr * sizeof(*integers));
	return (PyObject *)array;
}

/* As tensor_to_python(), but a large column in the batch's own memory is not copied again. */
static PyObject *column_to_python(struct context *context, struct result *result,
				  const struct stage_tensor *values)
{
	bool shared = values->flags & STAGE_TENSOR_SHARED;
	int64_t size = (int64_t)values->nbytes;

	if (values->buf || size <= STAGE_MAX_INLINE)
		return tensor_to_python(context, values, &result->any_raw);
	if (dtype_table[values->dtype].scalar)
		return array_over(values->dtype, values->ndim, values->shape, values->data,
				  result->batch, shared);
	result->any_raw = true;
	return Py_BuildValue("NNiO", shape_new(values->shape, values->ndim),
			     array_over(STAGE_UINT8, 1, &size, values->data, result->batch, shared),
			     -1, shared ? Py_True : Py_False);
}

static PyTypeObject *ragged_type;
static PyObject *values_name, *offsets_name;

/* Takes over @values, even if it fails. They may be raw, as a Result's tensors are. */
static PyObject *ragged_new(PyObject *values, const int64_t *offsets, uint32_t nr_rows)
{
	PyObject *array = integers_new(offsets, nr_rows + 1L);
	PyObject *ragged = array ? PyType_GenericAlloc(ragged_type, 0) : NULL;

	if (ragged && (PyObject_SetAttr(ragged, values_name, values) ||
		       PyObject_SetAttr(ragged, offsets_name, array)))
		Py_CLEAR(ragged);
	Py_XDECREF(array);
	Py_DECREF(values);
	return ragged;
}

static bool add_columns(struct result *result, struct handle *handle,
			const struct stage_batch *batch)
{
	for (uint32_t i = 0; i < batch->nr_columns; i++)
		result->mask |= 1ULL << batch->columns[i].values.field;
	if (!result_make_tensors(result, handle, batch->nr_columns))
		return false;
	for (uint32_t i = 0; i < batch->nr_columns; i++) {
		const struct stage_column *column = &batch->columns[i];
		PyObject *values = column_to_python(handle->context, result, &column->values);

		if (values && column->offsets)
			values = ragged_new(values, column->offsets, batch->nr_keys);
		if (!values || PyTuple_SetItem(result->tensors, i, values))
			return false;
	}
	return true;
}

static bool add_rows(struct result *result, struct handle *handle, const struct stage_batch *batch)
{
	result->rows = PyTuple_New(batch->nr_keys);
	result->named = true;
	for (uint32_t i = 0; result->rows && i < batch->nr_keys; i++) {
		struct stage_tuple *tuple;
		struct result *row;
		int ret = stage_batch_tuple(batch, i, &tuple);

		if (ret)
			return raise_last(ret);
		row = (struct result *)result_of_read(handle->context, handle, false, tuple);
		if (!row || PyTuple_SetItem(result->rows, i, (PyObject *)row))
			return false;
		result->mask = !i || result->mask == row->mask ? row->mask : 0;
		result->any_raw |= row->any_raw;
		result->named &= row->named;
	}
	return result->rows;
}

PyObject *result_of_batch(struct handle *handle, struct stage_batch *batch)
{
	struct result *result = (struct result *)PyType_GenericAlloc(result_type, 0);
	PyObject *capsule = result ? PyCapsule_New(batch, NULL, release_batch) : NULL;
	bool done;

	if (!capsule) {
		stage_batch_release(batch);
		Py_XDECREF((PyObject *)result);
		return NULL;
	}
	result->batch = capsule;
	result->keys = integers_new(batch->keys, batch->nr_keys);
	done = result->keys && (batch->nr_columns ? add_columns(result, handle, batch) :
						    add_rows(result, handle, batch));
	result_own(result, handle);
	if (!done)
		Py_CLEAR(result);
	return (PyObject *)result;
}

void batch_hand_over(struct result *result)
{
	Py_ssize_t nr = result->rows ? PyTuple_Size(result->rows) : 0;

	stage_batch_trim(batch_of(result->batch));
	for (Py_ssize_t i = 0; i < nr; i++) {
		struct result *row = (struct result *)PyTuple_GetItem(result->rows, i);

		if (!row->token)
			break;
		row->handle = (struct handle *)Py_NewRef((PyObject *)result->handle);
	}
	/* Each lease now lasts for as long as its own holder keeps it. */
	Py_CLEAR(result->rows);
}

/* Returns 0 unless NumPy has the array's dtype, and it is one of ours. */
static uint32_t dtype_of(const struct array *array)
{
	for (uint32_t dtype = STAGE_BOOL; dtype < STAGE_STRING; dtype++)
		if (dtype_table[dtype].scalar && dtype_table[dtype].descr == array->descr)
			return dtype;
	return 0;
}

/*
 * Rows: the iterator over a Ragged. As zip() does with its tuple, it points a view at the next row
 * if the loop has let go of it. It keeps two, since the loop still holds the last.
 */
struct rows {
	PyObject ob_base;
	struct array *values, *offsets; /* private views, whose shapes nobody can change */
	struct array *given[2];
	PyObject *base; /* theirs; not a reference */
	uint32_t dtype;
	Py_ssize_t next;
};

/* Whether nobody else can see a row that was given earlier, and it is still as it was made. */
static bool can_reuse(const struct rows *self, const struct array *row)
{
	const struct array *values = self->values;

	return row && Py_REFCNT((PyObject *)row) == 1 && !row->weak_references &&
	       row->base == self->base && row->descr == values->descr &&
	       row->flags == values->flags && row->ndim == 1 && values->ndim == 1 &&
	       row->strides[0] == values->strides[0];
}

static PyObject *row_new(const struct rows *self, char *data, int64_t length)
{
	int64_t shape[STAGE_MAX_DIMS], strides[STAGE_MAX_DIMS];
	struct array *values = self->values;

	for (int i = 0; i < values->ndim; i++) {
		shape[i] = values->shape[i];
		strides[i] = values->strides[i];
	}
	shape[0] = length;
	return array_strided(self->dtype, values->ndim, shape, strides, data, (PyObject *)values,
			     !(values->flags & ARRAY_WRITEABLE));
}

static PyObject *rows_next(struct rows *self)
{
	const int64_t *offsets = (const int64_t *)self->offsets->data;
	struct array **given = &self->given[self->next % 2], *row = *given;
	int64_t start, end;
	char *data;

	if (self->next + 1 >= self->offsets->shape[0])
		return NULL;
	start = offsets[self->next++];
	end = offsets[self->next];
	if (start < 0 || start > end || end > self->values->shape[0])
		return raise_error(-EINVAL, "a Ragged's offsets no longer fit its values");
	data = self->values->data + start * self->values->strides[0];
	if (can_reuse(self, row)) {
		row->data = data;
		row->shape[0] = end - start;
		return Py_NewRef((PyObject *)row);
	}
	/* Dropping the old one can run a weak reference's callback, which may iterate too. */
	row = (struct array *)row_new(self, data, end - start);
	if (row) {
		struct array *old = *given;

		self->base = row->base;
		*given = (struct array *)Py_NewRef((PyObject *)row);
		Py_XDECREF((PyObject *)old);
	}
	return (PyObject *)row;
}

static void rows_dealloc(struct rows *self)
{
	Py_XDECREF((PyObject *)self->values);
	Py_XDECREF((PyObject *)self->offsets);
	Py_XDECREF((PyObject *)self->given[0]);
	Py_XDECREF((PyObject *)self->given[1]);
	object_free(self);
}

static PyType_Slot rows_slots[] = {
	{ Py_tp_dealloc, rows_dealloc },
	{ Py_tp_iter, PyObject_SelfIter },
	{ Py_tp_iternext, rows_next },
	{},
};

static PyType_Spec rows_spec = {
	"libstage._core.Rows",
	sizeof(struct rows),
	0,
	Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
	rows_slots,
};

static PyObject *rows_new(PyObject *values, PyObject *offsets, uint32_t dtype)
{
	static PyTypeObject *type;
	struct rows *self;

	type = type ?: (PyTypeObject *)PyType_FromSpec(&rows_spec);
	self = type ? (struct rows *)PyType_GenericAlloc(type, 0) : NULL;
	if (!self)
		return NULL;
	self->dtype = dtype;
	self->values = (struct array *)PyObject_GetItem(values, Py_Ellipsis);
	self->offsets =
		self->values ? (struct array *)PyObject_GetItem(offsets, Py_Ellipsis) : NULL;
	if (!self->offsets)
		Py_CLEAR(self);
	return (PyObject *)self;
}

/* Gives an iterator over views of the rows of a Ragged, or None unless both its parts are usual. */
static PyObject *ragged_rows(PyObject *module, PyObject *args)
{
	struct array *values, *offsets;
	uint32_t dtype;

	if (!PyArg_ParseTuple(args, "OO", &values, &offsets))
		return NULL;
	if (Py_TYPE((PyObject *)values) != array_type || Py_TYPE((PyObject *)offsets) != array_type)
		return Py_NewRef(Py_None);
	dtype = dtype_of(values);
	if (!dtype || !values->ndim || values->ndim > STAGE_MAX_DIMS || offsets->ndim != 1 ||
	    !offsets->shape[0] || !(offsets->flags & ARRAY_CONTIGUOUS) ||
	    (uintptr_t)offsets->data % sizeof(int64_t) || dtype_of(offsets) != STAGE_INT64)
		return Py_NewRef(Py_None);
	return rows_new((PyObject *)values, (PyObject *)offsets, dtype);
}

static PyObject *use_ragged(PyObject *module, PyObject *type)
{
	ragged_type = (PyTypeObject *)Py_NewRef(type);
	values_name = PyUnicode_InternFromString("values");
	offsets_name = values_name ? PyUnicode_InternFromString("offsets") : NULL;
	return offsets_name ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef ragged_functions[] = {
	{ "use_ragged", use_ragged, METH_O },
	{ "ragged_rows", ragged_rows, METH_VARARGS },
	{},
};
