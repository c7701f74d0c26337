/*
 * libstage._core: the public C API as Python objects. What is policy lives in the Python modules.
 * The GIL guards every member of these structs.
 */
#ifndef PYTHON_CORE_H
#define PYTHON_CORE_H

#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <stage.h>

/* Counts the calls that use a C handle without the GIL, so that a close can wait for them. */
typedef unsigned int users_t;

struct context {
	PyObject ob_base;
	struct stage_ctx *ctx; /* NULL once closed, which ends its handles and rings too */
	users_t users;
	void *buffers; /* a tsearch() tree of its live struct buffer */
};

struct handle {
	PyObject ob_base;
	struct context *context;
	struct stage_map *map; /* NULL once closed */
	users_t users;
	bool watched;
};

struct buffer {
	PyObject ob_base;
	struct context *context;
	struct stage_buf *buf;
	uintptr_t start;
	size_t size;
	bool readonly;
	bool on_device;
};

extern PyTypeObject *context_type, *handle_type, *buffer_type, *ring_type;
extern PyType_Spec context_spec, handle_spec, buffer_spec, ring_spec;
extern PyMethodDef dlpack_functions[], device_functions[];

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
PyObject *raise_last(int err);
PyObject *raise_closed(const char *what);
PyObject *int_or_raise(int64_t ret);
void wait_for_users(const users_t *users);
void object_free(void *object);
PyObject *text_new(const char *text);
PyObject *shape_new(const int64_t *shape, unsigned int ndim);
/* Returns the number of dimensions, or -1. */
int shape_parse(PyObject *tuple, int64_t shape[STAGE_MAX_DIMS]);

/* Both raise if the answer is no. */
bool context_is_open(const struct context *context);
bool handle_is_open(const struct handle *handle);

/* handle.c */
PyObject *context_open_map(struct context *context, PyObject *args);

/* buffer.c */
/* Takes over the reference to @buf, even if it fails. */
PyObject *buffer_new(struct context *context, struct stage_buf *buf, bool readonly, bool on_device);
struct stage_buf *buffer_around(struct context *context, const void *data, size_t size);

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
void put_tensors_release(struct put_tensors *put);
PyObject *tuple_to_python(struct context *context, const struct stage_tuple *tuple);

/* stats.c */
PyObject *context_stats(struct context *context, PyObject *unused);
PyObject *context_records(struct context *context, PyObject *args);
PyObject *handle_stats(struct handle *handle, PyObject *unused);

#endif
