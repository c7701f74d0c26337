#include "core/batch.h"

#include <string.h>

static int malformed(const char *fault)
{
	return fail(-EINVAL, "the batch is malformed: %s", fault);
}

static bool lies_within(uint32_t off, uint64_t len, uint64_t size)
{
	return !(off % STAGE_ARG_ALIGN) && off + len <= size;
}

int batch_check_head(const struct stage_batch_record *head, uint64_t size)
{
	uint64_t nr = head->nr_keys;

	if (!nr || nr > STAGE_MAX_PUT_BATCH || head->resv1 || head->resv2 || head->resv3)
		return malformed("it has no key, has too many, or sets what is reserved");
	if ((head->keys_off && !lies_within(head->keys_off, nr * sizeof(int64_t), size)) ||
	    (head->receipts_off &&
	     !lies_within(head->receipts_off, nr * sizeof(struct stage_receipt_record), size)) ||
	    !lies_within(head->runs_off, head->runs_len, size))
		return malformed("a part of it is misaligned or lies outside it");
	if (!head->runs_len || head->runs_len > STAGE_MAX_RUNS * run_size(STAGE_MAX_DIMS))
		return malformed("it has no run, or too many");
	return 0;
}

/* Its tensor has been checked, and there are @left bytes for it. */
static int check_ragged(const struct stage_run_record *run, size_t left)
{
	const struct stage_tensor_record *tensor = &run->tensor;
	const uint64_t *ends = run_ends(run);
	bool falls = false;

	if (left - run_size(tensor->ndim) < run_ends_size(run->nr_rows) || !tensor->ndim ||
	    !tensor->nbytes || tensor->dtype == STAGE_STRING ||
	    tensor->flags & STAGE_TENSOR_MISSING)
		return malformed("a ragged run is cut short, empty, or has no fixed size");
	for (uint32_t i = 1; i < run->nr_rows; i++)
		falls |= ends[i] < ends[i - 1];
	if (falls || ends[run->nr_rows - 1] != (uint64_t)record_shape(tensor)[0])
		return malformed("the rows of a ragged run do not add up to it");
	return 0;
}

static int check_rows(const struct stage_run_record *run, uint64_t size)
{
	const struct stage_tensor_record *tensor = &run->tensor;
	uint32_t nr = run_is_ragged(run) ? 1 : run->nr_rows;
	uint64_t nbytes = tensor->nbytes, misaligned;
	int ret = tensor_check(tensor->dtype, record_shape(tensor), tensor->ndim, &nbytes);

	if (ret)
		return ret;
	if (nbytes != tensor->nbytes || nbytes > STAGE_MAX_POOL / nr)
		return malformed("a run has the wrong size");
	misaligned = tensor->offset | (nr > 1 ? nbytes : 0);
	if (misaligned & (dtype_infos[tensor->dtype].align - 1))
		return malformed("a row is not aligned for its dtype");
	if (!tensor->ref && (tensor->offset > size || run_bytes(run) > size - tensor->offset))
		return malformed("a row lies outside it");
	return 0;
}

int batch_check_runs(const struct stage_batch_record *head, const void *runs, uint64_t size)
{
	const char *end = (const char *)runs + head->runs_len;
	uint32_t covered[STAGE_MAX_FIELDS], first = 0;
	uint64_t fields = 0;
	int nr = 0;

	for_each_run(run, runs, head->runs_len) {
		size_t left = end - (const char *)run;
		unsigned int field;
		int ret;

		if (left < sizeof(*run) || run->tensor.ndim > STAGE_MAX_DIMS ||
		    left < run_size(run->tensor.ndim) || run->tensor.field >= STAGE_MAX_FIELDS ||
		    run->flags & ~(STAGE_RUN_CONTINUES | STAGE_RUN_RAGGED) || run->resv ||
		    ++nr > STAGE_MAX_RUNS)
			return malformed("a run is cut short, or past a limit");
		field = run->tensor.field;
		if (run->first < first || (fields & BIT(field) && run->first < covered[field]) ||
		    !run->nr_rows || (uint64_t)run->first + run->nr_rows > head->nr_keys)
			return malformed(
				"its runs are out of order, overlap, or outnumber its keys");
		ret = check_rows(run, size);
		if (!ret && run_is_ragged(run))
			ret = check_ragged(run, left);
		if (ret)
			return ret;
		first = run->first;
		fields |= BIT(field);
		covered[field] = first + run->nr_rows;
	}
	return nr;
}

static uint64_t align_for(uint64_t off, const struct stage_run_record *run)
{
	return align_up(off, dtype_infos[run->tensor.dtype].align);
}

uint64_t batch_flatten(char *dst, const char *src, const char *pool)
{
	const struct stage_batch_record *head = (const void *)src;
	uint64_t size = head->runs_off + head->runs_len, columns[STAGE_MAX_FIELDS] = { 0 };

	for_each_run(run, src + head->runs_off, head->runs_len)
		columns[run->tensor.field] =
			align_for(columns[run->tensor.field], run) + run_bytes(run);
	if (dst)
		memcpy(dst, src, size);
	for (unsigned int field = 0; field < STAGE_MAX_FIELDS; field++) {
		uint64_t start = align_up(size, COLUMN_ALIGN);

		/* The padding is zeroed, so that no stale bytes leave this host. */
		if (dst)
			memset(dst + size, 0, start - size);
		size = start + columns[field];
		columns[field] = start;
	}
	if (!dst)
		return align_up(size, STAGE_ARG_ALIGN);
	memset(dst + size, 0, align_up(size, STAGE_ARG_ALIGN) - size);
	for_each_run(run, dst + head->runs_off, head->runs_len) {
		uint64_t *end = &columns[run->tensor.field], off = align_for(*end, run);

		memset(dst + *end, 0, off - *end);
		memcpy(dst + off, (run->tensor.ref ? pool : src) + run->tensor.offset,
		       run_bytes(run));
		*end = off + run_bytes(run);
		run->flags &= STAGE_RUN_RAGGED;
		run->tensor.flags &= STAGE_TENSOR_MISSING;
		run->tensor.ref = 0;
		run->tensor.offset = off;
	}
	return align_up(size, STAGE_ARG_ALIGN);
}
