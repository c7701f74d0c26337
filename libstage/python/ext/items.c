/* Items: the iterator over a map. Its usual step runs no Python code. */
#include "core.h"

#include <structmember.h>

/* The subclass gives _read(key), for any other step. That sets the last three members. */
struct items {
	PyObject ob_base;
	PyObject *key; /* the next, or None for whichever that is */
	PyObject *options;
	PyObject *finished; /* the class of the exception that ends it */
	bool ended;
	PyObject *handle, *undrained;
	PyObject *opened; /* it outlasts @handle, since it knows on which thread to close that */
	/* The values of the last two small items, since a loop still holds the last. */
	PyObject *given[2];
	unsigned int turn;
};

static PyObject *read_item(struct items *self, PyObject *key)
{
	PyObject *handle = self->handle, *item;

	if (!handle || Py_TYPE(handle) != handle_type || !self->undrained ||
	    PyDict_Size(self->undrained))
		return PyObject_CallMethod((PyObject *)self, "_read", "O", key);
	Py_INCREF(handle);
	item = pop_item_usual((struct handle *)handle, key, self->options,
			      &self->given[self->turn++ % 2]);
	Py_DECREF(handle);
	if (item != Py_None)
		return item;
	Py_DECREF(item);
	return PyObject_CallMethod((PyObject *)self, "_read", "O", key);
}

static PyObject *key_after(PyObject *key)
{
	PyObject *one, *next;

	if (key == Py_None)
		return Py_NewRef(key);
	one = PyLong_FromLong(1);
	next = one ? PyNumber_Add(key, one) : NULL;
	Py_XDECREF(one);
	return next;
}

static PyObject *items_next(struct items *self)
{
	PyObject *key = self->key, *next, *item;

	if (self->ended || !key)
		return NULL;
	/* Nothing may fail once the item has been taken. */
	next = key_after(key);
	if (!next)
		return NULL;
	Py_INCREF(key);
	item = read_item(self, key);
	Py_DECREF(key);
	if (item) {
		key = self->key;
		self->key = next;
		Py_DECREF(key);
		return item;
	}
	Py_DECREF(next);
	if (PyErr_ExceptionMatches(self->finished)) {
		PyErr_Clear();
		self->ended = true;
	}
	return NULL;
}

static PyObject *items_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
	PyObject *key, *options, *finished;
	struct items *self;

	if (!PyArg_ParseTuple(args, "OO!O", &key, &PyDict_Type, &options, &finished))
		return NULL;
	self = (struct items *)PyType_GenericAlloc(type, 0);
	if (self) {
		self->key = Py_NewRef(key);
		self->options = Py_NewRef(options);
		self->finished = Py_NewRef(finished);
	}
	return (PyObject *)self;
}

static int items_traverse(struct items *self, visitproc visit, void *arg)
{
	Py_VISIT(Py_TYPE((PyObject *)self));
	Py_VISIT(self->options);
	Py_VISIT(self->undrained);
	Py_VISIT(self->opened);
	return 0;
}

static void items_dealloc(struct items *self)
{
	PyTypeObject *type = Py_TYPE((PyObject *)self);

	PyObject_GC_UnTrack(self);
	Py_XDECREF(self->key);
	Py_XDECREF(self->options);
	Py_XDECREF(self->finished);
	Py_XDECREF(self->handle);
	Py_XDECREF(self->undrained);
	Py_XDECREF(self->opened);
	Py_XDECREF(self->given[0]);
	Py_XDECREF(self->given[1]);
	PyObject_GC_Del(self);
	Py_DECREF((PyObject *)type);
}

static PyMemberDef members[] = {
	{ "_options", T_OBJECT_EX, offsetof(struct items, options), READONLY },
	{ "_ended", T_BOOL, offsetof(struct items, ended) },
	{ "_handle", T_OBJECT_EX, offsetof(struct items, handle) },
	{ "_undrained", T_OBJECT_EX, offsetof(struct items, undrained) },
	{ "_opened", T_OBJECT_EX, offsetof(struct items, opened) },
	{},
};

static PyType_Slot slots[] = {
	{ Py_tp_new, items_new },
	{ Py_tp_dealloc, items_dealloc },
	{ Py_tp_traverse, items_traverse },
	{ Py_tp_iter, PyObject_SelfIter },
	{ Py_tp_iternext, items_next },
	{ Py_tp_members, members },
	{},
};

PyType_Spec items_spec = {
	"libstage._core.Items",
	sizeof(struct items),
	0,
	Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
	slots,
};
