/*
 * Runs of puts or reads on a Ring. While a run goes well it is kept in an array, since entering a
 * request in a book costs more than making it. Any other goes in the book, for Python to finish.
 */
#include "core.h"

/* How long a run may take before Python looks after it. */
#define PROMPT (20 * STAGE_MSEC)
/* Puts that are ready are submitted this many at a time, so that the server can begin on them. */
#define PUT_BURST 32

struct run {
	struct ring *ring;
	struct handle *handle;
	PyObject *book;
	Py_ssize_t first; /* the position of its first request */
	uint64_t first_tag;
	unsigned int nr, nr_done;
	PyObject *outcomes[SMALL_RING]; /* NULL for a request that is not known to have succeeded */
};

static void run_begin(struct run *run, Py_ssize_t first)
{
	struct context *context = run->ring->context;

	run->first = first;
	run->nr = run->nr_done = 0;
	/* Other calls take tags too, while this one runs Python code or lets go of the GIL. */
	run->first_tag = context->last_tag + 1;
	context->last_tag += SMALL_RING;
}

/* Waits briefly, and takes completions up to the first that is not a success of this run. */
static void run_settle(struct run *run, uint64_t deadline)
{
	struct context *context = run->ring->context;
	struct call_ring *call_ring = run->ring->call_ring;
	struct stage_ring *ring = call_ring->ring;
	const struct stage_cqe *cqe;

	if (!context->ctx || !run->nr)
		return;
	if (stage_ring_submit_and_wait(ring, 0, 0) < (int)run->nr) {
		uint64_t until = stage_deadline(PROMPT);

		if (deadline > AT_ONCE && deadline < until)
			until = deadline;
		UNLOCKED(context, stage_ring_submit_and_wait(ring, run->nr, until));
	}
	while (context->ctx && (cqe = stage_ring_peek_cqe(ring)) && cqe->res >= 0) {
		uint64_t i = cqe->user_data - run->first_tag;

		if (i >= run->nr)
			break;
		run->outcomes[i] = call_ring_take(context, call_ring, run->handle, false);
		if (!run->outcomes[i] || PyExceptionInstance_Check(run->outcomes[i]))
			break;
		run->nr_done++;
	}
}

/* Empties the run into its book. An exception that was raised before stays. */
static bool run_hand_over(struct run *run)
{
	struct pending_error error;
	bool done = true;

	PyErr_Fetch(&error.type, &error.value, &error.traceback);
	for (unsigned int i = 0; i < run->nr; i++) {
		PyObject *position = done ? PyLong_FromSsize_t(run->first + i) : NULL, *args = NULL;

		if (position && !run->outcomes[i])
			args = PyTuple_Pack(3, run->book, position, run->handle);
		done = args ? ring_enter(run->ring, args, run->first_tag + i) :
			      position && run->outcomes[i] &&
				       book_enter(run->book, position, run->outcomes[i]);
		Py_XDECREF(position);
		Py_XDECREF(args);
		Py_XDECREF(run->outcomes[i]);
	}
	if (error.type)
		PyErr_Restore(error.type, error.value, error.traceback);
	return done && !error.type;
}

/* Gives how many of @keys it has queued. */
static Py_ssize_t queue_reads(struct run *run, int op, struct request *request, PyObject *keys,
			      Py_ssize_t from)
{
	while (run->nr < SMALL_RING && from + run->nr < PyList_Size(keys)) {
		request->key_object = PyList_GetItem(keys, from + run->nr);
		request->tag = run->first_tag + run->nr;
		if (!request_parse(request) || !handle_is_open(run->handle) ||
		    queue_read(run->ring->call_ring->ring, op, request))
			break;
		run->outcomes[run->nr++] = NULL;
	}
	return run->nr;
}

/* Queues a read for each of a list of keys until one has to wait, and gives how many it queued. */
PyObject *ring_read_many(struct ring *ring, PyObject *args)
{
	struct request request = {};
	Py_ssize_t first, nr = 0;
	PyObject *keys;
	struct run run;
	int op, waits;

	run.ring = ring;
	if (!PyArg_ParseTuple(args, "OnO!iO!O&p", &run.book, &first, handle_type, &run.handle, &op,
			      &PyList_Type, &keys, to_read_params, &request, &waits))
		return NULL;
	request.handle = run.handle;
	do {
		run_begin(&run, first + nr);
		nr += queue_reads(&run, op, &request, keys, nr);
		if (waits && run.nr == PyList_Size(keys) && !PyErr_Occurred())
			run_settle(&run, request.opts.deadline);
		if (!run_hand_over(&run))
			return NULL;
	} while (run.nr == SMALL_RING);
	return PyLong_FromSsize_t(nr);
}

struct put_many {
	struct run run;
	PyObject *items;
	PyObject *in_hand; /* the next item, if it has been taken from @items */
	unsigned long long deadline, limit, bytes;
	unsigned int flags;
	int lazy; /* the next item may be slow to come, so each is submitted at once */
};

/* Returns 0, the error of the prep, or -EINVAL for an item that is not usual. */
static int queue_item(struct put_many *many, PyObject *item)
{
	struct stage_ring *ring = many->run.ring->call_ring->ring;
	struct request request;
	struct put_tensors put;
	int ret = -EINVAL;

	if (!PyTuple_CheckExact(item) || Py_SIZE(item) != 2 ||
	    !request_of_usual_key(&request, many->run.handle, PyTuple_GetItem(item, 0)))
		return ret;
	request.tag = many->run.first_tag + many->run.nr;
	request.opts.deadline = many->deadline;
	request.opts.flags = many->flags;
	request.batched = !many->lazy && (many->run.nr + 1) % PUT_BURST;
	if (put_tensors_of_usual(&put, &request, PyTuple_GetItem(item, 1)) &&
	    !handle_closed(request.handle))
		ret = queue_put(ring, &request, &put);
	if (!ret)
		many->bytes += put.nbytes;
	put_tensors_release(&put);
	return ret;
}

/* Queues a window of puts. Returns as queue_item(), or -ENODATA after the last item. */
static int queue_items(struct put_many *many)
{
	struct run *run = &many->run;

	many->bytes = 0;
	while (run->nr < SMALL_RING && many->bytes < many->limit) {
		int ret;

		many->in_hand = many->in_hand ?: PyIter_Next(many->items);
		if (!many->in_hand)
			return -ENODATA;
		ret = queue_item(many, many->in_hand);
		if (ret)
			return ret;
		run->outcomes[run->nr++] = NULL;
		Py_CLEAR(many->in_hand);
	}
	return 0;
}

/* Moves the outcomes of a run that has succeeded to the end of @keys. */
static bool append_keys(struct run *run, PyObject *keys)
{
	bool done = true;

	for (unsigned int i = 0; i < run->nr; i++) {
		done = done && !PyList_Append(keys, run->outcomes[i]);
		Py_DECREF(run->outcomes[i]);
	}
	return done;
}

/*
 * Puts window after window while each succeeds promptly, and appends their keys to a list. Gives
 * None if that was all. Otherwise the last window is in the book, and this gives its payload, and a
 * list of the item that comes next if that has been taken.
 */
PyObject *ring_put_many(struct ring *ring, PyObject *args)
{
	struct put_many many;
	struct run *run = &many.run;
	PyObject *keys, *left = NULL;
	int waits, ret;

	run->ring = ring;
	many.in_hand = NULL;
	if (!PyArg_ParseTuple(args, "OO!O!OpKKIp", &run->book, &PyList_Type, &keys, handle_type,
			      &run->handle, &many.items, &many.lazy, &many.deadline, &many.limit,
			      &many.flags, &waits))
		return NULL;
	if (!PyIter_Check(many.items))
		return PyErr_Format(PyExc_TypeError, "put_many takes an iterator");
	do {
		run_begin(run, PyList_Size(keys));
		ret = queue_items(&many);
		/* With the ring's argument area full, this window ends early. */
		if (ret == -ENOBUFS && run->nr)
			ret = 0;
		if (ret == -ETIMEDOUT)
			raise_last(ret);
		if (waits && (!ret || ret == -ENODATA) && !PyErr_Occurred())
			run_settle(run, many.deadline);
		if (run->nr_done < run->nr || (ret && ret != -ENODATA) || PyErr_Occurred()) {
			if (ring->context->ctx)
				stage_ring_submit(ring->call_ring->ring);
			if (run_hand_over(run))
				left = many.in_hand ?
					       Py_BuildValue("K[O]", many.bytes, many.in_hand) :
					       Py_BuildValue("K[]", many.bytes);
			break;
		}
		if (!append_keys(run, keys) || PyErr_CheckSignals())
			break;
		left = ret ? Py_NewRef(Py_None) : NULL;
	} while (!left);
	Py_XDECREF(many.in_hand);
	return left;
}
