/* Result: what a read gives, and the owner of its tuple or lease. */
#include "arrays/arrays.h"

#include <structmember.h>

static void unlist(struct result *self)
{
	if (self->pprev) {
		*self->pprev = self->next;
		if (self->next)
			self->next->pprev = self->pprev;
		self->pprev = NULL;
	}
}

static void drop_tuple(struct result *self)
{
	unlist(self);
	stage_tuple_release(self->tuple);
	self->tuple = NULL;
	Py_CLEAR(self->batch);
}

void result_own(struct result *result, struct handle *handle)
{
	result->handle = (struct handle *)Py_NewRef((PyObject *)handle);
	result->pprev = &handle->context->unkept;
	result->next = *result->pprev;
	if (result->next)
		result->next->pprev = &result->next;
	*result->pprev = result;
}

bool result_make_tensors(struct result *result, const struct handle *handle, uint32_t nr)
{
	result->named = handle && handle->tuple_type && result->mask == handle->tuple_mask;
	result->tensors =
		result->named ? PyType_GenericAlloc(handle->tuple_type, nr) : PyTuple_New(nr);
	return result->tensors;
}

/* Clears *@tensors if it fails. */
static void fill_tensors(PyObject **tensors, struct context *context,
			 const struct stage_tuple *tuple, bool *any_raw)
{
	for (uint32_t i = 0; *tensors && i < tuple->nr_tensors; i++) {
		PyObject *tensor = tensor_to_python(context, &tuple->tensors[i], any_raw);

		if (!tensor || PyTuple_SetItem(*tensors, i, tensor))
			Py_CLEAR(*tensors);
	}
}

PyObject *result_of_read(struct context *context, struct handle *handle, bool owns,
			 struct stage_tuple *tuple)
{
	struct result *result = (struct result *)PyType_GenericAlloc(result_type, 0);
	bool small = true;

	if (!result) {
		stage_tuple_release(tuple);
		return NULL;
	}
	result->tuple = tuple;
	result->key = tuple->key;
	result->token = tuple->token;
	result->deliveries = tuple->deliveries;
	for (uint32_t i = 0; i < tuple->nr_tensors; i++) {
		result->mask |= 1ULL << tuple->tensors[i].field;
		small &= !tuple->tensors[i].buf;
	}
	if (handle)
		handle->last_was_small = small;
	result_make_tensors(result, handle, tuple->nr_tensors);
	fill_tensors(&result->tensors, context, tuple, &result->any_raw);
	if (handle && owns)
		result_own(result, handle);
	else
		drop_tuple(result);
	if (!result->tensors)
		Py_CLEAR(result);
	return (PyObject *)result;
}

int result_prep_end(const struct result *result, struct stage_sqe *sqe, struct stage_map *map,
		    enum ending ending)
{
	if (ending == END_RETURN && result->batch)
		return stage_prep_return_batch(sqe, map, batch_of(result->batch));
	if (ending == END_ACK && result->batch)
		return stage_prep_ack_batch(sqe, map, batch_of(result->batch));
	if (ending == END_RETURN)
		return stage_prep_return(sqe, map, result->tuple);
	if (ending == END_RENEW)
		return stage_prep_renew(sqe, map, result->token);
	if (ending == END_NACK && result->delay)
		return stage_prep_nack_delayed(sqe, map, result->token, result->delay);
	return (ending == END_ACK ? stage_prep_ack : stage_prep_nack)(sqe, map, result->token);
}

void result_ended(struct result *result, enum ending ending)
{
	result->returned = ending == END_RETURN;
	if (ending == END_ACK && result->batch)
		stage_batch_trim(batch_of(result->batch));
	drop_tuple(result);
	Py_CLEAR(result->handle);
}

/* Raises nothing. If the context has closed, its leases have gone back with it. */
static void give_back(struct result *self)
{
	PyObject *type, *value, *traceback;

	if (!self->handle || self->handle->context->closed)
		return;
	PyErr_Fetch(&type, &value, &traceback);
	result_end(self, self->tuple || self->batch ? END_RETURN : END_NACK, false);
	PyErr_Restore(type, value, traceback);
}

/* Waits for nothing, however many they are. */
void results_give_back(struct context *context)
{
	while (context->unkept && errand_later(context->unkept, END_RETURN))
		;
	PyErr_Clear();
}

static void result_dealloc(struct result *self)
{
	/* Leave the context's list first: giving back lets other threads run. */
	unlist(self);
	give_back(self);
	result_ended(self, END_NACK);
	Py_XDECREF(self->tensors);
	Py_XDECREF(self->keys);
	Py_XDECREF(self->rows);
	object_free(self);
}

static bool check_keepable(PyObject *result)
{
	if (Py_TYPE(result) != result_type)
		return PyErr_Format(PyExc_TypeError, "only a Result can be kept");
	return !((struct result *)result)->returned || raise_closed("session");
}

static void keep(struct result *self)
{
	if (self->batch)
		batch_hand_over(self);
	drop_tuple(self);
	if (!self->token)
		Py_CLEAR(self->handle);
}

/*
 * Hands a Result, or a dictionary of them, over to the caller. This is an assignment because Python
 * looks for signals after a call, and an exception there would lose the tuples.
 */
int handle_set_kept(struct handle *handle, PyObject *results, void *unused)
{
	PyObject *result;

	if (!results)
		return 0;
	if (!PyDict_CheckExact(results)) {
		if (!check_keepable(results))
			return -1;
		keep((struct result *)results);
		return 0;
	}
	for (Py_ssize_t at = 0; PyDict_Next(results, &at, NULL, &result);)
		if (!check_keepable(result))
			return -1;
	for (Py_ssize_t at = 0; PyDict_Next(results, &at, NULL, &result);)
		keep((struct result *)result);
	return 0;
}

/*
 * Hands a dictionary of Results that were leased as pops over, by acknowledging them. Like `kept`
 * this is an assignment, and no signal's handler runs once an ack is on its way, even if the server
 * does not answer. From then on it raises nothing either, which would lose that ack's keys.
 */
int handle_set_popped(struct handle *handle, PyObject *results, void *unused)
{
	struct result **all;
	PyObject *result;
	size_t nr = 0;
	bool done = true;

	if (!results || !PyDict_CheckExact(results)) {
		PyErr_Format(PyExc_TypeError, "popped takes a dictionary of Results");
		return -1;
	}
	all = calloc(PyDict_Size(results) + 1, sizeof(struct result *));
	if (!all) {
		PyErr_NoMemory();
		return -1;
	}
	for (Py_ssize_t at = 0; done && PyDict_Next(results, &at, NULL, &result);) {
		done = check_keepable(result);
		all[nr++] = (struct result *)result;
	}
	if (done && !results_end(all, nr, END_ACK, false)) {
		done = false;
		while (nr--)
			done |= !all[nr]->handle && !all[nr]->returned;
	}
	if (done)
		PyErr_Clear();
	free(all);
	return done ? 0 : -1;
}

/* A @key of None stands for @number. */
static PyObject *item_new(PyObject *key, int64_t number, PyObject *tensors)
{
	PyObject *item;

	key = key == Py_None ? PyLong_FromLongLong(number) : Py_NewRef(key);
	item = key ? PyTuple_Pack(2, key, tensors) : NULL;
	Py_XDECREF(key);
	return item;
}

/* As zip() reuses its tuple: whether the caller has let go of @values, and they now hold @tuple. */
static bool refill(PyObject *values, const struct handle *handle, const struct stage_tuple *tuple)
{
	if (!values || Py_REFCNT(values) != 1 || Py_TYPE(values) != handle->tuple_type)
		return false;
	for (uint32_t i = 0; i < tuple->nr_tensors; i++)
		if (!array_refill(PyTuple_GetItem(values, i), &tuple->tensors[i]))
			return false;
	return true;
}

PyObject *item_of_whole(struct handle *handle, struct stage_tuple *tuple, PyObject *key,
			PyObject **spare)
{
	PyObject *old = NULL, *values, *item;
	bool any_raw;

	if (!refill(*spare, handle, tuple)) {
		values = PyType_GenericAlloc(handle->tuple_type, tuple->nr_tensors);

		fill_tensors(&values, handle->context, tuple, &any_raw);
		old = *spare;
		*spare = values;
	}
	/* An allocation can run the collector, and so another step of this iterator. */
	values = Py_XNewRef(*spare);
	item = values ? item_new(key, tuple->key, values) : NULL;
	Py_XDECREF(values);
	/* The server is in this process, so this does not wait. */
	if (!item && !handle_closed(handle))
		stage_return(handle->map, tuple);
	stage_tuple_release(tuple);
	Py_XDECREF(old);
	return item;
}

/* These hand the tuple over as they give it. Like an assignment, they are no call. */
static PyObject *result_kept_values(struct result *self, void *unused)
{
	if (!check_keepable((PyObject *)self))
		return NULL;
	keep(self);
	return Py_NewRef(self->tensors);
}

PyObject *result_keep_as(struct result *self, PyObject *key)
{
	PyObject *item = item_new(key, self->key, self->tensors);

	if (item && check_keepable((PyObject *)self))
		keep(self);
	else
		Py_CLEAR(item);
	return item;
}

static PyObject *result_kept_item(struct result *self, void *unused)
{
	return result_keep_as(self, self->keys ?: Py_None);
}

static PyObject *result_give_back(struct result *self, PyObject *unused)
{
	give_back(self);
	return Py_NewRef(Py_None);
}

static PyObject *result_end_lease(struct result *self, PyObject *ack)
{
	bool done = !self->handle || result_end(self, ack == Py_True ? END_ACK : END_NACK, true);

	return done ? Py_NewRef(Py_None) : NULL;
}

/* For a lease that has ended in some other way. */
static PyObject *result_forget(struct result *self, PyObject *unused)
{
	result_ended(self, END_ACK);
	return Py_NewRef(Py_None);
}

/* Gives an open handle through which to end the lease, or None if that has ended. */
static PyObject *result_handle(struct result *self, PyObject *unused)
{
	return self->handle ? (PyObject *)handle_reopen(self->handle) : Py_NewRef(Py_None);
}

static PyObject *result_owns(struct result *self, PyObject *unused)
{
	return PyBool_FromLong(!!self->handle);
}

static PyMethodDef result_methods[] = {
	{ "give_back", (PyCFunction)result_give_back, METH_NOARGS },
	{ "end_lease", (PyCFunction)result_end_lease, METH_O },
	{ "renew", (PyCFunction)result_renew, METH_NOARGS },
	{ "forget", (PyCFunction)result_forget, METH_NOARGS },
	{ "handle", (PyCFunction)result_handle, METH_NOARGS },
	{ "owns", (PyCFunction)result_owns, METH_NOARGS },
	{},
};

static PyMemberDef result_members[] = {
	{ "tensors", T_OBJECT_EX, offsetof(struct result, tensors), READONLY },
	{ "keys", T_OBJECT_EX, offsetof(struct result, keys), READONLY },
	{ "rows", T_OBJECT_EX, offsetof(struct result, rows), READONLY },
	{ "key", T_LONGLONG, offsetof(struct result, key), READONLY },
	{ "mask", T_ULONGLONG, offsetof(struct result, mask), READONLY },
	{ "deliveries", T_UINT, offsetof(struct result, deliveries), READONLY },
	{ "delay", T_ULONGLONG, offsetof(struct result, delay) },
	{ "named", T_BOOL, offsetof(struct result, named), READONLY },
	{ "any_raw", T_BOOL, offsetof(struct result, any_raw), READONLY },
	{},
};

static PyGetSetDef result_attributes[] = {
	{ "kept_values", (getter)result_kept_values },
	{ "kept_item", (getter)result_kept_item },
	{},
};

static PyType_Slot result_slots[] = {
	{ Py_tp_getset, result_attributes },
	{ Py_tp_dealloc, result_dealloc },
	{ Py_tp_methods, result_methods },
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
