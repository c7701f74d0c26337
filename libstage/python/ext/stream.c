/*
 * Copying samples into a batch that is larger than the CPU's caches.
 *
 * memcpy() sees one sample at a time, so it takes the copy for a small one, and reads each line of
 * the batch from memory before it overwrites the line. Streaming stores leave that read out.
 */
#include "core.h"

#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>

#define LINE_BYTES 64
/* The hardware prefetches within one page, so several distant runs are copied in turn. */
#define NR_RUNS 4
#define PREFETCH_BYTES 512

static void stream_line(char *to, const char *from)
{
	__builtin_prefetch(from + PREFETCH_BYTES);
#pragma GCC unroll 4
	for (size_t i = 0; i < LINE_BYTES; i += sizeof(__m128i))
		_mm_stream_si128((void *)(to + i), _mm_loadu_si128((const void *)(from + i)));
}

static void stream(char *to, const char *from, size_t len)
{
	size_t head = Py_MIN(len, -(uintptr_t)to % LINE_BYTES);
	size_t run = (len - head) / NR_RUNS / LINE_BYTES * LINE_BYTES;
	size_t tail = head + NR_RUNS * run;

	memcpy(to, from, head);
	for (size_t at = head; at < head + run; at += LINE_BYTES)
		for (size_t i = 0; i < NR_RUNS; i++)
			stream_line(to + at + i * run, from + at + i * run);
	memcpy(to + tail, from + tail, len - tail);
	/* Streaming stores are not ordered before the store that publishes the batch. */
	_mm_sfence();
}
#else
#define stream memcpy
#endif

/* Takes addresses, since a tensor of PyTorch's offers no buffer. The caller keeps them valid. */
static PyObject *stream_copy(PyObject *module, PyObject *args)
{
	unsigned long to, from;
	PyThreadState *thread;
	Py_ssize_t len;

	if (!PyArg_ParseTuple(args, "kkn", &to, &from, &len))
		return NULL;
	thread = PyEval_SaveThread();
	stream((char *)to, (const char *)from, len);
	PyEval_RestoreThread(thread);
	return Py_NewRef(Py_None);
}

PyMethodDef stream_functions[] = {
	{ "stream_copy", stream_copy, METH_VARARGS },
	{},
};
