/* Columns of strings. Each row has its own table of offsets, so they are joined and cut by copy. */
#pragma once

#include <stage/batch.h>

/* How many strings a tensor has. It has passed tensor_check(), as have those below. */
size_t strings_count(const struct stage_tensor *tensor);
/* Appends the strings of @tensor at *@end, which it advances. 0 or -EINVAL. */
int strings_list(const struct stage_tensor *tensor, struct stage_string **end);
/* Packs @nr strings as the payload of @tensor, whose data the caller frees. 0 or -ENOMEM. */
int strings_join(const struct stage_string *strings, size_t nr, struct stage_tensor *tensor);
/*
 * Cuts @values along its first dimension, at @offsets if it is ragged, which the caller has
 * checked. *@columnp gets a column of @nr_rows rows, for free(). 0, -EINVAL or -ENOMEM.
 */
int strings_cut(const struct stage_tensor *values, const int64_t *offsets, uint32_t nr_rows,
		struct stage_column **columnp);
