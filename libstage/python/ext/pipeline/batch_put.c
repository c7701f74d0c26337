/* Preparing a put of columns, whose Python form is _columns.Column. */
#include "../arrays/arrays.h"

struct put_columns {
	unsigned int nr;
	uint32_t nr_keys;
	Py_buffer keys; /* blank if the map picks them */
	bool names_device;
	struct stage_column columns[STAGE_MAX_FIELDS];
	/*
	 * For each column, its tensors and then their shapes. Each holds a reference to its buffer.
	 */
	struct stage_tensor *tensors[STAGE_MAX_FIELDS];
	size_t nr_tensors[STAGE_MAX_FIELDS];
};

static bool raise_malformed(void)
{
	if (!PyErr_Occurred())
		PyErr_SetString(PyExc_TypeError, "a column is malformed");
	return false;
}

/* @row is an array or a Value. Returns -1 if it has raised. */
static Py_ssize_t ndim_of(PyObject *row)
{
	PyObject *shape;

	if (Py_TYPE(row) == array_type)
		return ((struct array *)row)->ndim;
	shape = PyTuple_GetItem(row, 1);
	return shape ? PyTuple_Size(shape) : -1;
}

/* The memory stays where it is for as long as @row lives. */
static bool describe_row(struct stage_tensor *tensor, int64_t *shape, uint32_t dtype, PyObject *row)
{
	Py_buffer view = {};
	PyObject *array;
	bool done;

	if (Py_TYPE(row) != array_type) {
		done = value_parse(row, tensor, shape, &view);
		PyBuffer_Release(&view);
		return done;
	}
	array = value_as_array(row, dtype);
	if (!array) {
		raise_malformed();
		return false;
	}
	array_describe(array, dtype, tensor, shape);
	Py_DECREF(array);
	return true;
}

/* Describes a list of rows, as the tensors of the column that is being added. */
static bool describe_rows(struct put_columns *put, struct context *context, uint32_t dtype,
			  PyObject *rows)
{
	Py_ssize_t nr = PyList_Size(rows), dims = 0;
	struct stage_tensor *tensors;
	int64_t *shape;

	for (Py_ssize_t i = 0; i < nr; i++)
		dims += ndim_of(PyList_GetItem(rows, i));
	if (PyErr_Occurred())
		return false;
	tensors = malloc(nr * sizeof(*tensors) + dims * sizeof(*shape));
	if (!tensors)
		return PyErr_NoMemory();
	put->tensors[put->nr] = tensors;
	shape = (int64_t *)&tensors[nr];
	for (struct stage_tensor *tensor = tensors; tensor < tensors + nr; tensor++) {
		if (!describe_row(tensor, shape, dtype, PyList_GetItem(rows, tensor - tensors)))
			return false;
		shape += tensor->ndim;
		put->names_device |= tensor->device_type;
		tensor_find_buffer(tensor, context);
		put->nr_tensors[put->nr]++;
	}
	return true;
}

static bool add_column(struct put_columns *put, struct context *context, uint32_t dtype,
		       PyObject *given)
{
	struct stage_column *column = &put->columns[put->nr];
	PyObject *unused, *values, *rows;
	const char *offsets;
	Py_ssize_t size;
	bool done;

	if (!PyArg_ParseTuple(given, "OOz#O", &unused, &values, &offsets, &size, &rows))
		return false;
	if (rows != Py_None ? PyList_Size(rows) != put->nr_keys :
			      offsets && (size_t)size != (put->nr_keys + 1UL) * sizeof(int64_t))
		return raise_malformed();
	rows = rows == Py_None ? Py_BuildValue("[O]", values) : Py_NewRef(rows);
	done = rows && describe_rows(put, context, dtype, rows);
	Py_XDECREF(rows);
	if (done && values == Py_None)
		*column = (struct stage_column){ .rows = put->tensors[put->nr] };
	else if (done)
		*column = (struct stage_column){ *put->tensors[put->nr], (const int64_t *)offsets };
	return done;
}

/* Call release_columns() whatever this returns. */
static bool parse_columns(struct put_columns *put, const struct request *request, PyObject *keys,
			  PyObject *columns)
{
	Py_ssize_t nr = PyList_Size(columns);
	const struct stage_map_desc *desc;

	if ((keys != Py_None && PyObject_GetBuffer(keys, &put->keys, PyBUF_SIMPLE)) ||
	    !handle_is_open(request->handle))
		return false;
	if (put->keys.obj && (size_t)put->keys.len != put->nr_keys * sizeof(int64_t))
		return raise_malformed();
	desc = stage_map_describe(request->handle->map);
	if (!put->nr_keys || nr != (request->opts.nr_fields ?: desc->nr_fields))
		return raise_malformed();
	for (; put->nr < nr; put->nr++) {
		unsigned int field =
			request->mask ? (unsigned int)request->fields[put->nr] : put->nr;

		if (field >= desc->nr_fields ||
		    !add_column(put, request->handle->context, desc->fields[field].dtype,
				PyList_GetItem(columns, put->nr)))
			return raise_malformed();
	}
	return true;
}

static void release_columns(struct put_columns *put)
{
	for (unsigned int i = 0; i < STAGE_MAX_FIELDS && put->tensors[i]; i++) {
		for (size_t row = 0; row < put->nr_tensors[i]; row++)
			stage_buf_release(put->tensors[i][row].buf);
		free(put->tensors[i]);
	}
	PyBuffer_Release(&put->keys);
}

/* After -EAGAIN, *@wanted is the size of the buffer to give as @room. */
static int submit_columns(struct stage_ring *ring, struct stage_map *map,
			  const struct request *request, const struct put_columns *put,
			  struct stage_buf *room, uint64_t *wanted)
{
	struct stage_sqe *sqe = sqe_begin_on(ring, request->handle, request->tag);
	struct stage_opts opts = request->opts;
	int ret;

	opts.deadline = prep_deadline(request->handle->context, opts.deadline);
	ret = stage_prep_put_batch(sqe, map, put->keys.buf, put->nr_keys, put->columns, put->nr,
				   room, &opts);
	if (ret == -EAGAIN)
		*wanted = sqe->value;
	if (ret)
		return prep_outcome(ret, opts.deadline, request->opts.deadline);
	sqe->deadline = request->opts.deadline;
	stage_ring_submit(ring);
	return 0;
}

static int queue_columns(struct stage_ring *ring, const struct request *request,
			 const struct put_columns *put, PyObject *room)
{
	PyObject *given = PyList_GetItem(room, 0), *next;
	struct stage_map *map = request->handle->map;
	struct stage_buf *buf;
	uint64_t wanted = 0;
	int ret;

	if (!given || !handle_is_open(request->handle))
		return -EINVAL;
	buf = Py_TYPE(given) == buffer_type ? ((struct buffer *)given)->buf : NULL;
	ret = UNLOCKED_ON(request->handle, submit_columns(ring, map, request, put, buf, &wanted));
	if (ret && !wanted)
		return ret;
	next = wanted ? PyLong_FromUnsignedLongLong(wanted) : Py_NewRef(Py_None);
	return next && !PyList_SetItem(room, 0, next) ? ret : -ENOMEM;
}

int queue_put_batch(struct stage_ring *ring, struct request *request, PyObject *keys,
		    uint32_t nr_keys, PyObject *columns, PyObject *room)
{
	struct put_columns put = { .nr_keys = nr_keys };
	int ret = -EINVAL;

	if (parse_columns(&put, request, keys, columns))
		ret = queue_columns(ring, request, &put, room);
	release_columns(&put);
	return ret;
}

static int post_once(struct stage_map *map, struct stage_opts *opts, void *arg)
{
	const struct put_columns *put = arg;

	return stage_put_batch(map, put->keys.buf, put->nr_keys, put->columns, put->nr, opts, NULL);
}

static PyObject *post_columns(struct request *request, struct put_columns *put)
{
	struct handle *handle = request->handle;
	int ret;

	if (!handle->posts || put->names_device)
		return await_posted_batches(handle, request->opts.deadline) ? Py_NewRef(Py_False) :
									      NULL;
	handle->posted_batches = true;
	ret = call_posting(handle, post_once, &request->opts, put);
	return ret ? raise_last(ret) : Py_NewRef(Py_True);
}

/* Gives False for a batch that has to wait for its answer. */
PyObject *handle_post_batch(struct handle *handle, PyObject *args)
{
	struct request request = { .handle = handle, .key_object = Py_None };
	PyObject *keys, *columns, *posted = NULL;
	struct put_columns put = {};

	if (!PyArg_ParseTuple(args, "OIKO!K", &keys, &put.nr_keys, &request.mask, &PyList_Type,
			      &columns, &request.opts.deadline) ||
	    !request_parse(&request))
		return NULL;
	if (parse_columns(&put, &request, keys, columns))
		posted = post_columns(&request, &put);
	release_columns(&put);
	return posted;
}
