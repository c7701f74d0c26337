/* A batch as it travels: its layout, and the one definition of a sound one. */
#pragma once

#include "core/record.h"

/* Of the payloads in a batch, at the start of each column. */
#define COLUMN_ALIGN 64

static inline size_t run_size(unsigned int ndim)
{
	return offsetof(struct stage_run_record, tensor) + record_head_size(ndim);
}

static inline bool run_is_ragged(const struct stage_run_record *run)
{
	return run->flags & STAGE_RUN_RAGGED;
}

/* What a ragged run adds to run_size(). */
static inline size_t run_ends_size(uint32_t nr_rows)
{
	return align_up(nr_rows * sizeof(uint64_t), STAGE_ARG_ALIGN);
}

static inline uint64_t *run_ends(const struct stage_run_record *run)
{
	return (void *)((char *)run + run_size(run->tensor.ndim));
}

static inline struct stage_run_record *run_next(const struct stage_run_record *run)
{
	return (void *)((char *)run_ends(run) +
			(run_is_ragged(run) ? run_ends_size(run->nr_rows) : 0));
}

/* Makes a run ragged, and gives the ends for the caller to fill in. */
static inline uint64_t *run_make_ragged(struct stage_run_record *run, uint32_t nr_rows)
{
	run->flags |= STAGE_RUN_RAGGED;
	run->nr_rows = nr_rows;
	((uint64_t *)run_next(run))[-1] = 0;
	return run_ends(run);
}

/* These three are for a ragged run that has been checked. The first is one step's size in bytes. */
static inline uint64_t run_step(const struct stage_run_record *run)
{
	return run->tensor.nbytes / (uint64_t)record_shape(&run->tensor)[0];
}

static inline uint64_t run_row_start(const struct stage_run_record *run, uint32_t index)
{
	return index ? run_ends(run)[index - 1] : 0;
}

static inline uint64_t run_row_length(const struct stage_run_record *run, uint32_t index)
{
	return run_ends(run)[index] - run_row_start(run, index);
}

static inline uint64_t run_bytes(const struct stage_run_record *run)
{
	return run->tensor.nbytes * (run_is_ragged(run) ? 1 : run->nr_rows);
}

/* Whether the reader of a batch has to release the run's reference. */
static inline bool run_owns_ref(const struct stage_run_record *run)
{
	return run->tensor.ref && !(run->flags & STAGE_RUN_CONTINUES);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares @run. */
#define for_each_run(run, runs, len)                        \
	for (struct stage_run_record *run = (void *)(runs); \
	     (const char *)run < (const char *)(runs) + (len); run = run_next(run))
/* NOLINTEND(bugprone-macro-parentheses) */

/* Writes the record that carries a batch of @size bytes, as if that followed it. */
static inline void carrier_init(struct stage_tensor_record *record, uint64_t size)
{
	*record = (struct stage_tensor_record){ STAGE_UINT8, 1, .nbytes = size };
	record_shape(record)[0] = (int64_t)size;
	record_shape(record)[1] = 0;
}

/* Places the parts of a batch, and returns where its payloads begin. */
static inline uint64_t batch_lay_out(struct stage_batch_record *head, uint32_t nr_keys,
				     bool has_keys, bool has_receipts, uint32_t runs_len)
{
	uint32_t off = sizeof(*head);

	*head = (struct stage_batch_record){ nr_keys, has_keys ? off : 0, .runs_len = runs_len };
	off += has_keys ? align_up(nr_keys * sizeof(int64_t), STAGE_ARG_ALIGN) : 0;
	head->receipts_off = has_receipts ? off : 0;
	head->runs_off = off + (has_receipts ? nr_keys * sizeof(struct stage_receipt_record) : 0);
	return align_up(head->runs_off + runs_len, COLUMN_ALIGN);
}

/* These two check private copies of the parts of a batch of @size bytes. */
int batch_check_head(const struct stage_batch_record *head, uint64_t size);
/* Returns the number of runs. */
int batch_check_runs(const struct stage_batch_record *head, const void *runs, uint64_t size);

/*
 * Returns the size of the read's batch at @src once it holds all its rows itself, and writes that
 * unless @dst is NULL. Its references lie in @pool.
 */
uint64_t batch_flatten(char *dst, const char *src, const char *pool);
