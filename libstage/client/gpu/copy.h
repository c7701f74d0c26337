/* What batches need of the puts of tensors that are in device memory, in put.c. */
#pragma once

#include "client/buf.h"

int check_device_tensor(const struct stage_tensor *tensor);
/*
 * Makes @tensor, of @nbytes in device memory, lie in a buffer that @map can take by reference.
 * *@copyp is set if that needed a new one, even after a failure.
 */
int make_referable(struct stage_map *map, struct stage_tensor *tensor, uint64_t nbytes,
		   const struct stage_opts *opts, struct stage_buf **copyp);
/* Copies to @dst, which lies in the device memory of @buf, and waits for that. */
int copy_to_card(struct stage_buf *buf, void *dst, const void *src, size_t size, bool from_card);
