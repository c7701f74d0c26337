/*
 * What all of a card's jobs share, and giving memory back when there are none.
 *
 * Unpinning and unmapping can make the whole device wait, so neither happens between the steps of
 * a training loop: only with no GPU map, or when the CPU's pool is overgrown.
 */
#include "server/gpu/job.h"
#include "server/sched/lock.h"
#include <string.h>

/* Bouncing less than this takes only microseconds. */
#define WORTH_PINNING (128 << 10)

void outcome_set(struct gpu_outcome *outcome, int res)
{
	if (res && !outcome->res)
		*outcome = (struct gpu_outcome){ res, strdup(stage_last_error()) };
}

int outcome_get(const struct gpu_outcome *outcome)
{
	return outcome->res ? fail(outcome->res, "%s", outcome->message ?: "out of memory") : 0;
}

void outcome_clear(struct gpu_outcome *outcome)
{
	free(outcome->message);
	*outcome = (struct gpu_outcome){ 0 };
}

static void unpin(struct task *task)
{
	struct gpus *gpus = container_of(task, struct gpus, unpinning);
	uint64_t end = gpu_pins_drop(&gpus->pins);

	server_lock(gpus->server);
	pool_unpinned(&gpus->server->pool, end);
	gpus->must_unpin = false;
	server_unlock(gpus->server);
}

static void unpin_if_unused(struct gpus *gpus)
{
	if (gpus->must_unpin && !gpus->nr_pinning_jobs && !gpus->stopped)
		worker_add(gpus->control, &gpus->unpinning, unpin);
}

void job_begin(struct gpu_job *job, struct gpu *gpu, uint64_t largest)
{
	struct gpus *gpus = gpu->gpus;
	struct pool *pool = &gpus->server->pool;

	server_assert_locked(gpus->server);
	job->gpu = gpu;
	job->began = clock_now();
	/* A chunk has free pages too, which must not be discarded while it is being pinned. */
	job->pins = largest >= WORTH_PINNING && !gpus->must_unpin &&
		    (pool->pinned || (!pool_overgrown(pool) && !pool->nr_discarding));
	pool->pinned |= job->pins;
	gpus->nr_pinning_jobs += job->pins;
	gpus->nr_jobs++;
}

struct gpu_pins *job_pins(const struct gpu_job *job, uint64_t size)
{
	return job->pins && size >= WORTH_PINNING ? &job->gpu->gpus->pins : NULL;
}

int job_end(struct gpu_job *job)
{
	struct gpus *gpus = job->gpu->gpus;
	int ret = outcome_get(&job->outcome);

	server_assert_locked(gpus->server);
	outcome_clear(&job->outcome);
	gpus->nr_jobs--;
	if (job->pins) {
		gpus->nr_pinning_jobs--;
		unpin_if_unused(gpus);
	}
	return ret;
}

void job_count_wait(const struct gpu_job *job, struct named_map *named, uint64_t since)
{
	named->copy_waits++;
	named->copy_wait_time += clock_now() - max_u64(since, job->began);
}

static void trim(struct task *task)
{
	struct gpu *gpu = container_of(task, struct gpu, trimming);

	gpu_pool_trim(&gpu->pool, gpu->card);
	server_lock(gpu->gpus->server);
	gpu->trim_queued = false;
	server_unlock(gpu->gpus->server);
}

void gpus_tick(struct gpus *gpus)
{
	const struct pool *pool = &gpus->server->pool;
	bool idle = !gpus->nr_jobs && !gpus->nr_maps;

	server_assert_locked(gpus->server);
	if (pool->pinned && !gpus->must_unpin && (idle || pool_overgrown(pool))) {
		gpus->must_unpin = true;
		unpin_if_unused(gpus);
	}
	for (int id = 0; idle && id < gpus->nr_cards; id++) {
		struct gpu *gpu = &gpus->cards[id];

		if (gpu->trim_queued || !gpu_pool_usage(&gpu->pool).reserved)
			continue;
		gpu->trim_queued = true;
		worker_add(gpu->uploader, &gpu->trimming, trim);
	}
}
