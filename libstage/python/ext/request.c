/* Preparing puts and reads, for direct calls and for Rings alike. */
#include "core.h"

int to_read_params(PyObject *params, void *out)
{
	struct request *request = out;
	Py_ssize_t nr = PyTuple_Size(params);

	if (nr != 4 && nr != 8)
		return !!PyErr_Format(PyExc_TypeError,
				      "a read has four parameters, and a batch eight");
	if (nr == 8) {
		request->terms.count = PyLong_AsUnsignedLong(PyTuple_GetItem(params, 4));
		request->terms.min_count = PyLong_AsUnsignedLong(PyTuple_GetItem(params, 5));
		request->terms.linger = PyLong_AsUnsignedLongLong(PyTuple_GetItem(params, 6));
		request->terms.ragged = PyLong_AsUnsignedLongLong(PyTuple_GetItem(params, 7));
	}
	request->mask = PyLong_AsUnsignedLongLong(PyTuple_GetItem(params, 0));
	request->opts.deadline = PyLong_AsUnsignedLongLong(PyTuple_GetItem(params, 1));
	request->opts.flags = PyLong_AsUnsignedLong(PyTuple_GetItem(params, 2));
	request->opts.max_bytes = PyLong_AsUnsignedLongLong(PyTuple_GetItem(params, 3));
	return !PyErr_Occurred();
}

bool request_parse(struct request *request)
{
	int overflow = 0;

	request->opts.size = sizeof(request->opts);
	for (uint64_t rest = request->mask; rest; rest &= rest - 1)
		request->fields[request->opts.nr_fields++] = __builtin_ctzll(rest);
	request->opts.fields = request->mask ? request->fields : NULL;
	if (Py_TYPE(request->key_object) == result_type)
		request->token = ((struct result *)request->key_object)->token;
	else if (request->key_object != Py_None)
		request->key = PyLong_AsLongLongAndOverflow(request->key_object, &overflow);
	if (overflow)
		raise_error(-EINVAL, "the key does not fit in 64 bits with a sign");
	return !PyErr_Occurred();
}

struct stage_sqe *sqe_begin(struct stage_ring *ring, uint64_t tag)
{
	struct stage_sqe *sqe = stage_ring_get_sqe(ring);

	if (sqe)
		sqe->user_data = tag;
	return sqe;
}

struct stage_sqe *sqe_begin_on(struct stage_ring *ring, const struct handle *handle, uint64_t tag)
{
	static const struct stage_opts no_ask = { sizeof(no_ask), STAGE_NO_ASK };

	if (handle->whole->has_window && stage_catch_up(handle->map, &no_ask) == -EAGAIN &&
	    stage_prep_catch_up(sqe_begin(ring, UNWANTED_TAG), handle->map))
		return NULL;
	return sqe_begin(ring, tag);
}

bool prep_may_retry(int ret)
{
	return ret == -EBUSY || ret == -ENOBUFS || ret == -EINTR;
}

static int submit_put(struct stage_ring *ring, struct stage_map *map, const struct request *request,
		      const struct put_tensors *put, uint64_t deadline)
{
	struct stage_sqe *sqe = sqe_begin_on(ring, request->handle, request->tag);
	int ret;

	if (request->key_object == Py_None)
		ret = stage_prep_append(sqe, map, put->tensors, put->nr, &request->opts);
	else if (request->token)
		ret = stage_prep_ack_with(sqe, map, request->token, put->tensors, put->nr,
					  &request->opts);
	else
		ret = stage_prep_put(sqe, map, request->key, put->tensors, put->nr, &request->opts);
	if (ret)
		return ret;
	/* An ack never parks. Its deadline only says when to give up. */
	sqe->deadline = request->token ? 0 : deadline;
	if (request->has_waited)
		sqe->flags |= STAGE_SQE_WAIT;
	/* Submit now, since a batch's next put may be slow to come. The wait reports a failure. */
	if (!request->batched || put->slow)
		stage_ring_submit(ring);
	return 0;
}

/* No slice may last past the deadline, or the next would begin a second grace. */
uint64_t prep_deadline(const struct context *context, uint64_t deadline)
{
	uint64_t slice_end = stage_deadline(SLICE);

	return deadline <= AT_ONCE || deadline > give_up_time(context, slice_end) ? slice_end :
										    deadline;
}

int prep_outcome(int ret, uint64_t given, uint64_t deadline)
{
	return ret == -ETIMEDOUT && given != deadline ? -EINTR : ret;
}

int queue_put(struct stage_ring *ring, struct request *request, const struct put_tensors *put)
{
	struct stage_map *map = request->handle->map;
	uint64_t deadline = request->opts.deadline;
	int ret;

	if (!put->slow)
		return submit_put(ring, map, request, put, deadline);
	request->opts.deadline = prep_deadline(request->handle->context, deadline);
	ret = UNLOCKED_ON(request->handle, submit_put(ring, map, request, put, deadline));
	ret = prep_outcome(ret, request->opts.deadline, deadline);
	request->opts.deadline = deadline;
	return ret;
}

static int put_blocking(struct stage_map *map, struct request *request,
			const struct put_tensors *put)
{
	if (request->key_object == Py_None)
		return stage_append(map, put->tensors, put->nr, &request->opts, &request->key);
	return stage_put(map, request->key, put->tensors, put->nr, &request->opts);
}

/* Makes a blocking call, because a request on a ring cannot wait for memory to copy into. */
PyObject *handle_put_waiting_for_memory(struct handle *handle, PyObject *args)
{
	struct request request = { .opts.flags = STAGE_WAIT };
	PyObject *values, *result = NULL;
	struct put_tensors put;

	if (!PyArg_ParseTuple(args, "OKKO", &request.key_object, &request.mask,
			      &request.opts.deadline, &values) ||
	    !request_parse(&request))
		return NULL;
	if (put_tensors_parse(&put, handle->context, values) && handle_is_open(handle)) {
		struct stage_map *map = handle->map;
		int ret =
			RESTARTING(handle, UNLOCKED_ON(handle, put_blocking(map, &request, &put)));

		result = ret ? raise_last(ret) : PyLong_FromLongLong(request.key);
	}
	put_tensors_release(&put);
	return result;
}

static int prep_read_batch(struct stage_sqe *sqe, struct stage_map *map, int op,
			   const struct request *request)
{
	int kind = op & ~ONLY_COUNT, ret;

	if (kind == STAGE_OP_POP_BATCH)
		ret = stage_prep_pop_many(sqe, map, &request->terms, &request->opts);
	else if (kind == OP_POP_COLUMNS)
		ret = stage_prep_pop_batch(sqe, map, &request->terms, &request->opts);
	else
		ret = stage_prep_lease_many(sqe, map, &request->terms, &request->opts);
	if (!ret && op & ONLY_COUNT)
		sqe->flags |= STAGE_SQE_ALL;
	return ret;
}

static int prep_read(struct stage_ring *ring, struct stage_map *map, int op,
		     const struct request *request)
{
	const struct stage_opts *opts = &request->opts;
	struct stage_sqe *sqe = sqe_begin_on(ring, request->handle, request->tag);

	if (request->terms.count)
		return prep_read_batch(sqe, map, op, request);
	if (request->key_object == Py_None)
		return op == STAGE_OP_LEASE ? stage_prep_leaseitem(sqe, map, opts) :
					      stage_prep_popitem(sqe, map, opts);
	if (op == OP_LATEST)
		return stage_prep_latest(sqe, map, request->key, opts);
	if (op == STAGE_OP_LEASE)
		return stage_prep_lease(sqe, map, request->key, opts);
	return op == STAGE_OP_GET ? stage_prep_get(sqe, map, request->key, opts) :
				    stage_prep_pop(sqe, map, request->key, opts);
}

int queue_read(struct stage_ring *ring, int op, struct request *request)
{
	struct stage_map *map = request->handle->map;

	if (!request->handle->on_gpu)
		return prep_read(ring, map, op, request);
	/* This may initialise CUDA. */
	request->opts.flags |= STAGE_IMPORT_FIRST;
	return UNLOCKED_ON(request->handle, prep_read(ring, map, op, request));
}
