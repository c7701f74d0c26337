/* Telling, without CUDA, that two processes mean the same card by an ordinal. */
#pragma once

#include <stdint.h>

/*
 * Returns a value that is equal in processes that were forked from one program and give the driver
 * the same environment. Such processes see the same cards in the same order.
 */
uint64_t gpu_numbering(void);

/* For stage_map_record.ordinal_tag, and so never 0. */
static inline uint64_t gpu_ordinal_tag(uint64_t numbering, int ordinal)
{
	return (numbering + ordinal) << 1 | 1;
}
