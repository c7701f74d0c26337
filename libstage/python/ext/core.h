/*
 * libstage._core: the public C API as Python objects. What is policy lives in the Python modules.
 * The GIL guards every member of these structs.
 */
#pragma once

#define Py_LIMITED_API 0x030b0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* In the headers of 3.12 and 3.13 these add no reference, which Python 3.11 needs. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <stage.h>

/* Counts the calls that use a C handle without the GIL, so that a close can wait for them. */
typedef unsigned int users_t;

/* The longest sleep. A signal that another thread takes does not end one, so Python must look. */
#define SLICE STAGE_CHECK_INTERVAL
/* How long to wait for an answer that is not needed, but keeps the next call from overtaking. */
#define MOMENT (50 * STAGE_MSEC)
/* The deadline of a call that does not wait. It gives up after the peer timeout. */
#define AT_ONCE 1
/* The user_data of requests whose completions nobody needs. */
#define UNWANTED_TAG UINT64_MAX
#define SMALL_RING   128
/* The reads that have no opcode of their own. The key of the first is the least that will do. */
#define OP_LATEST      256
#define OP_POP_COLUMNS 257
/* Added to a batch read, which gives a pair: the keys that are ready, and if no more can come. */
#define ONLY_COUNT 512

/* A ring, with what is known of its requests. They can outlast the calls that made them. */
struct call_ring {
	struct stage_ring *ring;
	unsigned int entries;
	/* By tag: the arguments of a Ring's prep, or once that is given up only its handle. */
	PyObject *requests;
	struct call_ring *next_spare;
	struct call_ring *next, **pprev; /* among all of its context's */
};

struct context {
	PyObject ob_base;
	struct stage_ctx *ctx; /* NULL once its handles and rings have ended with it */
	bool closed;	       /* calls must leave, so that @ctx can end */
	bool hosts;
	bool known; /* others may know its endpoint */
	users_t users;
	struct buffer *buffers; /* the tree of those that live */
	bool awaits_buffers;	/* it has no reference left, and the last of those frees it */
	uint64_t last_tag;
	struct call_ring *call_rings, *spare_call_rings;
	struct result *unkept;
	struct errand *errands; /* those that their thread has not begun */
	users_t nr_errands;	/* with the one that it has */
	unsigned int nr_forks;	/* when it was made */
};

struct handle {
	PyObject ob_base;
	struct context *context;
	struct stage_map *map; /* NULL once it has ended */
	bool closed;	       /* calls must leave, so that @map can end */
	users_t users;	       /* with those of its views */
	struct handle
		*whole; /* itself, or for a view a reference to the handle that it is part of */
	PyObject *view; /* a view's group, or None for the keys that were set aside */
	PyObject *name;
	bool on_gpu;
	bool kept_alive;     /* it has a reference to itself, until it is closed */
	bool has_window;     /* of posted puts, which its other requests must not pass */
	bool posts;	     /* its puts go in that window */
	bool posted_batches; /* it has posted a batch at some time */
	/* For the usual calls, from learn(). Until then they decline. */
	PyObject *field_names;
	unsigned int nr_fields;
	uint8_t dtypes[STAGE_MAX_FIELDS];
	PyTypeObject *tuple_type; /* for a read of the fields in @tuple_mask, if all are NumPy's */
	uint64_t tuple_mask;
	bool last_was_small; /* its last read gave no buffer */
};

/*
 * What a read gives. It owns a popped tuple until it is kept, and a lease until that ends: one that
 * is dropped before then goes back to the map. A struct sequence would add a tenth to a pop.
 */
struct result {
	PyObject ob_base;
	PyObject *tensors;
	long long key;
	unsigned long long mask, token;
	unsigned long long delay; /* of its nack */
	unsigned int deliveries;
	bool any_raw;
	bool named; /* @tensors is the Tuple that the user gets, if no order was asked for */
	bool returned;
	struct handle *handle;	   /* while it owns something */
	struct stage_tuple *tuple; /* until it is kept */
	PyObject *batch; /* or a capsule of a struct stage_batch, which columns may share */
	struct result *next, **pprev; /* in the context's list, while it has @tuple or @batch */
	/* Of a batch: a Result for each key, or else columns in @tensors. */
	PyObject *keys, *rows;
};

/* How a result can give up what it owns. */
enum ending {
	END_ACK,
	END_NACK,
	END_RETURN,
	END_RENEW, /* only for a Ring: it keeps the lease */
};

struct buffer {
	PyObject ob_base;
	struct context *context; /* not a reference; NULL once that is gone */
	struct stage_buf *buf;
	uintptr_t start;
	size_t size;
	struct buffer *children[2]; /* in the context's tree: the lower and the higher */
	uintptr_t reach;	    /* the highest end of it and its descendants */
	bool readonly;
	bool on_device;
};

extern PyTypeObject *context_type, *handle_type, *buffer_type, *ring_type, *result_type,
	*lease_type;
extern PyType_Spec context_spec, handle_spec, buffer_spec, ring_spec, fields_spec, items_spec,
	result_spec, lease_spec, leases_spec;
extern PyMethodDef dlpack_functions[], name_functions[], set_functions[], array_functions[],
	value_functions[], torch_functions[], sigint_functions[], watch_functions[],
	stream_functions[], ragged_functions[], fields_functions[];

/* Evaluates @call without the GIL, while @owner, a context or a handle, cannot close. */
#define UNLOCKED(owner, call)                  \
	({                                     \
		PyThreadState *thread_;        \
		__typeof__(call) result_;      \
                                               \
		(owner)->users++;              \
		thread_ = PyEval_SaveThread(); \
		result_ = (call);              \
		PyEval_RestoreThread(thread_); \
		(owner)->users--;              \
		result_;                       \
	})

static inline bool handle_closed(const struct handle *handle)
{
	return handle->closed || handle->whole->closed || handle->context->closed;
}

/* An exception that is kept aside while other calls are made. */
struct pending_error {
	PyObject *type, *value, *traceback;
};

/* What may end a blocking call of the library. */
struct watch {
	const struct context *context;
	const struct handle *handle; /* may be NULL */
	PyThreadState *thread;
	struct pending_error error; /* that a signal's handler has raised */
};

/* watch.c */
void watch_begin(struct watch *watch);
/* For a call that has returned @ret. Gives whether to make it again. */
bool watch_end(struct watch *watch, int64_t ret);
/* Whether this thread runs a signal's handler from within a call of the library. */
bool watch_is_nested(void);

static inline struct watch watch_of_context(const struct context *context)
{
	return (struct watch){ context };
}

static inline struct watch watch_of_handle(const struct handle *handle)
{
	return (struct watch){ handle->context, handle };
}

/* Evaluates @call, which releases the GIL. Signals' handlers run while it waits. */
#define WATCHED(what, call)                          \
	({                                           \
		struct watch watch_ = (what);        \
		int64_t last_;                       \
                                                     \
		do {                                 \
			watch_begin(&watch_);        \
			last_ = (call);              \
		} while (watch_end(&watch_, last_)); \
		last_;                               \
	})

/* Gives -EINTR, having raised, if a signal's handler raises or @owner is closed meanwhile. */
#define RESTARTING(owner, call)                      \
	WATCHED(_Generic(owner, struct handle *      \
			 : watch_of_handle, default  \
			 : watch_of_context)(owner), \
		call)

/* UNLOCKED() for a call on a handle, which needs its context too. */
#define UNLOCKED_ON(handle, call)                            \
	({                                                   \
		int64_t status_;                             \
                                                             \
		(handle)->whole->users++;                    \
		status_ = UNLOCKED((handle)->context, call); \
		(handle)->whole->users--;                    \
		status_;                                     \
	})

/* Gives the number that @call returns, or raises. @call may use the variable "map". */
#define CALL_ON(self, call)                                                                      \
	({                                                                                       \
		struct stage_map *map = (self)->map;                                             \
                                                                                                 \
		handle_is_open(self) ? int_or_raise(RESTARTING(self, UNLOCKED_ON(self, call))) : \
				       NULL;                                                     \
	})

/* module.c */
PyObject *error_new(int err, const char *message, long pid);
/* These raise, and return NULL. */
PyObject *raise_object(PyObject *error); /* takes over the reference, which may be NULL */
PyObject *raise_error(int err, const char *message);
PyObject *raise_last(int err);
PyObject *raise_closed(const char *what);
PyObject *raise_unanswered(void);
PyObject *int_or_raise(int64_t ret);
/* Lets other threads run, for a caller that polls. */
void pause_briefly(void);
/* False if some are left at @deadline, which may be 0 for none. */
bool wait_for_users(const users_t *users, uint64_t deadline);
void object_free(void *object);
/* Takes over @item, which may be NULL. Sets *@list to NULL if it fails. */
void append_to(PyObject **list, PyObject *item);
PyObject *text_new(const char *text);
PyObject *shape_new(const int64_t *shape, unsigned int ndim);
/* Returns the number of dimensions, or -1. */
int shape_parse(PyObject *tuple, int64_t shape[STAGE_MAX_DIMS]);

/* Both raise Closed when they return false. */
bool context_is_open(const struct context *context);
bool handle_is_open(const struct handle *handle);
/* When to give up a request that has @deadline. 0 is never. */
uint64_t give_up_time(const struct context *context, uint64_t deadline);
/* When a MOMENT that begins now ends, or the grace if that is shorter. */
uint64_t moment_end(const struct context *context);
/* When a close that is not @patient stops waiting for the threads that are in the library. */
uint64_t close_deadline(const struct context *context, bool patient);

/* handle.c */
struct description {
	struct stage_map_desc desc;
	struct stage_field fields[STAGE_MAX_FIELDS];
	int64_t shapes[STAGE_MAX_FIELDS][STAGE_MAX_DIMS];
	struct stage_group groups[STAGE_MAX_GROUPS];
};

/* A converter for "O&". The result points into @tuple, and has no size if that is None. */
int to_description(PyObject *tuple, void *description);
/* Takes over @map, even if it fails. */
PyObject *handle_new(struct context *context, struct stage_map *map);
/* Gives @handle, or if that is closed a new one on its map. */
struct handle *handle_reopen(struct handle *handle);
PyObject *context_open_map(struct context *context, PyObject *args);

/* pipeline/batch_read.c */
/* Copies them into an array. */
PyObject *integers_new(const int64_t *integers, int64_t nr);
/* Takes over @batch, even if it fails. */
PyObject *result_of_batch(struct handle *handle, struct stage_batch *batch);
/* For a batch that is being kept. Each of its leases goes to the Result of its key. */
void batch_hand_over(struct result *result);

static inline struct stage_batch *batch_of(PyObject *capsule)
{
	return PyCapsule_GetPointer(capsule, NULL);
}

/* pipeline/calls.c */
PyObject *handle_has_pipelines(struct handle *handle, PyObject *unused);
PyObject *handle_view(struct handle *handle, PyObject *name);
PyObject *handle_drop(struct handle *handle, PyObject *args);
PyObject *handle_entries(struct handle *handle, PyObject *number);
PyObject *result_renew(struct result *result, PyObject *unused);

/* buffer.c */
/* Takes over the reference to @buf, even if it fails. */
PyObject *buffer_new(struct context *context, struct stage_buf *buf, bool readonly, bool on_device);
/* The same for @size bytes of it. */
PyObject *buffer_of_part(struct context *context, struct stage_buf *buf, const void *start,
			 size_t size, bool readonly, bool on_device);
void context_dealloc(struct context *self);
/* For a context that is about to be freed. False if its last buffer is to do that instead. */
bool buffers_let_go(struct context *context);

/* buffer_tree.c. The first two return the new root. */
struct buffer *buffer_tree_add(struct buffer *tree, struct buffer *buffer);
struct buffer *buffer_tree_remove(struct buffer *tree, const struct buffer *buffer);
/* A buffer that holds all of these bytes, or NULL. */
struct stage_buf *buffer_around(struct context *context, const void *data, size_t size);

/* device_names.c. The first is a converter for "O&". */
int to_device_name(PyObject *text, void *name);
PyObject *device_name_new(const struct stage_device_name *name);

/* tensors.c */
struct request;

struct put_tensors {
	unsigned int nr;
	size_t nbytes;
	bool slow; /* the prep may copy a lot, or wait for a stream */
	struct stage_tensor tensors[STAGE_MAX_FIELDS];
	PyObject *arrays[STAGE_MAX_FIELDS]; /* or where one is NULL, the view keeps the memory */
	Py_buffer views[STAGE_MAX_FIELDS];
	int64_t shapes[STAGE_MAX_FIELDS][STAGE_MAX_DIMS];
};

/* Call put_tensors_release() whatever this returns. */
bool put_tensors_parse(struct put_tensors *put, struct context *context, PyObject *values);
/* The same for a user's values, if all are usual. It chooses the fields that a dictionary names. */
bool put_tensors_of_usual(struct put_tensors *put, struct request *request, PyObject *values);
/* Describes a Value. Release @view whatever this returns. */
bool value_parse(PyObject *value, struct stage_tensor *tensor, int64_t *shape, Py_buffer *view);
/* Gives a tensor that lies in the pool a reference to its buffer. */
void tensor_find_buffer(struct stage_tensor *tensor, struct context *context);
void put_tensors_release(struct put_tensors *put);
PyObject *tensor_to_python(struct context *context, const struct stage_tensor *tensor, bool *raw);

/* result.c */
/* Takes over @tuple, even if it fails. @handle gives the class of its values, and may be NULL. */
PyObject *result_of_read(struct context *context, struct handle *handle, bool owns,
			 struct stage_tuple *tuple);
/* Makes room for the tensors of its mask, in the user's class if @handle has that. */
bool result_make_tensors(struct result *result, const struct handle *handle, uint32_t nr);
/* Makes @result the owner of its tuple or batch. */
void result_own(struct result *result, struct handle *handle);
int result_prep_end(const struct result *result, struct stage_sqe *sqe, struct stage_map *map,
		    enum ending ending);
/* For when the request that ends it is queued. */
void result_ended(struct result *result, enum ending ending);
/* Once the context is closed, makes errands of the tuples that have not reached their callers. */
void results_give_back(struct context *context);
/* Hands the tuple over, as a pair of @key and its values. None stands for its own key. */
PyObject *result_keep_as(struct result *self, PyObject *key);
/*
 * The same pair for a small popped @tuple of all fields, with no Result. Takes it over, even if it
 * fails. *@spare is NULL or the values of an earlier call, which are refilled or replaced.
 */
PyObject *item_of_whole(struct handle *handle, struct stage_tuple *tuple, PyObject *key,
			PyObject **spare);
int handle_set_kept(struct handle *handle, PyObject *results, void *unused);
int handle_set_popped(struct handle *handle, PyObject *results, void *unused);

/* call_ring.c */
struct call_ring *
call_ring_borrow(struct context *context); /* NULL if none is spare; raises nothing */
/* The wait for it ends if @handle, which may be NULL, is closed. */
struct call_ring *call_ring_new(struct context *context, const struct handle *handle,
				unsigned int entries, uint64_t deadline);
void call_ring_release(struct context *context, struct call_ring *call_ring);
void call_ring_close(struct context *context, struct call_ring *call_ring);
void call_rings_forget(struct context *context);
/* Sleeps for a slice at most, and not past @until unless that is 0. */
int call_ring_sleep(struct context *context, struct call_ring *call_ring, uint64_t until);
/* @handle is that of a read, or None. Returns as stage_ring_give_up(), and raises nothing. */
int call_ring_give_up(struct call_ring *call_ring, uint64_t tag, PyObject *handle);
/* Takes the oldest completion. With @raising an error is raised, and otherwise is the outcome. */
PyObject *call_ring_take(struct context *context, struct call_ring *call_ring,
			 struct handle *handle, bool raising);
/* Drops the oldest completion, which nobody waits for. Raises nothing. */
void call_ring_drop(struct context *context, struct call_ring *call_ring);

/* request.c */
/* What puts and reads have in common. */
struct request {
	unsigned long long tag, mask;
	struct handle *handle;
	PyObject
		*key_object; /* None for the next key; in a put, a lease's Result makes it an ack */
	int64_t key;
	uint64_t token;
	struct stage_batch_terms terms;
	struct stage_opts opts;
	bool batched;	 /* a quick put is left for the caller to submit */
	bool has_waited; /* for pool memory, so the put's records may pass the limit */
	int fields[STAGE_MAX_FIELDS];
};

/* A converter for "O&". */
int to_read_params(PyObject *params, void *out);
bool request_parse(struct request *request);
struct stage_sqe *sqe_begin(struct stage_ring *ring, uint64_t tag);
/* The same for a request on a map, which is to start after the puts that @handle has posted. */
struct stage_sqe *sqe_begin_on(struct stage_ring *ring, const struct handle *handle, uint64_t tag);
int queue_put(struct stage_ring *ring, struct request *request, const struct put_tensors *put);
/*
 * The deadline of a prep that may ask the server for a buffer. Like any wait here, it is a slice.
 */
uint64_t prep_deadline(const struct context *context, uint64_t deadline);
/* For a prep that was @given that, and returned @ret. The end of a slice counts as -EINTR. */
int prep_outcome(int ret, uint64_t given, uint64_t deadline);
int queue_read(struct stage_ring *ring, int op, struct request *request);
/* Whether a prep that returned @ret can succeed if it is tried again. */
bool prep_may_retry(int ret);
PyObject *handle_put_waiting_for_memory(struct handle *handle, PyObject *args);

/* pipeline/batch_put.c */
/*
 * @keys is an array or None. @room is a list of one item, which after -EAGAIN is the size of a
 * Buffer to put in its place. If this raises, what it returns means nothing.
 */
int queue_put_batch(struct stage_ring *ring, struct request *request, PyObject *keys,
		    uint32_t nr_keys, PyObject *columns, PyObject *room);
PyObject *handle_post_batch(struct handle *handle, PyObject *args);

/* ring.c */
struct ring {
	PyObject ob_base;
	struct context *context;
	struct call_ring *call_ring;
};

/* Enters a request as pending. @args begins with its book, its position and its handle. */
bool ring_enter(struct ring *ring, PyObject *args, uint64_t tag);
/* Enters what became of a request among a book's outcomes or errors. */
bool book_enter(PyObject *book, PyObject *position, PyObject *outcome);
PyObject *context_ring(struct context *context, PyObject *args);

/* many.c */
PyObject *ring_read_many(struct ring *ring, PyObject *args);
PyObject *ring_put_many(struct ring *ring, PyObject *args);

/* posted.c */
/* Makes @call without the GIL, as RESTARTING() does. The deadline may be AT_ONCE. */
int call_posting(struct handle *handle,
		 int (*call)(struct stage_map *, struct stage_opts *, void *),
		 struct stage_opts *opts, void *arg);
/* Takes STAGE_WAIT, and STAGE_NO_ASK, under which it gives NotImplemented instead of waiting. */
PyObject *post_put(struct request *request, const struct put_tensors *put);
PyObject *handle_post_puts(struct handle *handle, PyObject *args);
/* For a put on a ring, which could otherwise come between their rows. False if it has raised. */
bool await_posted_batches(struct handle *handle, uint64_t deadline);
PyObject *handle_await_batches(struct handle *handle, PyObject *number);
PyObject *handle_stop_posting(struct handle *handle, PyObject *unused);
PyObject *handle_flush(struct handle *handle, PyObject *args);
/* For a handle that is dropped: its late errors go to sys.unraisablehook. */
void posted_report_errors(struct handle *handle);

/* usual.c */
extern unsigned int nr_forks; /* between the interpreter's start and this process */
bool usual_init(void);
/* Begins a request with no options. False, with nothing raised, unless @key is None or an int64. */
bool request_of_usual_key(struct request *request, struct handle *handle, PyObject *key);
PyObject *handle_put_usual(struct handle *handle, PyObject *const *args, Py_ssize_t nr);
/* Gives a pair of the key and the values. @spare is that of item_of_whole(). */
PyObject *pop_item_usual(struct handle *handle, PyObject *key, PyObject *options, PyObject **spare);
PyObject *handle_read_usual(struct handle *handle, PyObject *const *args, Py_ssize_t nr);
PyObject *handle_pop_batch_usual(struct handle *handle, PyObject *const *args, Py_ssize_t nr);
PyObject *context_empty_usual(struct context *context, PyObject *const *args, Py_ssize_t nr);

/* direct.c */
PyObject *run_put(struct request *request, const struct put_tensors *put);
/* Posts the put or runs it, whichever its handle does. Takes the flags of post_put(). */
PyObject *make_put(struct request *request, const struct put_tensors *put);
PyObject *run_read(struct request *request, int op);
PyObject *handle_put(struct handle *handle, PyObject *const *args, Py_ssize_t nr);
PyObject *handle_read(struct handle *handle, PyObject *const *args, Py_ssize_t nr);
/* Unless @answer_needed, this waits only a moment for the server. False if it has raised. */
bool result_end(struct result *result, enum ending ending, bool answer_needed);
/* The same for leases of one handle, with many in flight. It ends them all, even if it raises. */
bool results_end(struct result *const *results, size_t nr, enum ending ending, bool answer_needed);

/* errand.c. The first two take over what @result owns, and return false if they have raised. */
/* Makes the call on @handle, which is open, and leaves it to a thread if it gives up. */
bool errand_now(struct result *result, struct handle *handle, enum ending ending,
		bool answer_needed);
/* Leaves the call to a thread, and waits a moment for it. */
bool errand_later(struct result *result, enum ending ending);
/*
 * For a close, once no call is left: queues the errands where a silent server will find them. False
 * if a return has found no room or no open handle, which only a @patient call waits for.
 */
bool errands_leave_to_server(struct context *context, bool patient);
/* Frees them, once the context has ended. */
void errands_forget(struct context *context);

/* snapshot.c */
PyObject *context_snapshot(struct context *context, PyObject *args);

/* stats.c */
PyObject *context_stats(struct context *context, PyObject *unused);
PyObject *context_records(struct context *context, PyObject *args);
PyObject *handle_stats(struct handle *handle, PyObject *unused);
