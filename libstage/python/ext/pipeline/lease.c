/*
 * The bases of Lease and Leases, with their "with" protocols. Written in Python, those methods
 * could be interrupted before their first line.
 */
#include "../core.h"

#include <structmember.h>

struct lease {
	PyObject ob_base;
	struct result *result;
	PyObject *values, *origin;
	long long key;
	unsigned int deliveries;
};

static PyObject *lease_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
	PyObject *values, *origin;
	struct result *result;
	struct lease *self;

	if (!PyArg_ParseTuple(args, "O!OO", result_type, &result, &values, &origin))
		return NULL;
	self = (struct lease *)PyType_GenericAlloc(type, 0);
	if (!self)
		return NULL;
	self->result = (struct result *)Py_NewRef((PyObject *)result);
	self->values = Py_NewRef(values);
	self->origin = Py_NewRef(origin);
	self->key = result->key;
	self->deliveries = result->deliveries;
	return (PyObject *)self;
}

static void lease_dealloc(struct lease *self)
{
	PyTypeObject *type = Py_TYPE((PyObject *)self);

	Py_XDECREF((PyObject *)self->result);
	Py_XDECREF(self->values);
	Py_XDECREF(self->origin);
	((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
	Py_DECREF((PyObject *)type);
}

static PyObject *block_enter(PyObject *self, PyObject *unused)
{
	return Py_NewRef(self);
}

/* Acks the leases that are still open after a clean exit, and otherwise nacks them. */
static PyObject *block_exit(struct result *const *results, size_t nr, PyObject *args)
{
	PyObject *kind = PyTuple_GetItem(args, 0);
	bool clean = kind == Py_None;

	if (!kind || (!results_end(results, nr, clean ? END_ACK : END_NACK, clean) && clean))
		return NULL;
	/* The block's own exception matters more. */
	PyErr_Clear();
	return Py_NewRef(Py_None);
}

static PyObject *lease_exit(struct lease *self, PyObject *args)
{
	return block_exit(&self->result, 1, args);
}

static PyObject *leases_exit(PyObject *self, PyObject *args)
{
	Py_ssize_t nr = PyTuple_Size(self);
	struct result **results = calloc(nr + 1, sizeof(struct result *));
	PyObject *done;

	if (!results)
		return PyErr_NoMemory();
	for (Py_ssize_t i = 0; i < nr; i++) {
		PyObject *lease = PyTuple_GetItem(self, i);

		if (!PyObject_TypeCheck(lease, lease_type)) {
			free(results);
			return PyErr_Format(PyExc_TypeError, "item %zd is not a lease", i);
		}
		results[i] = ((struct lease *)lease)->result;
	}
	done = block_exit(results, nr, args);
	free(results);
	return done;
}

#define ENTER                                                                        \
	{                                                                            \
		"__enter__", block_enter, METH_NOARGS, "__enter__($self, /)\n--\n\n" \
	}

static PyMethodDef lease_methods[] = {
	ENTER,
	{ "__exit__", (PyCFunction)lease_exit, METH_VARARGS },
	{},
};

static PyMemberDef lease_members[] = {
	{ "key", T_LONGLONG, offsetof(struct lease, key) },
	{ "values", T_OBJECT_EX, offsetof(struct lease, values) },
	{ "deliveries", T_UINT, offsetof(struct lease, deliveries), 0,
	  "How often the key has been leased, this time included." },
	{ "_result", T_OBJECT_EX, offsetof(struct lease, result), READONLY },
	{ "_origin", T_OBJECT_EX, offsetof(struct lease, origin), READONLY },
	{},
};

static PyType_Slot lease_slots[] = {
	{ Py_tp_new, lease_new },
	{ Py_tp_dealloc, lease_dealloc },
	{ Py_tp_methods, lease_methods },
	{ Py_tp_members, lease_members },
	{},
};

PyType_Spec lease_spec = {
	"libstage._core.LeaseBlock",
	sizeof(struct lease),
	0,
	Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
	lease_slots,
};

static PyMethodDef leases_methods[] = {
	ENTER,
	{ "__exit__", leases_exit, METH_VARARGS },
	{},
};

static PyType_Slot leases_slots[] = {
	{ Py_tp_base, &PyTuple_Type },
	{ Py_tp_methods, leases_methods },
	{},
};

PyType_Spec leases_spec = {
	"libstage._core.LeasesBlock", 0, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, leases_slots,
};
