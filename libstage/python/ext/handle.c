/* Handle: a struct stage_map, and the calls on it that never park. */
#include "core.h"

bool handle_is_open(const struct handle *handle)
{
	if (!context_is_open(handle->context))
		return false;
	if (handle_closed(handle))
		raise_closed("map handle");
	return !handle_closed(handle);
}

static bool parse_groups(struct description *out, PyObject *groups)
{
	/* As with the fields, the library refuses a count past the limit. */
	out->desc.nr_groups = PyTuple_Size(groups);
	out->desc.groups = out->desc.nr_groups ? out->groups : NULL;
	for (uint32_t i = 0; i < out->desc.nr_groups && i < STAGE_MAX_GROUPS; i++) {
		struct stage_group *group = &out->groups[i];
		const char *name;

		*group = (struct stage_group){};
		if (!PyArg_ParseTuple(PyTuple_GetItem(groups, i), "sK", &name, &group->fields))
			return false;
		/* It refuses a name that is too long too, which has no NUL here. */
		memcpy(group->name, name, strnlen(name, sizeof(group->name)));
	}
	return true;
}

int to_description(PyObject *tuple, void *description)
{
	struct description *out = description;
	struct stage_map_desc *desc = &out->desc;
	PyObject *fields, *options, *groups, *shape;

	*desc = (struct stage_map_desc){ tuple == Py_None ? 0 : sizeof(*desc), out->fields };
	if (tuple == Py_None)
		return true;
	if (!PyArg_ParseTuple(tuple, "O!O!zO!", &PyTuple_Type, &fields, &PyTuple_Type, &options,
			      &desc->device, &PyTuple_Type, &groups))
		return false;
	for (Py_ssize_t i = 0; i < PyTuple_Size(options); i++) {
		uint64_t value = PyLong_AsUnsignedLongLong(PyTuple_GetItem(options, i));

		if (PyErr_Occurred())
			return false;
		if (stage_map_option_set(desc, i, value))
			return !!raise_last(-EINVAL);
	}
	/* The library refuses a count past the limit before it looks at any field. */
	desc->nr_fields = PyTuple_Size(fields);
	for (uint32_t i = 0; i < desc->nr_fields && i < STAGE_MAX_FIELDS; i++) {
		struct stage_field *field = &out->fields[i];
		int ndim;

		*field = (struct stage_field){};
		if (!PyArg_ParseTuple(PyTuple_GetItem(fields, i), "zIO", &field->name,
				      &field->dtype, &shape))
			return false;
		if (shape == Py_None)
			continue;
		ndim = shape_parse(shape, out->shapes[i]);
		if (ndim < 0)
			return false;
		field->shape = out->shapes[i];
		field->ndim = ndim;
	}
	return parse_groups(out, groups);
}

PyObject *handle_new(struct context *context, struct stage_map *map)
{
	struct handle *self = (struct handle *)PyType_GenericAlloc(handle_type, 0);

	if (!self) {
		stage_map_close(map);
		return NULL;
	}
	self->context = (struct context *)Py_NewRef((PyObject *)context);
	self->map = map;
	self->whole = self;
	self->on_gpu = strstr(stage_map_describe(map)->device, "/device:GPU:");
	return (PyObject *)self;
}

PyObject *context_open_map(struct context *context, PyObject *args)
{
	struct stage_opts opts = { .size = sizeof(opts) };
	struct stage_ctx *ctx = context->ctx;
	struct description wanted;
	struct stage_map *map;
	const char *name;
	int ret;

	if (!PyArg_ParseTuple(args, "sO&IK", &name, to_description, &wanted, &opts.flags,
			      &opts.deadline) ||
	    !context_is_open(context))
		return NULL;
	ret = RESTARTING(
		context,
		UNLOCKED(context, stage_map_open(ctx, name, wanted.desc.size ? &wanted.desc : NULL,
						 &opts, &map)));
	return ret ? raise_last(ret) : handle_new(context, map);
}

/* Runs no signal's handler, since it may be called for an object that is being freed. */
static struct handle *open_again(const struct handle *whole)
{
	struct stage_opts opts = { sizeof(opts), .deadline = stage_deadline(SLICE) };
	const char *name = PyUnicode_AsUTF8AndSize(whole->name ?: Py_None, NULL);
	struct context *context = whole->context;
	struct stage_ctx *ctx = context->ctx;
	struct stage_map *map;
	int ret;

	if (!name || !context_is_open(context))
		return NULL;
	ret = UNLOCKED(context, stage_map_open(ctx, name, NULL, &opts, &map));
	return (struct handle *)(ret ? raise_last(ret) : handle_new(context, map));
}

struct handle *handle_reopen(struct handle *handle)
{
	struct handle *whole = handle->whole;
	PyObject *other;

	if (!handle_closed(handle))
		return (struct handle *)Py_NewRef((PyObject *)handle);
	if (handle_closed(whole))
		whole = open_again(whole);
	else
		Py_INCREF((PyObject *)whole);
	if (!whole || !handle->view)
		return whole;
	other = handle_view(whole, handle->view);
	Py_DECREF((PyObject *)whole);
	return (struct handle *)other;
}

/*
 * Gives the handle its map's name, and keeps a watched one alive until it is closed. The
 * interpreter would otherwise close it while exiting from a crash, and its readers would not know.
 */
static PyObject *handle_adopt(struct handle *self, PyObject *args)
{
	PyObject *name;
	int watched;

	if (!PyArg_ParseTuple(args, "Up", &name, &watched))
		return NULL;
	if (!self->name) {
		self->name = Py_NewRef(name);
		self->kept_alive = watched;
		if (watched)
			Py_INCREF((PyObject *)self);
	}
	return Py_NewRef(Py_None);
}

/* Takes the fields' names, and the class and the mask of a read that chooses no fields. */
static PyObject *handle_learn(struct handle *self, PyObject *args)
{
	const struct stage_map_desc *desc;
	unsigned long long mask;
	PyObject *names, *type;

	if (!PyArg_ParseTuple(args, "O!OK", &PyTuple_Type, &names, &type, &mask) ||
	    !handle_is_open(self))
		return NULL;
	desc = stage_map_describe(self->map);
	if (self->field_names || PyTuple_Size(names) != desc->nr_fields)
		return PyErr_Format(PyExc_ValueError, "a handle learns its own fields, once");
	self->field_names = Py_NewRef(names);
	self->nr_fields = desc->nr_fields;
	for (uint32_t i = 0; i < desc->nr_fields; i++)
		self->dtypes[i] = desc->fields[i].dtype;
	self->tuple_mask = mask;
	if (type != Py_None && !self->on_gpu)
		self->tuple_type = (PyTypeObject *)Py_NewRef(type);
	return Py_NewRef(Py_None);
}

static void shut(struct handle *self, bool failed)
{
	struct stage_map *map = self->map;

	self->map = NULL;
	if (map && !self->view && self->context->ctx)
		UNLOCKED(self->context, ((failed ? stage_map_abandon : stage_map_close)(map), 0));
}

/* Returns as Context.close(). */
static PyObject *handle_close(struct handle *self, PyObject *args)
{
	int failed, patient;

	if (!PyArg_ParseTuple(args, "pp", &failed, &patient))
		return NULL;
	self->closed = true;
	/* The context must not end first, which would close the handle cleanly. */
	if (failed && !patient)
		self->context->users++;
	if (!wait_for_users(&self->users, close_deadline(self->context, patient)))
		return Py_NewRef(Py_False);
	shut(self, failed);
	if (failed)
		self->context->users--;
	if (self->kept_alive) {
		self->kept_alive = false;
		Py_DECREF((PyObject *)self);
	}
	return Py_NewRef(Py_True);
}

static PyObject *handle_check(struct handle *self, PyObject *unused)
{
	return handle_is_open(self) ? Py_NewRef(Py_None) : NULL;
}

static void handle_dealloc(struct handle *self)
{
	posted_report_errors(self);
	shut(self, false);
	Py_XDECREF(self->name);
	Py_XDECREF(self->field_names);
	Py_XDECREF((PyObject *)self->tuple_type);
	if (self->view)
		Py_DECREF((PyObject *)self->whole);
	Py_XDECREF(self->view);
	Py_DECREF((PyObject *)self->context);
	object_free(self);
}

static PyObject *handle_describe(struct handle *self, PyObject *unused)
{
	const struct stage_map_desc *desc;
	PyObject *fields, *options, *groups, *result;

	if (!handle_is_open(self))
		return NULL;
	/* An allocation can run a finalizer, and so let in a thread that closes. */
	self->whole->users++;
	self->context->users++;
	desc = stage_map_describe(self->map);
	fields = PyList_New(0);
	for (uint32_t i = 0; fields && i < desc->nr_fields; i++) {
		const struct stage_field *field = &desc->fields[i];

		append_to(&fields,
			  Py_BuildValue("zIN", field->name, field->dtype,
					field->shape ? shape_new(field->shape, field->ndim) :
						       Py_NewRef(Py_None)));
	}
	options = fields ? PyList_New(0) : NULL;
	for (unsigned int i = 0; options && stage_map_option_at(i); i++)
		append_to(&options, PyLong_FromUnsignedLongLong(stage_map_option_get(desc, i)));
	groups = options ? PyList_New(0) : NULL;
	for (uint32_t i = 0; groups && i < desc->nr_groups; i++)
		append_to(&groups, Py_BuildValue("NK", text_new(desc->groups[i].name),
						 desc->groups[i].fields));
	result = Py_BuildValue("NNsN", fields, options, desc->device, groups);
	self->context->users--;
	self->whole->users--;
	return result;
}

#define PLAIN_METHOD(name)                                                    \
	static PyObject *handle_##name(struct handle *self, PyObject *unused) \
	{                                                                     \
		return CALL_ON(self, stage_##name(map));                      \
	}

PLAIN_METHOD(size)
PLAIN_METHOD(incomplete_size)

static PyObject *handle_control(struct handle *self, PyObject *args)
{
	int opcode;

	return PyArg_ParseTuple(args, "i", &opcode) ?
		       CALL_ON(self, stage_map_control(map, opcode)) :
		       NULL;
}

static PyObject *handle_abort(struct handle *self, PyObject *args)
{
	const char *message;

	return PyArg_ParseTuple(args, "y", &message) ? CALL_ON(self, stage_abort(map, message)) :
						       NULL;
}

static PyObject *handle_contains(struct handle *self, PyObject *args)
{
	long long key;

	return PyArg_ParseTuple(args, "L", &key) ? CALL_ON(self, stage_contains(map, key)) : NULL;
}

static PyGetSetDef attributes[] = {
	{ "kept", NULL, (setter)handle_set_kept },
	{ "popped", NULL, (setter)handle_set_popped },
	{},
};

static PyMethodDef methods[] = {
	{ "close", (PyCFunction)handle_close, METH_VARARGS },
	{ "check", (PyCFunction)handle_check, METH_NOARGS },
	{ "put", (PyCFunction)(void (*)(void))handle_put, METH_FASTCALL },
	{ "read", (PyCFunction)(void (*)(void))handle_read, METH_FASTCALL },
	{ "put_usual", (PyCFunction)(void (*)(void))handle_put_usual, METH_FASTCALL },
	{ "read_usual", (PyCFunction)(void (*)(void))handle_read_usual, METH_FASTCALL },
	{ "pop_batch_usual", (PyCFunction)(void (*)(void))handle_pop_batch_usual, METH_FASTCALL },
	{ "post_batch", (PyCFunction)handle_post_batch, METH_VARARGS },
	{ "await_batches", (PyCFunction)handle_await_batches, METH_O },
	{ "post_puts", (PyCFunction)handle_post_puts, METH_VARARGS },
	{ "stop_posting", (PyCFunction)handle_stop_posting, METH_NOARGS },
	{ "flush", (PyCFunction)handle_flush, METH_VARARGS },
	{ "learn", (PyCFunction)handle_learn, METH_VARARGS },
	{ "adopt", (PyCFunction)handle_adopt, METH_VARARGS },
	{ "put_waiting_for_memory", (PyCFunction)handle_put_waiting_for_memory, METH_VARARGS },
	{ "describe", (PyCFunction)handle_describe, METH_NOARGS },
	{ "size", (PyCFunction)handle_size, METH_NOARGS },
	{ "incomplete_size", (PyCFunction)handle_incomplete_size, METH_NOARGS },
	{ "control", (PyCFunction)handle_control, METH_VARARGS },
	{ "abort", (PyCFunction)handle_abort, METH_VARARGS },
	{ "contains", (PyCFunction)handle_contains, METH_VARARGS },
	{ "has_pipelines", (PyCFunction)handle_has_pipelines, METH_NOARGS },
	{ "view", (PyCFunction)handle_view, METH_O },
	{ "drop", (PyCFunction)handle_drop, METH_VARARGS },
	{ "entries", (PyCFunction)handle_entries, METH_O },
	{ "stats", (PyCFunction)handle_stats, METH_NOARGS },
	{},
};

static PyType_Slot slots[] = {
	{ Py_tp_dealloc, handle_dealloc },
	{ Py_tp_methods, methods },
	{ Py_tp_getset, attributes },
	{},
};

PyType_Spec handle_spec = {
	"libstage._core.Handle",
	sizeof(struct handle),
	0,
	Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
	slots,
};
