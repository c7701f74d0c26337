#include "sampler.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define PATIENCE_MS 500

int sampler_init(struct sampler *sampler, struct stage_ctx *ctx, unsigned int parts)
{
	*sampler = (struct sampler){ ctx, parts, eventfd(0, EFD_CLOEXEC) };
	return sampler->fd < 0 ? -errno : 0;
}

static void *take_sample(void *arg)
{
	struct sampler *sampler = arg;
	int ret;

	/* The screen says for how long the server has been silent, and the user decides. */
	do
		ret = sample_take(&sampler->sample, sampler->ctx, sampler->parts);
	while (ret == -ETIMEDOUT);
	if (ret)
		sampler->error = format("%s", stage_last_error());
	eventfd_write(sampler->fd, 1);
	return NULL;
}

int sampler_start(struct sampler *sampler)
{
	sigset_t all, saved;
	int err;

	/* Start with signals blocked, so that they go to the thread that owns the screen. */
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &saved);
	sampler->error = NULL;
	err = pthread_create(&sampler->thread, NULL, take_sample, sampler);
	pthread_sigmask(SIG_SETMASK, &saved, NULL);
	sampler->busy = !err;
	return -err;
}

char *sampler_finish(struct sampler *sampler, struct sample *sample)
{
	eventfd_t count;

	pthread_join(sampler->thread, NULL);
	eventfd_read(sampler->fd, &count);
	sampler->busy = false;
	*sample = sampler->sample;
	return sampler->error;
}

bool sampler_destroy(struct sampler *sampler)
{
	struct sample unused;

	if (sampler->busy) {
		if (poll(&(struct pollfd){ sampler->fd, POLLIN }, 1, PATIENCE_MS) <= 0)
			return false;
		free(sampler_finish(sampler, &unused));
		sample_free(&unused);
	}
	close(sampler->fd);
	return true;
}
