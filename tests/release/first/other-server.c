/*
 * Takes the place of stage_open() and stage_close() in the first release's tests/support/rig.c.
 * A server that the rig starts in a child then comes from the library that SERVER_LIBRARY names.
 */
#include <dlfcn.h>
#include <stage.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int rig_stage_open(const char *endpoint, const struct stage_open_opts *opts,
		   struct stage_ctx **ctxp);
void rig_stage_close(struct stage_ctx *ctx);

static struct stage_ctx *server;

static void *server_function(const char *name)
{
	void *library = dlopen(getenv("SERVER_LIBRARY"), RTLD_NOW | RTLD_DEEPBIND);

	if (!library) {
		fprintf(stderr, "%s\n", dlerror());
		abort();
	}
	return dlsym(library, name);
}

int rig_stage_open(const char *endpoint, const struct stage_open_opts *opts,
		   struct stage_ctx **ctxp)
{
	__typeof__(stage_open) *open_server;
	int ret;

	/* Each case leads a process group, and its children do not. */
	if (!(opts->flags & STAGE_OPEN_LISTEN) || getpid() == getpgrp())
		return stage_open(endpoint, opts, ctxp);
	open_server = server_function("stage_open");
	ret = open_server(endpoint, opts, ctxp);
	server = *ctxp;
	return ret;
}

void rig_stage_close(struct stage_ctx *ctx)
{
	__typeof__(stage_close) *close_it = stage_close;

	if (ctx && ctx == server)
		close_it = server_function("stage_close");
	close_it(ctx);
}
