/*
 * Watches: the interrupt check of the library's blocking calls. It runs the handlers of signals,
 * and looks for a close or a cancel, while the request keeps its place.
 */
#include "core.h"

/* How many of this thread's checks are running handlers. */
static __thread unsigned int depth;
/* NULL, or a list that ends this thread's calls once it is not empty. */
static __thread PyObject *cancels;

bool watch_is_nested(void)
{
	return depth;
}

static bool is_closed(const struct watch *watch)
{
	return watch->handle ? handle_closed(watch->handle) : watch->context->closed;
}

static bool is_cancelled(void)
{
	return cancels && PyList_Size(cancels);
}

static bool is_over(const struct watch *watch)
{
	return watch->error.type || is_closed(watch) || is_cancelled();
}

static void run_handlers(struct watch *watch)
{
	if (!watch->error.type && PyErr_CheckSignals())
		PyErr_Fetch(&watch->error.type, &watch->error.value, &watch->error.traceback);
}

static int check(void *arg)
{
	struct watch *watch = arg;
	bool over;

	PyEval_RestoreThread(watch->thread);
	depth++;
	run_handlers(watch);
	depth--;
	over = is_over(watch);
	PyEval_SaveThread();
	return over;
}

void watch_begin(struct watch *watch)
{
	watch->thread = PyThreadState_Get();
	stage_set_interrupt_check(check, watch);
}

static int raise_kept(void *arg)
{
	struct pending_error *error = arg;

	PyErr_Restore(error->type, error->value, error->traceback);
	free(error);
	return -1;
}

/* Has Python raise it after the method has returned, as if the signal had come a little later. */
static void raise_later(const struct pending_error *error)
{
	struct pending_error *kept = malloc(sizeof(*kept));

	if (kept) {
		*kept = *error;
		if (!Py_AddPendingCall(raise_kept, kept))
			return;
	}
	free(kept);
	PyErr_Restore(error->type, error->value, error->traceback);
	PyErr_WriteUnraisable(NULL);
}

bool watch_end(struct watch *watch, int64_t ret)
{
	const struct pending_error *error = &watch->error;

	stage_set_interrupt_check(NULL, NULL);
	/* A few waits have no check, such as that for a link to another host. */
	if (ret == -EINTR) {
		run_handlers(watch);
		if (!is_over(watch))
			return true;
	}
	/* The answer may have come all the same, and its result must not be lost. */
	if (error->type && ret != -EINTR && ret != -EINPROGRESS)
		raise_later(error);
	else if (error->type)
		PyErr_Restore(error->type, error->value, error->traceback);
	else if (ret == -EINTR && is_closed(watch))
		raise_closed(watch->context->closed ? "session" : "map handle");
	else if (ret == -EINTR)
		raise_error(-ECANCELED, "the call was cancelled");
	return false;
}

static PyObject *call_until(PyObject *module, PyObject *args)
{
	PyObject *list, *function, *result;

	if (!PyArg_ParseTuple(args, "O!O", &PyList_Type, &list, &function))
		return NULL;
	cancels = list;
	result = PyObject_CallNoArgs(function);
	cancels = NULL;
	return result;
}

PyMethodDef watch_functions[] = {
	{ "call_until", call_until, METH_VARARGS },
	{},
};
