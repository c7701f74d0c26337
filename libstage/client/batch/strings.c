#include "client/batch/strings.h"

#include <stdlib.h>
#include <string.h>

#include "core/batch.h"

size_t strings_count(const struct stage_tensor *tensor)
{
	size_t count = 1;

	for (uint32_t dim = 0; dim < tensor->ndim; dim++)
		count *= tensor->shape[dim];
	return count;
}

int strings_list(const struct stage_tensor *tensor, struct stage_string **end)
{
	size_t count = strings_count(tensor);
	int ret = 0;

	for (size_t i = 0; !ret && i < count; i++)
		ret = stage_string_at(tensor, i, (*end)++);
	return ret;
}

int strings_join(const struct stage_string *strings, size_t nr, struct stage_tensor *tensor)
{
	size_t size = stage_strings_pack(strings, nr, NULL, 0);
	void *data;

	if (posix_memalign(&data, COLUMN_ALIGN, size))
		return fail_nomem();
	tensor->nbytes = stage_strings_pack(strings, nr, data, size);
	tensor->data = data;
	tensor->buf = NULL;
	tensor->flags = 0;
	return 0;
}

/* One block holds the column, its rows, and then each row's shape and payload. */
static struct stage_column *make_rows(const struct stage_tensor *values, const int64_t *offsets,
				      uint32_t nr_rows, const struct stage_string *strings)
{
	const struct stage_tensor step = { .shape = values->shape + 1, .ndim = values->ndim - 1 };
	size_t count = strings_count(values), per_step = strings_count(&step);
	size_t shape_size = values->ndim * sizeof(int64_t);
	/* Compared with the whole, a row has one more offset, and padding after it. */
	size_t per_row = sizeof(struct stage_tensor) + shape_size + 2 * sizeof(uint64_t);
	struct stage_column *column = malloc(sizeof(*column) + nr_rows * per_row +
					     stage_strings_pack(strings, count, NULL, 0));
	struct stage_tensor *rows;
	char *room;

	if (!column)
		return NULL;
	rows = (void *)(column + 1);
	room = (char *)(rows + nr_rows);
	*column = (struct stage_column){ .rows = rows };
	for (uint32_t i = 0; i < nr_rows; i++) {
		int64_t *shape = memcpy(room, values->shape, shape_size);
		int64_t first = offsets ? offsets[i] : i;

		shape[0] = offsets ? offsets[i + 1] - first : 1;
		room += shape_size;
		rows[i] = (struct stage_tensor){
			.data = room,
			.shape = shape + !offsets,
			.ndim = values->ndim - !offsets,
			.dtype = STAGE_STRING,
			.nbytes = stage_strings_pack(strings + first * per_step,
						     shape[0] * per_step, room, SIZE_MAX),
		};
		room += align_up(rows[i].nbytes, sizeof(uint64_t));
	}
	return column;
}

int strings_cut(const struct stage_tensor *values, const int64_t *offsets, uint32_t nr_rows,
		struct stage_column **columnp)
{
	struct stage_string *strings = calloc(strings_count(values) ?: 1, sizeof(*strings));
	struct stage_string *end = strings;
	int ret = strings ? strings_list(values, &end) : fail_nomem();

	if (!ret) {
		*columnp = make_rows(values, offsets, nr_rows, strings);
		ret = *columnp ? 0 : fail_nomem();
	}
	free(strings);
	return ret;
}
