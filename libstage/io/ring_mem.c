#include "io/ring_mem.h"

#include <stdlib.h>

#include "core/error.h"

/* More than twice the largest arguments of one entry, so that those fit in any idle area. */
#define MIN_ARG_SIZE   (128 << 10)
#define ARGS_PER_ENTRY 640 /* a record with the largest inline payload */
#define SECTION_ALIGN  128

void ring_layout_init(struct stage_ring_layout *layout, uint32_t entries)
{
	uint32_t slots = 2 * round_up_pow2(entries);

	layout->slots = slots;
	layout->arg_size = max_u64(MIN_ARG_SIZE, (uint64_t)entries * ARGS_PER_ENTRY);
	layout->sqes_off = sizeof(struct stage_ring_header) + sizeof(struct stage_ring_claims);
	layout->cqes_off = layout->sqes_off + slots * sizeof(struct stage_sqe);
	layout->sq_args_off =
		align_up(layout->cqes_off + slots * sizeof(struct stage_cqe), SECTION_ALIGN);
	layout->cq_args_off = layout->sq_args_off + layout->arg_size;
	layout->size = layout->cq_args_off + layout->arg_size;
}

void ring_mem_init(struct ring_mem *mem, char *base, const struct stage_ring_layout *layout)
{
	mem->header = (void *)base;
	mem->claims = (void *)(mem->header + 1);
	mem->sqes = (void *)(base + layout->sqes_off);
	mem->cqes = (void *)(base + layout->cqes_off);
	mem->sq_args = base + layout->sq_args_off;
	mem->cq_args = base + layout->cq_args_off;
	mem->mask = layout->slots - 1;
	mem->arg_size = layout->arg_size;
}

int arg_fifo_init(struct arg_fifo *fifo, const struct ring_mem *mem)
{
	*fifo = (struct arg_fifo){ .size = mem->arg_size, .mask = mem->mask };
	fifo->starts = calloc(mem->mask + 1, sizeof(*fifo->starts));
	return fifo->starts ? 0 : fail_nomem();
}

void arg_fifo_destroy(struct arg_fifo *fifo)
{
	free(fifo->starts);
}
