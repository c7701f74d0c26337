#include "net/ucx/ucx.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LIBRARY "libucp.so.0"

/*
 * UCX reads these once, as it is loaded, so they also hold for a later user such as MPI. They only
 * keep it from taking over the signals of crashes and SIGHUP, and from starting a monitoring
 * thread.
 *
 * Its memory events stay on. Without them, versions 1.16 to 1.20 crash when a peer dies.
 */
static char *const settings[] = {
	"UCX_HANDLE_ERRORS=none",
	"UCX_DEBUG_SIGNO=0",
	"UCX_VFS_ENABLE=n",
#if HAVE_THREAD_SANITIZER
	/* UCX would patch the sanitizer's own mmap(). */
	"UCX_MEM_EVENTS=n",
#endif
};

/* Nobody else uses a child's copy. These modules would load a second driver into the child. */
#define COPY_SETTING "UCX_MODULES=^cuda,rocm,ib,rdmacm,fuse"

/* Set while this thread calls UCX for the library. */
static __thread bool is_ours;

static struct ucx *current;
/* Values of own_mark(): the process that holds the lock, and the first that ever loaded UCX. */
static unsigned int locker, first_loader;

static unsigned int own_mark(void)
{
	return *library->fork_generation + 1;
}

/* A forked child finds this lock free, where a mutex could stay locked. */
void ucx_lock(void)
{
	while (exchange(&locker, own_mark()) == own_mark())
		usleep(1000);
}

void ucx_unlock(void)
{
	store_release(&locker, 0);
}

/* Whether the environment has the variable of @setting. The user's value then wins. */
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
	ucx = calloc(1, sizeof(*ucx) + (nr + ARRAY_SIZE(settings) + 2) * sizeof(char *));
	if (!ucx)
		return NULL;
	for (size_t i = 0; i < nr; i++)
		ucx->environment[i] = environ[i];
	for (size_t i = 0; i < ARRAY_SIZE(settings); i++)
		if (!is_set(settings[i]))
			ucx->environment[nr++] = settings[i];
	first_loader = first_loader ?: own_mark();
	ucx->is_copy = first_loader != own_mark();
	if (ucx->is_copy && !is_set(COPY_SETTING))
		ucx->environment[nr] = COPY_SETTING;
	ucx->generation = *library->fork_generation;
	return ucx;
}

/*
 * A child whose parent had loaded UCX loads its own copy. UCX does not survive fork(): its helper
 * thread is missing in the child, and that thread's epoll set is still the parent's.
 *
 * The settings are passed by swapping environ, which unlike setenv() is safe beside getenv().
 */
static void *open_library(struct ucx *ucx)
{
	char **saved = environ;
	void *handle;

	environ = ucx->environment;
#ifdef LM_ID_NEWLM
	handle = ucx->is_copy ? dlmopen(LM_ID_NEWLM, LIBRARY, RTLD_NOW) : dlopen(LIBRARY, RTLD_NOW);
#else
	handle = ucx->is_copy ? NULL : dlopen(LIBRARY, RTLD_NOW);
#endif
	if (environ == ucx->environment)
		environ = saved;
	return handle;
}

/*
 * Makes the threads of a copy of UCX ask for larger stacks than any that is cached, whether by the
 * program or by an ancestor's copy. A copy has its own C library, which shares that cache, and to
 * reuse a stack it would free the last thread's TLS with the wrong allocator.
 */
static int avoid_cached_stacks(const struct ucx *ucx)
{
	size_t usual = 0;
	pthread_attr_t attr;
	int err;

	/* ThreadSanitizer would crash in the first thread that the second C library starts. */
	if (HAVE_THREAD_SANITIZER)
		return fail(-EPROTONOSUPPORT,
			    "under ThreadSanitizer, a child cannot use UCX if its parent has");
	pthread_attr_init(&attr);
	pthread_attr_getstacksize(&attr, &usual);
	err = pthread_attr_setstacksize(&attr, usual + ((64UL + ucx->generation) << 20));
	if (!err)
		err = ucx->pthread_setattr_default_np(&attr);
	pthread_attr_destroy(&attr);
	return err ? fail(-EIO, "cannot choose the stacks of UCX's threads") : 0;
}

/* Drops what UCX logs in the library's calls, and leaves the program's own messages alone. */
static ucs_log_func_rc_t filter_log(const char *file, unsigned int line, const char *function,
				    ucs_log_level_t level, const ucs_log_component_config_t *config,
				    const char *format, va_list args)
{
	return is_ours && level != UCS_LOG_LEVEL_FATAL ? UCS_LOG_FUNC_RC_STOP :
							 UCS_LOG_FUNC_RC_CONTINUE;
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
	/* Keep @ucx even after a failure: another thread may be reading its environment. */
	ucx->previous = current;
	current = ucx;
	if (!handle)
		return fail(-EPROTONOSUPPORT, "cannot load UCX: %s",
			    dlerror() ?: "without glibc, a child cannot use it if its parent has");
#define FIND(name) whole = whole && (ucx->name = dlsym(handle, #name));
	UCX_CALLS(FIND)
	if (!whole)
		return fail(-EPROTONOSUPPORT, "this UCX is too old: %s", dlerror());
	if (!is_set("UCX_LOG_LEVEL="))
		ucx->ucs_log_push_handler(filter_log);
	ret = ucx->is_copy ? avoid_cached_stacks(ucx) : 0;
	ucx->usable = !ret;
	return ret;
}

int ucx_load(const struct ucx **ucxp)
{
	int ret;

	ucx_lock();
	ret = current && current->usable && current->generation == *library->fork_generation ?
		      0 :
		      load();
	*ucxp = current;
	ucx_unlock();
	return ret;
}

void ucx_enter(const struct ucx *ucx)
{
	is_ours = true;
	/* Set up this thread's locale in the copy's own C library, which never saw it start. */
	if (ucx->is_copy)
		ucx->uselocale(ucx->uselocale((locale_t)0));
}

void ucx_leave(void)
{
	is_ours = false;
}
