/* The way into every call, and cards and their contexts. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "gpu/standin/internal.h"

#define MAX_PUSHES 16

struct driver driver = { PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER };

__thread bool in_host_function;
static __thread CUcontext pushed[MAX_PUSHES];
static __thread int nr_pushed;

struct standin *standin_reset(void)
{
	struct standin *control = mmap(NULL, sizeof(*control), PROT_READ | PROT_WRITE,
				       MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	if (control == MAP_FAILED)
		abort();
	control->nr_cards = 2;
	control->card_memory = 1 << 30;
	control->permits = STANDIN_UNLIMITED;
	driver.control = control;
	return control;
}

struct standin_counts standin_counts(void)
{
	return (struct standin_counts){ driver.calls, driver.main_thread_calls, driver.objects };
}

static void in_child(void)
{
	driver.forked = driver.initialised;
	driver.calls = 0;
	driver.main_thread_calls = 0;
	driver.objects = 0;
}

static __attribute__((constructor)) void at_load(void)
{
	standin_reset();
	pthread_atfork(NULL, NULL, in_child);
}

static __attribute__((destructor)) void at_exit(void)
{
	if (driver.objects)
		violation(CUDA_SUCCESS, "%d objects were never destroyed", driver.objects);
}

CUresult violation(CUresult result, const char *fmt, ...)
{
	char text[256];
	va_list args;

	va_start(args, fmt);
	vsnprintf(text, sizeof(text), fmt, args);
	va_end(args);
	fprintf(stderr, "stand-in driver: %s\n", text);
	driver.control->violations++;
	return result;
}

void *object_new(size_t size)
{
	void *object = calloc(1, size);

	if (!object)
		abort();
	driver.objects++;
	return object;
}

void object_free(void *object)
{
	driver.objects--;
	free(object);
}

static CUresult injected(const char *name)
{
	struct standin *control = driver.control;
	size_t len = strcspn(name, "_");

	if (control->fail_times <= 0 || strncmp(control->fail_call, name, len) != 0 ||
	    control->fail_call[len] || control->fail_skip-- > 0)
		return CUDA_SUCCESS;
	control->fail_times--;
	return control->fail_result;
}

static CUresult check_needs(const char *name, enum needs needs)
{
	if (in_host_function)
		return violation(CUDA_ERROR_NOT_PERMITTED, "%s in a host function", name);
	if (needs == NEEDS_NOTHING)
		return CUDA_SUCCESS;
	if (!driver.initialised)
		return violation(CUDA_ERROR_NOT_INITIALIZED, "%s before cuInit", name);
	if (needs == NEEDS_INIT)
		return CUDA_SUCCESS;
	if (!nr_pushed || !current_context()->refs)
		return violation(CUDA_ERROR_INVALID_CONTEXT, "%s without a current context", name);
	return needs == NEEDS_CONTEXT ? current_context()->fault : CUDA_SUCCESS;
}

CUresult call_enter(const char *name, enum needs needs)
{
	CUresult result;

	driver.calls++;
	driver.main_thread_calls += gettid() == getpid();
	if (driver.forked)
		return CUDA_ERROR_NOT_INITIALIZED;
	pthread_mutex_lock(&driver.lock);
	result = check_needs(name, needs) ?: injected(name);
	if (result)
		pthread_mutex_unlock(&driver.lock);
	return result;
}

void call_leave(const CUresult *entered)
{
	if (!*entered)
		pthread_mutex_unlock(&driver.lock);
}

CUcontext current_context(void)
{
	return pushed[nr_pushed - 1];
}

CUcontext context_of(CUdevice device)
{
	return device >= 0 && device < driver.nr_visible ? &driver.contexts[device] : NULL;
}

/* An ordinal, or a UUID, whose every byte tells the card. Negative for anything else. */
static long parse_card(const char *text)
{
	char *end;
	long card = strtol(text, &end, 10);

	if (strncmp(text, "GPU-a", 5) == 0)
		return text[5] - '0';
	return end == text ? -1 : card;
}

/* As in a driver, the list ends at the first entry that names no card. */
static void find_visible(const char *list)
{
	for (driver.nr_visible = 0; driver.nr_visible < driver.control->nr_cards;) {
		CUcontext context = &driver.contexts[driver.nr_visible];
		long card = list ? parse_card(list) : driver.nr_visible;

		if (card < 0 || card >= driver.control->nr_cards)
			break;
		if (list) {
			list = strchrnul(list, ',');
			list += *list == ',';
		}
		context->card = (int)card;
		list_init(&context->streams);
		driver.nr_visible++;
	}
}

CUresult cuInit(unsigned int Flags)
{
	ENTER(NEEDS_NOTHING);
	if (Flags)
		return CUDA_ERROR_INVALID_VALUE;
	if (!driver.initialised)
		find_visible(getenv("CUDA_VISIBLE_DEVICES"));
	driver.initialised = driver.nr_visible;
	return driver.initialised ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int *count)
{
	ENTER(NEEDS_INIT);
	*count = driver.nr_visible;
	return CUDA_SUCCESS;
}

#define ENTER_DEVICE(device)     \
	ENTER(NEEDS_INIT);       \
	if (!context_of(device)) \
	return CUDA_ERROR_INVALID_DEVICE

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
	ENTER_DEVICE(ordinal);
	*device = ordinal;
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice dev)
{
	ENTER_DEVICE(dev);
	snprintf(name, len, "Stand-in %d", context_of(dev)->card);
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice dev)
{
	ENTER_DEVICE(dev);
	memset(uuid->bytes, 0xa0 + context_of(dev)->card, sizeof(uuid->bytes));
	return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice dev)
{
	ENTER_DEVICE(dev);
	*bytes = driver.control->card_memory;
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev)
{
	ENTER_DEVICE(dev);
	if (attrib != CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)
		return CUDA_ERROR_INVALID_VALUE;
	*pi = !driver.control->cannot_share;
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev)
{
	ENTER_DEVICE(dev);
	*pctx = context_of(dev);
	(*pctx)->refs++;
	driver.objects++;
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev)
{
	CUcontext context = context_of(dev);

	ENTER_DEVICE(dev);
	if (!context->refs)
		return violation(CUDA_ERROR_INVALID_CONTEXT, "a context was released too often");
	driver.objects--;
	if (!--context->refs) {
		streams_end_context(context);
		context->fault = CUDA_SUCCESS;
	}
	return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx)
{
	ENTER(NEEDS_INIT);
	if (!ctx || !ctx->refs || nr_pushed == MAX_PUSHES)
		return violation(CUDA_ERROR_INVALID_CONTEXT, "that context cannot be pushed");
	pushed[nr_pushed++] = ctx;
	return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *pctx)
{
	ENTER(NEEDS_ANY_CONTEXT);
	*pctx = pushed[--nr_pushed];
	return CUDA_SUCCESS;
}
