/*
 * The usual puts, reads and allocations, with their arguments as the user gave them. They leave any
 * other call, mistakes included, to the general path in Python. A put says so by giving
 * NotImplemented, and the others by None.
 */
#include "arrays/arrays.h"

#include <pthread.h>

#define LONGEST_TIMEOUT 4294967296.0

static PyObject *timeout_name, *max_bytes_name;
unsigned int nr_forks;

static void count_fork(void)
{
	nr_forks++;
}

bool usual_init(void)
{
	timeout_name = PyUnicode_InternFromString("timeout");
	max_bytes_name = timeout_name ? PyUnicode_InternFromString("max_bytes") : NULL;
	if (max_bytes_name && pthread_atfork(NULL, NULL, count_fork))
		return PyErr_NoMemory();
	return max_bytes_name;
}

/* A forked child, and a handle that is closed, must go through Map._open(). */
static bool is_usable(const struct handle *handle)
{
	return handle->context->nr_forks == nr_forks && !handle_closed(handle);
}

/* As _connection.deadline_after(). */
static bool parse_timeout(PyObject *timeout, uint64_t *deadline)
{
	double seconds;
	int overflow;

	if (timeout == Py_None)
		return true;
	if (PyFloat_CheckExact(timeout))
		seconds = PyFloat_AsDouble(timeout);
	else if (PyLong_CheckExact(timeout))
		seconds = (double)PyLong_AsLongAndOverflow(timeout, &overflow);
	else
		return false;
	if (!(seconds >= 0 && seconds <= LONGEST_TIMEOUT))
		return false;
	*deadline = seconds ? stage_deadline((uint64_t)(seconds * 1e9)) : AT_ONCE;
	return true;
}

bool request_of_usual_key(struct request *request, struct handle *handle, PyObject *key)
{
	int overflow = 0;

	/* Its list of fields is long, and is read only as far as it is filled. */
	memset(request, 0, offsetof(struct request, fields));
	request->opts.size = sizeof(request->opts);
	request->handle = handle;
	request->key_object = key;
	if (PyLong_CheckExact(key))
		request->key = PyLong_AsLongLongAndOverflow(key, &overflow);
	else if (key != Py_None)
		return false;
	return !overflow;
}

static PyObject *declined(void)
{
	return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyObject *handle_put_usual(struct handle *handle, PyObject *const *args, Py_ssize_t nr)
{
	struct request request;
	struct put_tensors put;
	PyObject *key;

	if (nr != 4)
		return PyErr_Format(PyExc_TypeError,
				    "put_usual takes a key, values, a timeout and flags");
	if (!is_usable(handle) || !request_of_usual_key(&request, handle, args[0]) ||
	    !parse_timeout(args[2], &request.opts.deadline))
		return Py_NewRef(Py_NotImplemented);
	request.opts.flags = PyLong_AsUnsignedLong(args[3]);
	if (put_tensors_of_usual(&put, &request, args[1]))
		key = make_put(&request, &put);
	else
		key = PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented);
	put_tensors_release(&put);
	return key;
}

static bool parse_size(PyObject *number, uint64_t *size)
{
	int overflow;
	long long value =
		PyLong_CheckExact(number) ? PyLong_AsLongLongAndOverflow(number, &overflow) : -1;

	*size = value;
	return value >= 0;
}

/* The names of keywords that are spelled out in a call are interned. */
static bool parse_options(PyObject *options, struct stage_opts *opts)
{
	PyObject *name, *value;

	for (Py_ssize_t at = 0; PyDict_Next(options, &at, &name, &value);)
		if (!(name == timeout_name && parse_timeout(value, &opts->deadline)) &&
		    !(name == max_bytes_name && parse_size(value, &opts->max_bytes)))
			return false;
	return true;
}

/* In the hosting process, a small tuple that is ready takes no ring. NULL if that fails. */
static struct stage_tuple *pop_at_once(const struct request *request)
{
	static const struct stage_opts no_ask = { sizeof(no_ask), STAGE_NO_ASK };
	struct stage_map *map = request->handle->map;
	struct stage_tuple *tuple = NULL;

	if (!request->handle->context->hosts || !request->handle->last_was_small ||
	    request->opts.max_bytes)
		return NULL;
	if (request->key_object == Py_None)
		stage_popitem(map, &no_ask, &tuple);
	else
		stage_pop(map, request->key, &no_ask, &tuple);
	return tuple;
}

static bool parse_read(struct request *request, struct handle *handle, PyObject *key,
		       PyObject *options)
{
	return handle->tuple_type && is_usable(handle) &&
	       request_of_usual_key(request, handle, key) && parse_options(options, &request->opts);
}

PyObject *pop_item_usual(struct handle *handle, PyObject *key, PyObject *options, PyObject **spare)
{
	struct stage_tuple *tuple;
	struct request request;
	PyObject *result, *item;

	if (!parse_read(&request, handle, key, options))
		return declined();
	tuple = pop_at_once(&request);
	if (tuple)
		return item_of_whole(handle, tuple, key, spare);
	result = run_read(&request, STAGE_OP_POP);
	item = result ? result_keep_as((struct result *)result, key) : NULL;
	Py_XDECREF(result);
	return item;
}

PyObject *handle_read_usual(struct handle *handle, PyObject *const *args, Py_ssize_t nr)
{
	struct stage_tuple *tuple;
	struct request request;
	int op;

	if (nr != 3)
		return PyErr_Format(PyExc_TypeError, "read_usual takes an op, a key and options");
	op = (int)PyLong_AsLong(args[0]);
	if (!parse_read(&request, handle, args[1], args[2]))
		return declined();
	tuple = op == STAGE_OP_POP ? pop_at_once(&request) : NULL;
	return tuple ? result_of_read(handle->context, handle, true, tuple) :
		       run_read(&request, op);
}

/* The index of the field that an integer or an interned name stands for, or -1. */
static int find_field(const struct handle *handle, PyObject *field)
{
	uint64_t index;

	if (parse_size(field, &index))
		return index < handle->nr_fields ? (int)index : -1;
	for (unsigned int i = 0; field != Py_None && i < handle->nr_fields; i++)
		if (field == PyTuple_GetItem(handle->field_names, i))
			return (int)i;
	return -1;
}

static bool parse_fields(const struct handle *handle, PyObject *fields, __u64 *mask)
{
	bool list = PyList_CheckExact(fields);

	if (!list && !PyTuple_CheckExact(fields))
		return false;
	for (Py_ssize_t i = 0; i < Py_SIZE(fields); i++) {
		int field =
			find_field(handle, (list ? PyList_GetItem : PyTuple_GetItem)(fields, i));

		if (field < 0 || *mask & 1ULL << field)
			return false;
		*mask |= 1ULL << field;
	}
	return true;
}

/* Takes the count, the min_count, the ragged fields and the options of one that does not linger. */
PyObject *handle_pop_batch_usual(struct handle *handle, PyObject *const *args, Py_ssize_t nr)
{
	uint64_t count, min_count;
	struct request request;

	if (nr != 4)
		return PyErr_Format(PyExc_TypeError,
				    "pop_batch_usual takes two counts, fields and options");
	if (!parse_read(&request, handle, Py_None, args[3]) || !parse_size(args[0], &count) ||
	    !parse_size(args[1], &min_count) || !min_count || min_count > count ||
	    count > STAGE_MAX_BATCH || !parse_fields(handle, args[2], &request.terms.ragged))
		return declined();
	request.terms.count = count;
	request.terms.min_count = min_count;
	return run_read(&request, OP_POP_COLUMNS);
}

/* Gives the number of dimensions, or -1. */
static int parse_shape(PyObject *given, int64_t *shape, int64_t *size)
{
	bool tuple = PyTuple_Check(given), list = PyList_CheckExact(given);
	Py_ssize_t ndim = tuple || list ? Py_SIZE(given) : 1;
	int overflow;

	for (Py_ssize_t i = 0; i < ndim; i++) {
		PyObject *dim = tuple ? PyTuple_GetItem(given, i) :
				list  ? PyList_GetItem(given, i) :
					given;

		if (i == STAGE_MAX_DIMS || !PyLong_CheckExact(dim))
			return -1;
		shape[i] = PyLong_AsLongLongAndOverflow(dim, &overflow);
		if (shape[i] <= 0 || __builtin_mul_overflow(*size, shape[i], size))
			return -1;
	}
	return (int)ndim;
}

PyObject *context_empty_usual(struct context *context, PyObject *const *args, Py_ssize_t nr)
{
	static const struct stage_opts no_ask = { sizeof(no_ask), STAGE_NO_ASK };
	int64_t shape[STAGE_MAX_DIMS], size;
	struct stage_ctx *ctx = context->ctx;
	PyObject *buffer, *array;
	struct stage_buf *buf;
	unsigned long dtype;
	int ndim, ret;

	if (nr != 2)
		return PyErr_Format(PyExc_TypeError,
				    "empty_usual takes a shape and a dtype's code");
	dtype = PyLong_AsUnsignedLong(args[1]);
	if (dtype >= STAGE_STRING || !dtype_table[dtype].scalar || context->closed)
		return declined();
	size = (int64_t)dtype_table[dtype].size;
	ndim = parse_shape(args[0], shape, &size);
	if (ndim < 0)
		return declined();
	/* Most need no answer from another process, and a watch would add a tenth to them. */
	ret = UNLOCKED(context, stage_buf_alloc(ctx, size, &no_ask, &buf));
	if ((ret == -EAGAIN || ret == -EINTR) && !PyErr_CheckSignals() && context_is_open(context))
		ret = RESTARTING(context,
				 UNLOCKED(context, stage_buf_alloc(ctx, size, NULL, &buf)));
	if (ret)
		return raise_last(ret);
	buffer = buffer_new(context, buf, false, false);
	array = buffer ? array_over(dtype, ndim, shape, stage_buf_data(buf), buffer, false) : NULL;
	Py_XDECREF(buffer);
	return array;
}
