#include "net/ucx/ucx.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LIBRARY "libucp.so.0"

/*
 * UCX reads these as it is loaded, before any call could set them. Without them it would take over
 * the signals of crashes and SIGHUP, print, start a thread, and patch mmap() in the C library.
 */
static char *const settings[] = {
	"UCX_HANDLE_ERRORS=none",
	"UCX_DEBUG_SIGNO=0",
	"UCX_LOG_LEVEL=fatal",
	"UCX_MEM_LOG_LEVEL=fatal",
	"UCX_VFS_ENABLE=n",
	"UCX_MEM_EVENTS=n",
	/* Payloads are in host memory, and these would load a second driver into a child. */
	"UCX_MODULES=^cuda,rocm,fuse",
};

static struct ucx *current;
/* The process in which a thread is loading, and the first in which one did; as from own_mark(). */
static unsigned int loading, first_loader;

static unsigned int own_mark(void)
{
	return *library->fork_generation + 1;
}

/* A mutex would stay locked in a child that was forked at the wrong moment. */
static void lock_loading(void)
{
	while (exchange(&loading, own_mark()) == own_mark())
		usleep(1000);
}

/* The user's own settings win. */
static bool is_set(const char *setting)
{
	size_t len = strcspn(setting, "=") + 1;

	for (char **entry = environ; entry && *entry; entry++)
		if (strncmp(*entry, setting, len) == 0)
			return true;
	return false;
}

static struct ucx *ucx_new(void)
{
	struct ucx *ucx;
	size_t nr = 0;

	while (environ && environ[nr])
		nr++;
	ucx = calloc(1, sizeof(*ucx) + (nr + ARRAY_SIZE(settings) + 1) * sizeof(char *));
	if (!ucx)
		return NULL;
	for (size_t i = 0; i < nr; i++)
		ucx->environment[i] = environ[i];
	for (size_t i = 0; i < ARRAY_SIZE(settings); i++)
		if (!is_set(settings[i]))
			ucx->environment[nr++] = settings[i];
	ucx->generation = *library->fork_generation;
	return ucx;
}

/*
 * UCX does not survive fork(): its one helper thread is missing in the child, and that thread's
 * epoll set is still the parent's. So a child whose parent had it loads a copy of its own.
 *
 * Unlike setenv(), lending a whole environment is safe while other threads call getenv().
 */
static void *open_library(struct ucx *ucx)
{
	char **saved = environ;
	void *handle;

	first_loader = first_loader ?: own_mark();
	ucx->is_copy = first_loader != own_mark();
	environ = ucx->environment;
	handle = ucx->is_copy ? dlmopen(LM_ID_NEWLM, LIBRARY, RTLD_NOW) : dlopen(LIBRARY, RTLD_NOW);
	if (environ == ucx->environment)
		environ = saved;
	return handle;
}

/*
 * A copy has a C library of its own, which shares the cache of thread stacks with the program's. To
 * reuse a stack it would free the last thread's TLS, with the wrong allocator. So its threads ask
 * for more than any in that cache has: more than the program's, and than an ancestor's copy.
 */
static int avoid_cached_stacks(const struct ucx *ucx)
{
	size_t usual = 0;
	pthread_attr_t attr;
	int err;

	/* It would crash in the first thread that such a library starts behind its back. */
	if (HAVE_THREAD_SANITIZER)
		return fail(-EPROTONOSUPPORT,
			    "under ThreadSanitizer, a child cannot use UCX if its parent has");
	pthread_attr_init(&attr);
	pthread_attr_getstacksize(&attr, &usual);
	err = pthread_attr_setstacksize(&attr, usual + ((64UL + ucx->generation) << 20)) ?:
		      ucx->pthread_setattr_default_np(&attr);
	pthread_attr_destroy(&attr);
	return err ? fail(-EIO, "cannot choose the stacks of UCX's threads") : 0;
}

static int load(void)
{
	struct ucx *ucx = ucx_new();
	bool whole = true;
	void *handle;
	int ret;

	if (!ucx)
		return fail_nomem();
	handle = open_library(ucx);
	/* Even after a failure, another thread may be reading the environment that was lent. */
	ucx->previous = current;
	current = ucx;
	if (!handle)
		return fail(-EPROTONOSUPPORT, "cannot load UCX: %s", dlerror());
#define FIND(name) whole = whole && (ucx->name = dlsym(handle, #name));
	UCX_CALLS(FIND)
	if (!whole)
		return fail(-EPROTONOSUPPORT, "this UCX is too old: %s", dlerror());
	ret = ucx->is_copy ? avoid_cached_stacks(ucx) : 0;
	ucx->usable = !ret;
	return ret;
}

int ucx_load(const struct ucx **ucxp)
{
	int ret;

	lock_loading();
	ret = current && current->usable && current->generation == *library->fork_generation ?
		      0 :
		      load();
	*ucxp = current;
	store_release(&loading, 0);
	return ret;
}

void ucx_enter(const struct ucx *ucx)
{
	/* A child's copy has a C library of its own, which did not see this thread start. */
	if (ucx->is_copy)
		ucx->uselocale(ucx->uselocale((locale_t)0));
}
