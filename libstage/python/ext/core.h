/*
 * libstage._core: the public C API as Python objects. What is policy lives in the Python modules.
 * The GIL guards every member of these structs.
 */
#pragma once

#define Py_LIMITED_API 0x030b0000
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
#define SLICE (100 * STAGE_MSEC)
/* The user_data of cancels, whose completions nobody needs. */
#define CANCEL_TAG UINT64_MAX

/* The context's one ring for the calls of direct.c. */
struct direct_call {
	struct stage_ring *ring;
	struct handle *handle; /* of the call in progress, if any */
	unsigned long thread;
};

struct context {
	PyObject ob_base;
	struct stage_ctx *ctx; /* NULL once closed, which ends its handles and rings too */
	users_t users;
	void *buffers;	     /* a tsearch() tree of its live struct buffer */
	bool awaits_buffers; /* it has no reference left, and the last of those frees it */
	struct direct_call direct;
};

struct handle {
	PyObject ob_base;
	struct context *context;
	struct stage_map *map; /* NULL once closed */
	users_t users;
	bool on_gpu;
	bool closing;	   /* its direct call is to end */
	bool close_is_due; /* a signal's handler closed it during that call */
	bool kept_alive;   /* it has a reference to itself, until it is closed */
};

struct buffer {
	PyObject ob_base;
	struct context *context; /* not a reference; NULL once that is gone */
	struct stage_buf *buf;
	uintptr_t start;
	size_t size;
	bool readonly;
	bool on_device;
};

extern PyTypeObject *context_type, *handle_type, *buffer_type, *ring_type, *result_type;
extern PyType_Spec context_spec, handle_spec, buffer_spec, ring_spec, fields_spec, result_spec;
extern PyMethodDef dlpack_functions[], name_functions[], set_functions[], tensor_functions[];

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

/* The same for a call on a handle, which needs its context too. */
#define UNLOCKED_ON(handle, call)                            \
	({                                                   \
		int64_t status_;                             \
                                                             \
		(handle)->users++;                           \
		status_ = UNLOCKED((handle)->context, call); \
		(handle)->users--;                           \
		status_;                                     \
	})

/* module.c */
PyObject *error_new(int err, const char *message, long pid);
/* These raise, and return NULL. */
PyObject *raise_object(PyObject *error); /* takes over the reference, which may be NULL */
PyObject *raise_error(int err, const char *message);
PyObject *raise_last(int err);
PyObject *raise_closed(const char *what);
PyObject *int_or_raise(int64_t ret);
void sleep_briefly(void);
void wait_for_users(const users_t *users);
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

/* handle.c */
struct description {
	struct stage_map_desc desc;
	struct stage_field fields[STAGE_MAX_FIELDS];
	int64_t shapes[STAGE_MAX_FIELDS][STAGE_MAX_DIMS];
};

/* A converter for "O&". The result points into @tuple, and has no size if that is None. */
int to_description(PyObject *tuple, void *description);
/* Takes over @map, even if it fails. */
PyObject *handle_new(struct context *context, struct stage_map *map);
void handle_shut(struct handle *handle);
PyObject *context_open_map(struct context *context, PyObject *args);

/* buffer.c */
/* Takes over the reference to @buf, even if it fails. */
PyObject *buffer_new(struct context *context, struct stage_buf *buf, bool readonly, bool on_device);
struct stage_buf *buffer_around(struct context *context, const void *data, size_t size);
void context_dealloc(struct context *self);
/* For a context that is about to be freed. False if its last buffer is to do that instead. */
bool buffers_let_go(struct context *context);

/* device_names.c. The first is a converter for "O&". */
int to_device_name(PyObject *text, void *name);
PyObject *device_name_new(const struct stage_device_name *name);

/* tensors.c */
struct put_tensors {
	unsigned int nr;
	bool slow; /* the prep may copy a lot, or wait for a stream */
	struct stage_tensor tensors[STAGE_MAX_FIELDS];
	Py_buffer views[STAGE_MAX_FIELDS];
	int64_t shapes[STAGE_MAX_FIELDS][STAGE_MAX_DIMS];
};

/* Call put_tensors_release() whatever this returns. */
bool put_tensors_parse(struct put_tensors *put, struct context *context, PyObject *values);
/* The same for NumPy arrays that need no conversion, one for each field. It never raises. */
bool put_tensors_of_arrays(struct put_tensors *put, struct handle *handle, PyObject *values);
void put_tensors_release(struct put_tensors *put);
PyObject *tensor_to_python(struct context *context, const struct stage_tensor *tensor, bool *raw);

/* result.c */
PyObject *tuple_to_python(struct context *context, const struct stage_tuple *tuple);

/* ring.c */
/* What puts and reads have in common. */
struct request {
	unsigned long long tag, mask;
	struct handle *handle;
	PyObject *key_object;
	int64_t key;
	struct stage_opts opts;
	int fields[STAGE_MAX_FIELDS];
};

/* A converter for "O&". */
int to_read_params(PyObject *params, void *out);
bool request_parse(struct request *request);
int queue_put(struct stage_ring *ring, struct stage_map *map, const struct request *request,
	      const struct put_tensors *put);
int queue_read(struct stage_ring *ring, struct stage_map *map, int op,
	       const struct request *request);
/* With @raising an error is raised, and otherwise it is the outcome. */
PyObject *take_outcome(struct context *context, struct stage_ring *ring,
		       const struct stage_cqe *head, bool raising);
PyObject *handle_put_waiting_for_memory(struct handle *handle, PyObject *args);

/* direct.c */
PyObject *handle_put(struct handle *handle, PyObject *const *args, Py_ssize_t nr);
PyObject *handle_read(struct handle *handle, PyObject *const *args, Py_ssize_t nr);
/* Waits for the call on @handle, or with NULL on any, to end. False if it is this thread's own. */
bool direct_call_wait(struct context *context, const struct handle *handle);

/* stats.c */
PyObject *context_stats(struct context *context, PyObject *unused);
PyObject *context_records(struct context *context, PyObject *args);
PyObject *handle_stats(struct handle *handle, PyObject *unused);
