#pragma once

#include "server/gpu/gpu.h"

/* Work for a card's workers, on behalf of a request. */
struct gpu_job {
	struct task task;
	struct gpu *gpu;
	struct request *req; /* NULL once its ring has ended */
	bool pins;	     /* it may pin the CPU's pool, and use what is pinned */
	uint64_t began;
	struct gpu_outcome outcome;
};

/* Keeps the first error, with this thread's message. Needs no lock. */
void outcome_set(struct gpu_outcome *outcome, int res);
/* Returns the result, and for an error makes its message this thread's. */
int outcome_get(const struct gpu_outcome *outcome);
void outcome_clear(struct gpu_outcome *outcome);

/* @largest is the most bytes that it copies to or from one buffer of the CPU's pool. */
void job_begin(struct gpu_job *job, struct gpu *gpu, uint64_t largest);
/* What to give a copier for a copy of @size bytes. Needs no lock. */
struct gpu_pins *job_pins(const struct gpu_job *job, uint64_t size);
/* Returns as outcome_get(). */
int job_end(struct gpu_job *job);
/* Counts a read of @named that has waited since @since, for as long as @job has run of that. */
void job_count_wait(const struct gpu_job *job, struct named_map *named, uint64_t since);
/* Once a second: gives back the pins and the segments that are not needed. */
void gpus_tick(struct gpus *gpus);
