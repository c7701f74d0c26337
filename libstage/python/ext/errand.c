/*
 * Errands: ends of leases, and returns, that no call ring could take. The blocking call that stands
 * in is withdrawn if it gives up, which would leave the lease with no owner. So a thread repeats
 * it. Those that are left at the session's close go on its rings, which are idle by then.
 */
#include "core.h"

struct errand {
	struct handle *handle;
	struct stage_tuple *tuple;
	PyObject *capsule; /* that keeps @batch */
	struct stage_batch *batch;
	uint64_t token, delay;
	enum ending ending;
	bool left_to_server;
	struct errand *next;
};

static struct errand *errand_new(struct result *result, enum ending ending)
{
	struct errand *errand = malloc(sizeof(*errand));

	if (!errand)
		return (void *)PyErr_NoMemory();
	*errand = (struct errand){
		.handle = result->handle,
		.tuple = result->tuple,
		.capsule = Py_XNewRef(result->batch),
		.batch = result->batch ? batch_of(result->batch) : NULL,
		.token = result->token,
		.delay = result->delay,
		.ending = ending,
	};
	result->handle = NULL;
	result->tuple = NULL;
	result_ended(result, ending);
	return errand;
}

static void errand_free(struct errand *errand)
{
	stage_tuple_release(errand->tuple);
	Py_XDECREF(errand->capsule);
	Py_DECREF((PyObject *)errand->handle);
	free(errand);
}

static int errand_call(const struct errand *errand, struct stage_map *map)
{
	if (errand->batch)
		return (errand->ending == END_ACK ? stage_ack_batch :
						    stage_return_batch)(map, errand->batch);
	if (errand->ending == END_RETURN)
		return stage_return(map, errand->tuple);
	if (errand->ending == END_NACK && errand->delay)
		return stage_nack_delayed(map, errand->token, errand->delay);
	return (errand->ending == END_ACK ? stage_ack : stage_nack)(map, errand->token);
}

/* Returns whether it is over: the server has it, or never will. Raises nothing. */
static bool errand_try(const struct errand *errand)
{
	struct handle *handle = handle_reopen(errand->handle);
	struct stage_map *map;
	int ret;

	if (!handle) {
		bool over = !PyErr_ExceptionMatches(PyExc_TimeoutError);

		PyErr_Clear();
		return over;
	}
	map = handle->map;
	ret = UNLOCKED_ON(handle, errand_call(errand, map));
	Py_DECREF((PyObject *)handle);
	return ret != -ETIMEDOUT && ret != -EINTR;
}

static void push(struct context *context, struct errand *errand)
{
	errand->next = context->errands;
	context->errands = errand;
}

static struct errand *take(struct context *context)
{
	struct errand *errand = context->errands;

	context->errands = errand->next;
	return errand;
}

/* The count falls last, so that no second thread starts while the first may go on. */
static void finish(struct context *context, struct errand *errand)
{
	errand_free(errand);
	context->nr_errands--;
}

static void run(struct context *context, bool patient)
{
	while (context->errands && !context->closed) {
		struct errand *errand = take(context);
		bool over;

		/* A close must not look at the list while this errand may come back to it. */
		context->users++;
		over = errand_try(errand) || !patient;
		context->users--;
		if (over)
			finish(context, errand);
		else
			push(context, errand);
	}
}

static PyObject *run_errands(struct context *context, PyObject *unused)
{
	run(context, true);
	return Py_NewRef(Py_None);
}

/* Runs no Python code, in which a signal's handler could raise. Raises nothing. */
static bool start_thread(struct context *context)
{
	static PyMethodDef method = { "run_errands", (PyCFunction)run_errands, METH_NOARGS };
	PyObject *module = NULL, *id = NULL;

	if (Py_IsInitialized())
		module = PyDict_GetItemString(PyImport_GetModuleDict(), "_thread");
	if (module)
		id = PyObject_CallMethod(module, "start_new_thread", "N()",
					 PyCFunction_New(&method, (PyObject *)context));
	PyErr_Clear();
	Py_XDECREF(id);
	return id;
}

/* Takes over @errand, and raises nothing. The caller has a reference to @context. */
static void defer(struct context *context, struct errand *errand)
{
	if (!context->ctx)
		return errand_free(errand);
	push(context, errand);
	/* With earlier errands unfinished, the server has had its moment. */
	if (context->nr_errands++ || context->closed)
		return;
	if (!start_thread(context))
		run(context, false);
	else
		wait_for_users(&context->nr_errands, moment_end(context));
}

bool errand_now(struct result *result, struct handle *handle, enum ending ending,
		bool answer_needed)
{
	struct errand *errand = errand_new(result, ending);
	struct context *context = handle->context;
	struct stage_map *map = handle->map;
	int ret;

	if (!errand)
		return false;
	/* As in run(). A host is left out: a handler that closed it would wait for this call. */
	context->users += !context->hosts;
	/* If @handle stands in for one that is closed, the server gets a slice and the grace. */
	if (answer_needed)
		ret = RESTARTING(errand->handle, UNLOCKED_ON(handle, errand_call(errand, map)));
	else
		ret = UNLOCKED_ON(handle, errand_call(errand, map));
	context->users -= !context->hosts;
	if (ret == -ETIMEDOUT || ret == -EINTR) {
		struct pending_error error;

		PyErr_Fetch(&error.type, &error.value, &error.traceback);
		defer(context, errand);
		PyErr_Restore(error.type, error.value, error.traceback);
		return !answer_needed || raise_unanswered();
	}
	if (ret == -EINPROGRESS && !answer_needed)
		ret = 0;
	if (ret < 0)
		raise_last(ret);
	errand_free(errand);
	return ret >= 0;
}

bool errand_later(struct result *result, enum ending ending)
{
	struct context *context = result->handle->context;
	struct errand *errand = errand_new(result, ending);

	if (!errand)
		return false;
	Py_INCREF((PyObject *)context);
	defer(context, errand);
	Py_DECREF((PyObject *)context);
	return true;
}

/* False if no ring has room. */
static bool leave_on_call_ring(const struct errand *errand, struct call_ring *call_ring)
{
	const struct result result = { .tuple = errand->tuple,
				       .batch = errand->capsule,
				       .token = errand->token,
				       .delay = errand->delay };
	const struct handle *handle = errand->handle;

	for (; call_ring; call_ring = call_ring->next) {
		struct stage_sqe *sqe = sqe_begin_on(call_ring->ring, handle, UNWANTED_TAG);

		if (!result_prep_end(&result, sqe, handle->map, errand->ending)) {
			stage_ring_submit(call_ring->ring);
			return true;
		}
	}
	return false;
}

static bool has_map(const struct handle *handle)
{
	return handle->map && handle->whole->map;
}

/* A map that was opened for the returns of a closed handle. It ends with the context. */
struct stand_in {
	const struct handle *whole;
	struct stage_map *map;
};

static int find_stand_in(struct stand_in *last, const struct handle *handle, uint64_t deadline,
			 struct stage_map **mapp)
{
	const struct stage_opts opts = { sizeof(opts), .deadline = deadline };
	const char *name = PyUnicode_AsUTF8AndSize(handle->whole->name ?: Py_None, NULL);
	struct context *context = handle->context;
	struct stage_ctx *ctx = context->ctx;
	int ret = name ? 0 : -EINVAL;

	PyErr_Clear();
	if (!ret && last->whole != handle->whole)
		ret = UNLOCKED(context, stage_map_open(ctx, name, NULL, &opts, &last->map));
	if (ret)
		return ret;
	last->whole = handle->whole;
	*mapp = last->map;
	if (!handle->view)
		return 0;
	if (handle->view == Py_None)
		return stage_map_dead(last->map, mapp);
	return stage_map_group(last->map, PyUnicode_AsUTF8AndSize(handle->view, NULL), mapp);
}

/* The end of the context ends a lease too, so only a popped tuple is worth a wait. */
static bool leave_to_server(const struct errand *errand, struct stand_in *last, uint64_t until)
{
	struct handle *handle = errand->handle;
	int ret = -ETIMEDOUT;

	if (has_map(handle) && leave_on_call_ring(errand, handle->context->call_rings))
		return true;
	if (errand->ending != END_RETURN || errand->token)
		return true;
	while ((ret == -ETIMEDOUT || ret == -EINTR) && (!until || stage_deadline(0) < until)) {
		struct stage_map *map = handle->map;

		ret = has_map(handle) ? 0 : find_stand_in(last, handle, until, &map);
		if (!ret)
			ret = UNLOCKED_ON(handle, errand_call(errand, map));
	}
	return ret != -ETIMEDOUT && ret != -EINTR;
}

bool errands_leave_to_server(struct context *context, bool patient)
{
	uint64_t until = moment_end(context);
	struct stand_in last = {};
	bool all = true;

	for (struct errand *errand = context->errands; errand; errand = errand->next) {
		/* A silent server gets the peer timeout, once. */
		if (patient && all)
			until = give_up_time(context, AT_ONCE);
		if (!errand->left_to_server)
			errand->left_to_server = leave_to_server(errand, &last, until);
		all &= errand->left_to_server;
	}
	return all || patient;
}

void errands_forget(struct context *context)
{
	while (context->errands)
		finish(context, take(context));
}
