/*
 * Copying samples into a batch that is larger than the CPU's caches.
 *
 * memcpy() sees one sample at a time, so it takes the copy for a small one, and reads each line of
 * the batch from memory before it overwrites the line. Streaming stores leave that read out.
 */
#include "core.h"

#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>

#define LINE_BYTES 64
/* How far the prefetches of all runs together are ahead of the copy. */
#define PREFETCH_BYTES 2048

/* Copies @nr_runs distant parts of the bytes in turn, a line of each at a time. */
__attribute__((target("avx"))) static void stream_runs(char *to, const char *from, size_t len,
						       size_t nr_runs)
{
	size_t head = Py_MIN(len, -(uintptr_t)to % LINE_BYTES);
	size_t run = (len - head) / nr_runs / LINE_BYTES * LINE_BYTES;
	size_t tail = head + nr_runs * run;
	size_t ahead = PREFETCH_BYTES / nr_runs;

	memcpy(to, from, head);
	for (size_t first = head; first < head + run; first += LINE_BYTES) {
		for (size_t at = first; at < tail; at += run) {
			const __m256i *source = (const void *)(from + at);
			__m256i *target = (void *)(to + at);

			__builtin_prefetch(from + at + ahead);
			_mm256_stream_si256(target, _mm256_loadu_si256(source));
			_mm256_stream_si256(target + 1, _mm256_loadu_si256(source + 1));
		}
	}
	memcpy(to + tail, from + tail, len - tail);
	/* Streaming stores are not ordered before the store that publishes the batch. */
	_mm_sfence();
}

static void stream(char *to, const char *from, size_t len)
{
	/* Intel's CPUs prefetch within one page, and gain from several runs. AMD's lose. */
	if (__builtin_cpu_supports("avx"))
		stream_runs(to, from, len, __builtin_cpu_is("intel") ? 4 : 1);
	else
		memcpy(to, from, len);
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
