/* The module itself, and what its parts share. */
#include "core.h"

#include <unistd.h>

PyTypeObject *context_type, *handle_type, *buffer_type, *ring_type, *result_type, *lease_type;

/* A message may have been cut in the middle of a character. */
PyObject *text_new(const char *text)
{
	return PyUnicode_DecodeUTF8(text, strlen(text), "replace");
}

/* libstage._errors.from_errno, which cannot be imported while the interpreter exits. */
static PyObject *from_errno;

static PyObject *use_errors(PyObject *module, PyObject *function)
{
	from_errno = Py_NewRef(function);
	return Py_NewRef(Py_None);
}

PyObject *error_new(int err, const char *message, long pid)
{
	return PyObject_CallFunction(from_errno, "iNl", -err, text_new(message), pid);
}

PyObject *raise_object(PyObject *error)
{
	if (error)
		PyErr_SetObject((PyObject *)Py_TYPE(error), error);
	Py_XDECREF(error);
	return NULL;
}

PyObject *raise_error(int err, const char *message)
{
	/* The exception of a signal's handler comes first. */
	if (PyErr_Occurred() || (err == -EINPROGRESS && PyErr_CheckSignals()))
		return NULL;
	return raise_object(error_new(err, message, 0));
}

PyObject *raise_last(int err)
{
	int64_t key = 0;
	int late = stage_late_error(&key);

	if (!late || PyErr_Occurred())
		return raise_error(err, stage_last_error());
	return raise_object(PyObject_CallFunction(
		from_errno, "iNiON", -err, text_new(stage_last_error()), 0, Py_True,
		late == STAGE_LATE_PUT ? PyLong_FromLongLong(key) : Py_NewRef(Py_None)));
}

PyObject *raise_closed(const char *what)
{
	char message[64];

	snprintf(message, sizeof(message), "the %s is closed", what);
	return raise_error(-EBADF, message);
}

PyObject *raise_unanswered(void)
{
	return raise_error(-EINPROGRESS,
			   "the server does not answer, and may yet do what was asked");
}

PyObject *int_or_raise(int64_t ret)
{
	return ret < 0 ? raise_last(ret) : PyLong_FromLongLong(ret);
}

void pause_briefly(void)
{
	PyThreadState *thread = PyEval_SaveThread();

	usleep(200);
	PyEval_RestoreThread(thread);
}

bool wait_for_users(const users_t *users, uint64_t deadline)
{
	/* Once the interpreter has begun to exit, no other thread gets the GIL again. */
	while (*users && Py_IsInitialized() && (!deadline || stage_deadline(0) < deadline))
		pause_briefly();
	return !*users;
}

void object_free(void *object)
{
	PyTypeObject *type = Py_TYPE((PyObject *)object);

	PyObject_Free(object);
	Py_DECREF((PyObject *)type);
}

PyObject *shape_new(const int64_t *shape, unsigned int ndim)
{
	PyObject *tuple = PyTuple_New(ndim);

	for (unsigned int i = 0; tuple && i < ndim; i++) {
		PyObject *dim = PyLong_FromLongLong(shape[i]);

		if (!dim || PyTuple_SetItem(tuple, i, dim))
			Py_CLEAR(tuple);
	}
	return tuple;
}

int shape_parse(PyObject *tuple, int64_t shape[STAGE_MAX_DIMS])
{
	Py_ssize_t ndim = PyTuple_Size(tuple);

	if (ndim > STAGE_MAX_DIMS) {
		raise_error(-EINVAL,
			    "a shape has at most " Py_STRINGIFY(STAGE_MAX_DIMS) " dimensions");
		return -1;
	}
	for (Py_ssize_t i = 0; i < ndim; i++) {
		shape[i] = PyLong_AsLongLong(PyTuple_GetItem(tuple, i));
		if (shape[i] == -1 && PyErr_Occurred())
			return -1;
	}
	return ndim;
}

void append_to(PyObject **list, PyObject *item)
{
	if (!item || PyList_Append(*list, item))
		Py_CLEAR(*list);
	Py_XDECREF(item);
}

static PyObject *dtypes(PyObject *module, PyObject *unused)
{
	PyObject *list = PyList_New(0);

	for (uint32_t code = STAGE_BOOL; list && stage_dtype_name(code); code++)
		append_to(&list, Py_BuildValue("sIn", stage_dtype_name(code), code,
					       (Py_ssize_t)stage_dtype_size(code)));
	return list;
}

static PyObject *choices_of(const struct stage_map_option *option)
{
	PyObject *list = PyList_New(0);

	for (const char *const *choice = option->choices; list && choice && *choice; choice++)
		append_to(&list, text_new(*choice));
	return list;
}

static PyObject *map_options(PyObject *module, PyObject *unused)
{
	const struct stage_map_option *option;
	PyObject *list = PyList_New(0);

	for (unsigned int i = 0; list && (option = stage_map_option_at(i)); i++)
		append_to(&list,
			  Py_BuildValue("sIN", option->name, option->kind, choices_of(option)));
	return list;
}

static PyObject *shard_of(PyObject *module, PyObject *args)
{
	long long key;
	int nr_shards;

	if (!PyArg_ParseTuple(args, "Li", &key, &nr_shards))
		return NULL;
	return int_or_raise(stage_shard_of(key, nr_shards));
}

/* Says only once what has been lost, though several of the ways to an exit may call it. */
static void prepare_exit(void)
{
	static pid_t told;

	if (stage_prepare_exit() && told != getpid()) {
		told = getpid();
		fprintf(stderr, "libstage: %s\n", stage_last_error());
	}
}

static PyObject *call_prepare_exit(PyObject *module, PyObject *unused)
{
	PyThreadState *state = PyEval_SaveThread();

	prepare_exit();
	PyEval_RestoreThread(state);
	return Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
	{ "prepare_exit", call_prepare_exit, METH_NOARGS },
	{ "shard_of", shard_of, METH_VARARGS },
	{ "use_errors", use_errors, METH_O },
	{ "map_options", map_options, METH_NOARGS, "List each option's name, kind and choices." },
	{ "dtypes", dtypes, METH_NOARGS, "List each dtype's name, code and size." },
	{},
};

#define CONSTANT(name)              \
	{                           \
#name, STAGE_##name \
	}

static const struct {
	const char *name;
	long value;
} constants[] = {
	CONSTANT(OPEN_LISTEN),
	CONSTANT(OPEN_NO_SPIN),
	CONSTANT(OPEN_RECONNECT),
	CONSTANT(WAIT),
	CONSTANT(WATCHED),
	CONSTANT(TO_HOST),
	CONSTANT(NOWAIT),
	CONSTANT(AS_POP),
	CONSTANT(OPTION_FLAG),
	CONSTANT(OPTION_TIME),
	CONSTANT(OPTION_CHOICE),
	CONSTANT(OPTION_GROUPS),
	CONSTANT(STATE_FINISHED),
	CONSTANT(STATE_ABORTED),
	CONSTANT(OP_GET),
	CONSTANT(OP_POP),
	CONSTANT(OP_LEASE),
	CONSTANT(ANY_DIM),
	CONSTANT(STAT_RING),
	CONSTANT(STAT_MAP),
	CONSTANT(STAT_POOL),
	CONSTANT(STAT_HOLDER),
	CONSTANT(STAT_WAIT),
	CONSTANT(STAT_DEVICE),
	CONSTANT(STAT_GROUP),
	CONSTANT(STAT_QUOTA),
	CONSTANT(NO_ASK),
	CONSTANT(PAST_BOUNDS),
	CONSTANT(OP_CLEAR),
	CONSTANT(OP_FINISH),
	CONSTANT(OP_RESET),
	CONSTANT(MAX_BATCH),
	CONSTANT(MAX_POSTED),
	CONSTANT(OP_POP_BATCH),
	CONSTANT(OP_LEASE_BATCH),
	{ "OP_POP_COLUMNS", OP_POP_COLUMNS },
	{ "ONLY_COUNT", ONLY_COUNT },
	{ "OP_LATEST", OP_LATEST },
	{ "AT_ONCE", AT_ONCE },
	{ "SLICE", SLICE },
	{ "MOMENT", MOMENT },
	{ "SMALL_RING", SMALL_RING },
	{ "END_ACK", END_ACK },
	{ "END_NACK", END_NACK },
	{ "END_RETURN", END_RETURN },
	{ "END_RENEW", END_RENEW },
};

static bool add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type)
{
	*type = (PyTypeObject *)PyType_FromSpec(spec);
	return *type && !PyModule_AddType(module, *type);
}

static bool fill_module(PyObject *module)
{
	static PyTypeObject *fields_type, *items_type, *leases_type;

	for (size_t i = 0; i < sizeof(constants) / sizeof(*constants); i++)
		if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value))
			return false;
	return add_type(module, &result_spec, &result_type) &&
	       add_type(module, &context_spec, &context_type) &&
	       add_type(module, &handle_spec, &handle_type) &&
	       add_type(module, &buffer_spec, &buffer_type) &&
	       add_type(module, &items_spec, &items_type) &&
	       add_type(module, &fields_spec, &fields_type) &&
	       add_type(module, &lease_spec, &lease_type) &&
	       add_type(module, &leases_spec, &leases_type) &&
	       !PyModule_AddFunctions(module, sigint_functions) &&
	       !PyModule_AddFunctions(module, watch_functions) &&
	       add_type(module, &ring_spec, &ring_type) &&
	       !PyModule_AddFunctions(module, dlpack_functions) &&
	       !PyModule_AddFunctions(module, name_functions) &&
	       !PyModule_AddFunctions(module, set_functions) &&
	       !PyModule_AddFunctions(module, stream_functions) &&
	       !PyModule_AddFunctions(module, array_functions) &&
	       !PyModule_AddFunctions(module, value_functions) &&
	       !PyModule_AddFunctions(module, ragged_functions) &&
	       !PyModule_AddFunctions(module, fields_functions) &&
	       !PyModule_AddFunctions(module, torch_functions) && usual_init();
}

static struct PyModuleDef definition = {
	PyModuleDef_HEAD_INIT, "libstage._core", "libstage's C API. Private.", -1, functions,
};

PyMODINIT_FUNC PyInit__core(void);

PyMODINIT_FUNC PyInit__core(void)
{
	PyObject *module = PyModule_Create(&definition);

	if (module && !fill_module(module))
		Py_CLEAR(module);
	/* After a KeyboardInterrupt, Python ends by the signal and not by exit(). */
	Py_AtExit(prepare_exit);
	return module;
}
