/* Finding and loading the network module. */
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/transport/net.h"
#include "core/per_thread.h"

const struct net_library net_library = {
	.fork_generation = &fork_generation,
	.per_thread = per_thread,
	.fd_lock = fd_lock,
	.fd_unlock = fd_unlock,
	.fd_register = fd_register,
	.fd_unregister = fd_unregister,
	.fd_close = fd_close,
	.exit_watch = exit_watch,
	.exit_hold = exit_hold,
	.exit_note_loss = exit_note_loss,
	.exit_begin_teardown = exit_begin_teardown,
	.exit_end_teardown = exit_end_teardown,
	.ctx_lost = ctx_lost,
	.ctx_finish_close = ctx_finish_close,
	.open = stage_open,
	.proxy_open = proxy_open_bare,
	.proxy_hang_up = proxy_hang_up,
	.close = stage_close,
	.count_refusal = gateway_count_refusal,
	.ring_new = stage_ring_new,
	.ring_new_opts = stage_ring_new_opts,
	.ring_free = stage_ring_free,
	.ring_queue_raw = ring_queue_raw,
	.ring_queue_give_up = ring_queue_give_up,
	.ring_submit = stage_ring_submit,
	.ring_arm = stage_ring_arm,
	.ring_arm_at = ring_arm_at,
	.ring_peek_at = ring_peek_at,
	.ring_cqe_seen = stage_ring_cqe_seen,
	.ring_discard_head = ring_discard_head,
	.ring_seen_raw = ring_seen_raw,
	.ref_release = ref_release,
	.set_waker = server_set_waker,
	.report_missing = server_report_missing,
	.alloc_now = server_alloc_now,
	.charge = server_charge,
	.next_admitted = server_next_admitted,
	.fill = server_fill,
	.abort = server_abort,
	.put_must_wait = server_put_must_wait,
};

/* The module is beside the library in a build tree or a wheel, and in libstage/ once installed. */
static int find_module(char *path)
{
	static const char *const folders[] = { "", "libstage/" };
	const char *chosen = secure_getenv("STAGE_NET_MODULE"), *slash = NULL;
	Dl_info self;
	int len;

	if (chosen && *chosen) {
		snprintf(path, PATH_MAX, "%s", chosen);
		return 0;
	}
	if (dladdr(&net_library, &self) && self.dli_fname)
		slash = strrchr(self.dli_fname, '/');
	if (!slash)
		return fail(-ENOENT, "set STAGE_NET_MODULE to the path of " NET_MODULE_FILE);
	len = (int)(slash - self.dli_fname);
	for (size_t i = 0; i < ARRAY_SIZE(folders); i++) {
		snprintf(path, PATH_MAX, "%.*s/%s" NET_MODULE_FILE, len, self.dli_fname,
			 folders[i]);
		if (!access(path, F_OK))
			return 0;
	}
	return fail(-ENOENT,
		    "there is no " NET_MODULE_FILE " in %.*s; it is built only where Jansson is "
		    "found, with OpenSSL 3 or with UCX and libsodium",
		    len, self.dli_fname);
}

static int open_module(const char *path, const struct net_module **modulep)
{
	void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
	const struct net_module *module;
	const char *fault;

	if (!handle)
		return fail(-ENOENT, "%s", dlerror());
	module = dlsym(handle, NET_MODULE_SYMBOL);
	dlclose(handle);
	if (!module || module->abi != NET_ABI)
		return fail(-ENOENT, "%s belongs to another version of libstage", path);
	*modulep = module;
	fault = module->attach(&net_library);
	return fault ? fail(-ENOENT, "%s", fault) : 0;
}

int net_load(const char *purpose, const struct net_module **modulep)
{
	char path[PATH_MAX];

	if (!find_module(path) && !open_module(path, modulep))
		return 0;
	return fail(-EPROTONOSUPPORT, "\"%s\" needs the network module: %s", purpose,
		    stage_last_error());
}
