/* Direct calls: a blocking put, read or end of a lease, as one request on a borrowed call ring. */
#include "core.h"

struct call {
	struct context *context;
	struct handle *handle;
	struct call_ring *call_ring;
	uint64_t tag, give_up;
};

static bool call_begin(struct call *call, struct handle *handle, uint64_t deadline)
{
	struct context *context = handle->context;

	if (!handle_is_open(handle))
		return false;
	*call = (struct call){ context, handle, call_ring_borrow(context), ++context->last_tag,
			       give_up_time(context, deadline) };
	if (call->call_ring)
		return true;
	call->call_ring = call_ring_new(context, handle, SMALL_RING, deadline);
	if (call->call_ring && !handle_is_open(handle)) {
		call_ring_release(context, call->call_ring);
		return false;
	}
	return call->call_ring;
}

/* Gives the call's completion if it has come. Those of calls that gave up are dropped. */
static const struct stage_cqe *look(struct call *call)
{
	const struct stage_cqe *cqe;

	while (call->context->ctx && (cqe = stage_ring_peek_cqe(call->call_ring->ring))) {
		if (cqe->user_data == call->tag)
			return cqe;
		call_ring_drop(call->context, call->call_ring);
	}
	return NULL;
}

/* Returns 0, or why the call must stop. After -EINTR, a signal's handler has raised. */
static int check_stop(struct call *call)
{
	if (PyErr_CheckSignals())
		return -EINTR;
	if (handle_closed(call->handle))
		return -EBADF;
	return call->give_up && stage_deadline(0) >= call->give_up ? -ETIMEDOUT : 0;
}

/* Sleeps once, and returns as check_stop(). */
static int sleep_once(struct call *call)
{
	int ret = call->context->ctx ?
			  call_ring_sleep(call->context, call->call_ring, call->give_up) :
			  -1;

	if (ret == -ECONNRESET)
		return ret;
	return ret >= 0 ? 0 : check_stop(call);
}

static PyObject *raise_stop(struct call *call, int why)
{
	if (why == -EBADF && !handle_is_open(call->handle))
		return NULL;
	if (why == -ETIMEDOUT)
		return raise_error(why, "timed out: the server does not answer");
	if (why == -EINPROGRESS)
		return raise_unanswered();
	return raise_last(why);
}

/* For a prep that returned @ret. Returns whether to try it again, and otherwise has raised. */
static bool retry_prep(struct call *call, int ret)
{
	if (!prep_may_retry(ret))
		return raise_last(ret);
	/* The ring is full of requests that were given up, and that the server has yet to see. */
	ret = ret == -EBUSY || ret == -ENOBUFS ? sleep_once(call) : 0;
	if (!ret) {
		look(call);
		ret = check_stop(call);
	}
	return !ret || raise_stop(call, ret);
}

/* Returns 0 once the completion is there, or why it stopped waiting. */
static int await(struct call *call)
{
	int ret = 0;

	if (call->context->ctx)
		stage_ring_submit(call->call_ring->ring);
	while (!ret && !look(call))
		ret = sleep_once(call);
	return ret;
}

/* Waits a moment for the completion, through signals and closes, but not past the grace. */
static const struct stage_cqe *linger(struct call *call)
{
	uint64_t until = moment_end(call->context);
	const struct stage_cqe *cqe;

	if (call->give_up && call->give_up < until)
		until = call->give_up;
	while (!(cqe = look(call)) && call->context->ctx && stage_deadline(0) < until)
		if (call_ring_sleep(call->context, call->call_ring, until) == -ECONNRESET)
			break;
	return cqe;
}

static PyObject *give_up(struct call *call, int why, bool is_put)
{
	struct pending_error error;
	const struct stage_cqe *cqe;
	int not_begun;

	if (why == -ECONNRESET || !call->context->ctx)
		return raise_stop(call, why);
	if (why != -EINTR && look(call))
		return call_ring_take(call->context, call->call_ring, call->handle, true);
	PyErr_Fetch(&error.type, &error.value, &error.traceback);
	not_begun = call_ring_give_up(call->call_ring, call->tag, (PyObject *)call->handle);
	cqe = why == -ETIMEDOUT ? NULL : linger(call);
	if (is_put && why != -EINTR && (cqe ? !cqe->res : not_begun <= 0))
		why = cqe ? 0 : -EINPROGRESS;
	if (!why)
		return call_ring_take(call->context, call->call_ring, call->handle, true);
	call->tag = 0;
	look(call);
	PyErr_Restore(error.type, error.value, error.traceback);
	return raise_stop(call, why);
}

static PyObject *call_finish(struct call *call, bool is_put)
{
	int ret = await(call);

	return ret ? give_up(call, ret, is_put) :
		     call_ring_take(call->context, call->call_ring, call->handle, true);
}

PyObject *run_put(struct request *request, const struct put_tensors *put)
{
	PyObject *key = NULL;
	struct call call;
	int ret;

	if (!call_begin(&call, request->handle, request->opts.deadline))
		return NULL;
	request->tag = call.tag;
	while ((ret = queue_put(call.call_ring->ring, request, put)) && retry_prep(&call, ret))
		;
	if (!ret)
		key = call_finish(&call, true);
	call_ring_release(call.context, call.call_ring);
	return key;
}

PyObject *make_put(struct request *request, const struct put_tensors *put)
{
	if (request->handle->posts && !request->token)
		return post_put(request, put);
	if (request->opts.flags & STAGE_NO_ASK)
		return Py_NewRef(Py_NotImplemented);
	/* A request on a ring cannot wait for memory. Map.put() sees to that. */
	request->opts.flags = 0;
	return run_put(request, put);
}

PyObject *run_read(struct request *request, int op)
{
	PyObject *result = NULL;
	struct call call;
	int ret;

	if (!call_begin(&call, request->handle, request->opts.deadline))
		return NULL;
	request->tag = call.tag;
	while ((ret = queue_read(call.call_ring->ring, op, request)) && retry_prep(&call, ret))
		;
	if (!ret)
		result = call_finish(&call, false);
	call_ring_release(call.context, call.call_ring);
	return result;
}

PyObject *handle_put(struct handle *handle, PyObject *const *args, Py_ssize_t nr)
{
	struct request request = { .handle = handle };
	struct put_tensors put;
	PyObject *key;

	if (nr != 5)
		return PyErr_Format(PyExc_TypeError,
				    "put takes a key, values, a deadline, a mask and flags");
	request.key_object = args[0];
	request.opts.deadline = PyLong_AsUnsignedLongLong(args[2]);
	request.mask = PyLong_AsUnsignedLongLong(args[3]);
	request.opts.flags = PyLong_AsUnsignedLong(args[4]);
	if (!request_parse(&request) || !handle_is_open(handle))
		return NULL;
	key = put_tensors_parse(&put, handle->context, args[1]) ? make_put(&request, &put) : NULL;
	put_tensors_release(&put);
	return key;
}

PyObject *handle_read(struct handle *handle, PyObject *const *args, Py_ssize_t nr)
{
	struct request request = { .handle = handle };
	int op;

	if (nr != 3)
		return PyErr_Format(PyExc_TypeError, "read takes an op, a key and params");
	op = PyLong_AsLong(args[0]);
	request.key_object = args[1];
	if (!to_read_params(args[2], &request) || !request_parse(&request))
		return NULL;
	return run_read(&request, op);
}

/* The request is never given up: if no answer comes, the server finds it later. */
static bool await_end(struct call *call, bool answer_needed)
{
	PyObject *outcome;
	int ret;

	stage_ring_submit(call->call_ring->ring);
	if (!answer_needed) {
		/* With earlier requests unanswered, the server has had its moment. */
		if (stage_ring_in_flight(call->call_ring->ring) == 1 && linger(call))
			call_ring_drop(call->context, call->call_ring);
		return true;
	}
	ret = await(call);
	if (ret && (ret == -EINTR || !linger(call)))
		return raise_stop(call, ret == -ETIMEDOUT ? -EINPROGRESS : ret);
	outcome = call_ring_take(call->context, call->call_ring, NULL, true);
	Py_XDECREF(outcome);
	return outcome;
}

bool result_end(struct result *result, enum ending ending, bool answer_needed)
{
	struct handle *handle = handle_reopen(result->handle);
	struct call call = {};
	bool done, queued = false;
	uint64_t deadline;

	if (!handle) {
		if (!result->handle || !PyErr_ExceptionMatches(PyExc_TimeoutError))
			return false;
		PyErr_Clear();
		return errand_later(result, ending) && (!answer_needed || raise_unanswered());
	}
	/* If the lease's own handle is closed, the server gets a slice and the grace. */
	deadline = handle == result->handle ? AT_ONCE : stage_deadline(SLICE);
	if (handle->context->spare_call_rings && call_begin(&call, handle, deadline)) {
		look(&call);
		queued = result->handle && call.context->ctx &&
			 !result_prep_end(result,
					  sqe_begin_on(call.call_ring->ring, handle, call.tag),
					  handle->map, ending);
	}
	if (queued) {
		result_ended(result, ending);
		done = await_end(&call, answer_needed);
	} else if (!result->handle) {
		done = true;
	} else if (ending != END_RETURN && !answer_needed && !handle->context->hosts) {
		/*
		 * Unlike a return, an ack or a nack would wait for a stopped server past the grace.
		 */
		done = errand_later(result, ending);
	} else {
		done = handle_is_open(handle) && errand_now(result, handle, ending, answer_needed);
	}
	if (call.call_ring)
		call_ring_release(call.context, call.call_ring);
	Py_DECREF((PyObject *)handle);
	return done;
}

/* Keeps the exception that has just been raised in @first, unless that has one already. */
static void keep_first(struct pending_error *first)
{
	if (first->type)
		PyErr_Clear();
	else
		PyErr_Fetch(&first->type, &first->value, &first->traceback);
}

/* Queues the ends of as many of @results as fit the call's ring, and gives how many it passed. */
static size_t queue_ends(struct call *call, struct result *const *results, size_t nr,
			 enum ending ending, size_t *queued)
{
	size_t i;

	look(call);
	for (i = 0; i < nr && call->context->ctx; i++) {
		if (!results[i]->handle)
			continue;
		/* The leases of a sharded map come from several handles. */
		if (results[i]->handle != call->handle ||
		    result_prep_end(results[i],
				    sqe_begin_on(call->call_ring->ring, call->handle, call->tag),
				    call->handle->map, ending))
			break;
		result_ended(results[i], ending);
		++*queued;
	}
	return i;
}

/* Returns whether all were answered. An answer that is an error stops nothing. */
static bool await_ends(struct call *call, size_t nr, bool answer_needed,
		       struct pending_error *first)
{
	for (; nr; nr--) {
		PyObject *outcome;
		int ret = 0;

		if (answer_needed)
			ret = await(call);
		else if (!linger(call))
			return false;
		if (ret && (ret == -EINTR || !linger(call))) {
			struct pending_error earlier = *first;

			/* This comes first, since it may be a KeyboardInterrupt. */
			raise_stop(call, ret == -ETIMEDOUT ? -EINPROGRESS : ret);
			PyErr_Fetch(&first->type, &first->value, &first->traceback);
			Py_XDECREF(earlier.type);
			Py_XDECREF(earlier.value);
			Py_XDECREF(earlier.traceback);
			return false;
		}
		outcome = call_ring_take(call->context, call->call_ring, NULL, true);
		if (!outcome)
			keep_first(first);
		Py_XDECREF(outcome);
	}
	return true;
}

bool results_end(struct result *const *results, size_t nr, enum ending ending, bool answer_needed)
{
	struct pending_error first = {};
	bool answers = true;

	for (size_t i = 0; i < nr;) {
		struct handle *handle = (void *)Py_XNewRef((PyObject *)results[i]->handle);
		size_t queued = 0;
		struct call call;

		if (handle && nr > 1 && answers && !handle_closed(handle) &&
		    handle->context->spare_call_rings && call_begin(&call, handle, AT_ONCE)) {
			i += queue_ends(&call, results + i, nr - i, ending, &queued);
			answers = await_ends(&call, queued, answer_needed, &first);
			call_ring_release(call.context, call.call_ring);
		}
		Py_XDECREF((PyObject *)handle);
		if (queued || i == nr)
			continue;
		if (results[i]->handle &&
		    !(answers ? result_end(results[i], ending, answer_needed) :
				errand_later(results[i], ending))) {
			answers &= !PyErr_ExceptionMatches(PyExc_TimeoutError);
			keep_first(&first);
		}
		i++;
	}
	PyErr_Restore(first.type, first.value, first.traceback);
	return !first.type;
}
