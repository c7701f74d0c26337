/* Posted puts: the library's blocking calls on a handle that posts. */
#include "core.h"

int call_posting(struct handle *handle,
		 int (*call)(struct stage_map *, struct stage_opts *, void *),
		 struct stage_opts *opts, void *arg)
{
	struct stage_map *map = handle->map;

	if (opts->deadline == AT_ONCE) {
		opts->flags |= STAGE_NOWAIT;
		opts->deadline = 0;
	}
	return RESTARTING(handle, UNLOCKED_ON(handle, call(map, opts, arg)));
}

struct posting {
	const struct request *request;
	const struct put_tensors *put;
};

static int post_once(struct stage_map *map, struct stage_opts *opts, void *arg)
{
	const struct posting *posting = arg;
	const struct put_tensors *put = posting->put;

	if (posting->request->key_object == Py_None)
		return stage_append(map, put->tensors, put->nr, opts, NULL);
	return stage_put(map, posting->request->key, put->tensors, put->nr, opts);
}

static int flush_once(struct stage_map *map, struct stage_opts *opts, void *unused)
{
	return stage_flush(map, opts);
}

static bool names_device(const struct put_tensors *put)
{
	for (unsigned int i = 0; i < put->nr; i++)
		if (put->tensors[i].device_type)
			return true;
	return false;
}

/* Such a put waits for its answer. On a ring it gives up as any other put does. */
static PyObject *put_from_device(struct request *request, const struct put_tensors *put)
{
	struct stage_opts opts = { sizeof(opts), .deadline = request->opts.deadline };
	int ret = call_posting(request->handle, flush_once, &opts, NULL);

	request->opts.flags = 0;
	return ret ? raise_last(ret) : run_put(request, put);
}

PyObject *post_put(struct request *request, const struct put_tensors *put)
{
	struct handle *handle = request->handle;
	struct posting posting = { request, put };
	struct stage_opts *opts = &request->opts;
	bool may_wait = !(opts->flags & STAGE_NO_ASK);
	int ret = -EAGAIN;

	if (!handle_is_open(handle))
		return NULL;
	if (put->slow && names_device(put))
		return may_wait ? put_from_device(request, put) : Py_NewRef(Py_NotImplemented);
	if (!put->slow) {
		opts->flags |= STAGE_NO_ASK;
		ret = post_once(handle->map, opts, &posting);
		opts->flags &= ~STAGE_NO_ASK;
	} else if (!may_wait) {
		struct stage_map *map = handle->map;

		ret = UNLOCKED_ON(handle, post_once(map, opts, &posting));
	}
	if (ret == -EAGAIN && !may_wait)
		return Py_NewRef(Py_NotImplemented);
	if (ret == -EAGAIN)
		ret = call_posting(handle, post_once, opts, &posting);
	if (ret)
		return raise_last(ret);
	return PyLong_CheckExact(request->key_object) || request->key_object == Py_None ?
		       Py_NewRef(request->key_object) :
		       PyLong_FromLongLong(request->key);
}

PyObject *handle_post_puts(struct handle *handle, PyObject *args)
{
	struct stage_opts opts = { .size = sizeof(opts) };
	unsigned int window;
	PyObject *done;

	if (!PyArg_ParseTuple(args, "IK", &window, &opts.deadline) || !handle_is_open(handle))
		return NULL;
	if (!(stage_features(handle->context->ctx) & STAGE_FEAT_POSTED))
		return PyLong_FromLong(0);
	if (opts.deadline == AT_ONCE)
		opts.deadline = 0;
	done = CALL_ON(handle, stage_post_puts(map, &opts) ?: stage_post_window(map, window));
	handle->has_window = handle->posts = done;
	return done;
}

bool await_posted_batches(struct handle *handle, uint64_t deadline)
{
	struct stage_opts opts = { sizeof(opts), .deadline = deadline };
	int ret = handle->posted_batches ? call_posting(handle, flush_once, &opts, NULL) : 0;

	return !ret || raise_last(ret);
}

PyObject *handle_await_batches(struct handle *handle, PyObject *number)
{
	uint64_t deadline = PyLong_AsUnsignedLongLong(number);

	if (PyErr_Occurred() || !handle_is_open(handle) || !await_posted_batches(handle, deadline))
		return NULL;
	return Py_NewRef(Py_None);
}

PyObject *handle_stop_posting(struct handle *handle, PyObject *unused)
{
	handle->posts = false;
	return Py_NewRef(Py_None);
}

PyObject *handle_flush(struct handle *handle, PyObject *args)
{
	struct stage_opts opts = { .size = sizeof(opts) };

	if (!PyArg_ParseTuple(args, "KI", &opts.deadline, &opts.flags) || !handle_is_open(handle))
		return NULL;
	if (!handle->whole->has_window)
		return PyLong_FromLong(0);
	return int_or_raise(call_posting(handle, flush_once, &opts, NULL));
}

void posted_report_errors(struct handle *handle)
{
	struct stage_opts opts = { sizeof(opts), STAGE_PAST_BOUNDS, .deadline = stage_deadline(0) };
	struct stage_map *map = handle->map;
	struct pending_error error;
	int ret = 0;

	if (!handle->has_window || !map || handle->context->closed || !Py_IsInitialized())
		return;
	PyErr_Fetch(&error.type, &error.value, &error.traceback);
	while (ret != -ECONNRESET && (ret = UNLOCKED_ON(handle, stage_flush(map, &opts))) &&
	       stage_late_error(NULL)) {
		raise_last(ret);
		PyErr_WriteUnraisable(handle->name);
	}
	PyErr_Restore(error.type, error.value, error.traceback);
}
