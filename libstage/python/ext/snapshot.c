/* Saving and restoring. */
#include "core.h"

struct watcher {
	struct context *context;
	PyObject *progress;
	struct stage_snapshot_status last;
};

/* Runs signal handlers too, so that one that returns does not end the work. */
static int report(const struct stage_snapshot_status *status, void *arg)
{
	struct watcher *watcher = arg;
	PyGILState_STATE gil = PyGILState_Ensure();
	bool stop;

	watcher->last = *status;
	if (!PyErr_CheckSignals() && context_is_open(watcher->context) &&
	    watcher->progress != Py_None && status->total)
		Py_XDECREF(PyObject_CallFunction(watcher->progress, "KK", status->done,
						 status->total));
	stop = PyErr_Occurred();
	PyGILState_Release(gil);
	return stop;
}

/* The texts last as long as the tuple. */
static const char **names_of(PyObject *tuple)
{
	const char **names = PyMem_Calloc(PyTuple_Size(tuple), sizeof(*names));

	if (!names)
		PyErr_NoMemory();
	for (Py_ssize_t i = 0; names && i < PyTuple_Size(tuple) && !PyErr_Occurred(); i++)
		PyArg_Parse(PyTuple_GetItem(tuple, i), "s", &names[i]);
	return names;
}

PyObject *context_snapshot(struct context *context, PyObject *args)
{
	struct watcher watcher = { context };
	struct stage_snapshot_opts opts = { sizeof(opts), .progress = report,
					    .progress_arg = &watcher };
	struct stage_ctx *ctx = context->ctx;
	const char *path, **names;
	int saves, ret = 0;
	PyObject *maps;

	if (!PyArg_ParseTuple(args, "pyO!KO", &saves, &path, &PyTuple_Type, &maps, &opts.deadline,
			      &watcher.progress) ||
	    !context_is_open(context))
		return NULL;
	if (opts.deadline == AT_ONCE)
		opts.deadline = stage_deadline(0);
	names = names_of(maps);
	opts.nr_maps = PyTuple_Size(maps);
	opts.maps = opts.nr_maps ? names : NULL;
	if (!PyErr_Occurred())
		ret = UNLOCKED(context, (saves ? stage_save : stage_restore)(ctx, path, &opts));
	PyMem_Free(names);
	if (PyErr_Occurred())
		return NULL;
	return ret ? raise_last(ret) :
		     Py_BuildValue("{sKsKsK}", "maps", watcher.last.maps, "keys", watcher.last.keys,
				   "bytes", watcher.last.total);
}
