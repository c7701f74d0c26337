/* What a read gives. */
#include "core.h"

#include <structmember.h>

/* Result: what a read gives. A struct sequence would add a tenth to a put and a pop. */
struct result {
	PyObject ob_base;
	PyObject *tensors;
	long long key;
	unsigned long long mask, token;
	unsigned int deliveries;
	bool any_raw;
};

PyObject *tuple_to_python(struct context *context, const struct stage_tuple *tuple)
{
	struct result *result = (struct result *)PyType_GenericAlloc(result_type, 0);

	if (!result)
		return NULL;
	result->key = tuple->key;
	result->token = tuple->token;
	result->deliveries = tuple->deliveries;
	result->tensors = PyTuple_New(tuple->nr_tensors);
	for (uint32_t i = 0; result->tensors && i < tuple->nr_tensors; i++) {
		PyObject *tensor = tensor_to_python(context, &tuple->tensors[i], &result->any_raw);

		result->mask |= 1ULL << tuple->tensors[i].field;
		if (!tensor || PyTuple_SetItem(result->tensors, i, tensor))
			Py_CLEAR(result->tensors);
	}
	if (!result->tensors)
		Py_CLEAR(result);
	return (PyObject *)result;
}

static void result_dealloc(struct result *self)
{
	Py_XDECREF(self->tensors);
	object_free(self);
}

static PyMemberDef result_members[] = {
	{ "tensors", T_OBJECT_EX, offsetof(struct result, tensors), READONLY },
	{ "key", T_LONGLONG, offsetof(struct result, key), READONLY },
	{ "mask", T_ULONGLONG, offsetof(struct result, mask), READONLY },
	{ "token", T_ULONGLONG, offsetof(struct result, token), READONLY },
	{ "deliveries", T_UINT, offsetof(struct result, deliveries), READONLY },
	{ "any_raw", T_BOOL, offsetof(struct result, any_raw), READONLY },
	{},
};

static PyType_Slot result_slots[] = {
	{ Py_tp_dealloc, result_dealloc },
	{ Py_tp_members, result_members },
	{},
};

PyType_Spec result_spec = {
	"libstage._core.Result",
	sizeof(struct result),
	0,
	Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
	result_slots,
};
