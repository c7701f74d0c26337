/* Takes samples on a thread, so that a server that stops answering cannot freeze the screen. */
#pragma once

#include <pthread.h>

#include "sample.h"

struct sampler {
	struct stage_ctx *ctx;
	unsigned int parts;
	int fd; /* readable once sampler_finish() would not wait */
	bool busy;
	pthread_t thread;
	struct sample sample;
	char *error;
};

/* Those that return an int return 0 or a negative errno. */
int sampler_init(struct sampler *sampler, struct stage_ctx *ctx, unsigned int parts);
int sampler_start(struct sampler *sampler);

/* Returns NULL and a sample, or a message. The caller frees either. */
char *sampler_finish(struct sampler *sampler, struct sample *sample);

/* Returns false if the thread is stuck in a call, in which case the context must not be closed. */
bool sampler_destroy(struct sampler *sampler);
