/* The methods of Handle and Result for groups, drops, renewals and listing keys. None parks. */
#include "../core.h"

PyObject *handle_has_pipelines(struct handle *handle, PyObject *unused)
{
	if (!handle_is_open(handle))
		return NULL;
	return PyBool_FromLong(stage_features(handle->context->ctx) & STAGE_FEAT_PIPELINES);
}

PyObject *handle_view(struct handle *handle, PyObject *name)
{
	const char *text = name == Py_None ? NULL : PyUnicode_AsUTF8AndSize(name, NULL);
	struct handle *whole = handle->whole, *view;
	struct stage_map *map;
	int ret;

	if (PyErr_Occurred() || !handle_is_open(whole))
		return NULL;
	ret = text ? stage_map_group(whole->map, text, &map) : stage_map_dead(whole->map, &map);
	if (ret)
		return raise_last(ret);
	view = (struct handle *)handle_new(whole->context, map);
	if (view) {
		view->whole = (struct handle *)Py_NewRef((PyObject *)whole);
		view->view = Py_NewRef(name);
	}
	return (PyObject *)view;
}

PyObject *handle_drop(struct handle *handle, PyObject *args)
{
	long long key;
	int below;

	if (!PyArg_ParseTuple(args, "Lp", &key, &below))
		return NULL;
	return CALL_ON(handle, (below ? stage_drop_below : stage_drop)(map, key));
}

PyObject *result_renew(struct result *result, PyObject *unused)
{
	struct handle *handle;
	uint64_t token = result->token;
	PyObject *outcome;

	if (!result->handle)
		return raise_error(-ESTALE, "the lease has ended");
	handle = handle_reopen(result->handle);
	if (!handle)
		return NULL;
	outcome = CALL_ON(handle, stage_renew(map, token));
	Py_DECREF((PyObject *)handle);
	return outcome;
}

static PyObject *entry_new(const struct stage_key_info *info)
{
	return Py_BuildValue("{sL sI sK sK sK sI sI sI sN sK}", "key", info->key, "state",
			     info->state, "fields", info->fields, "bytes", info->bytes, "age",
			     info->age, "deliveries", info->deliveries, "groups", info->groups,
			     "pid", info->pid, "host", text_new(info->host), "held_for",
			     info->held_for);
}

static PyObject *list_page(struct handle *handle, uint64_t *cursor, struct stage_key_info *page)
{
	PyObject *count = CALL_ON(handle, stage_list_keys(map, cursor, page));
	PyObject *list = count ? PyList_New(0) : NULL;

	for (long i = 0; list && i < PyLong_AsLong(count); i++)
		append_to(&list, entry_new(&page[i]));
	Py_XDECREF(count);
	return list;
}

/* Gives a page of keys, and the cursor of the next. */
PyObject *handle_entries(struct handle *handle, PyObject *number)
{
	struct stage_key_info *page = calloc(STAGE_KEYS_PER_PAGE, sizeof(*page));
	uint64_t cursor = PyLong_AsUnsignedLongLong(number);
	PyObject *list;

	if (!page)
		return PyErr_NoMemory();
	list = PyErr_Occurred() ? NULL : list_page(handle, &cursor, page);
	free(page);
	return list ? Py_BuildValue("NK", list, (unsigned long long)cursor) : NULL;
}
