#pragma once

#include "client/prep/prep.h"

/* What a put of a batch is given. */
struct batch_put {
	const int64_t *keys;
	uint32_t nr_keys;
	const struct stage_column *columns;
	unsigned int nr;
	struct stage_buf *room;
};

bool batch_names_device(const struct batch_put *put);
/* @opts have been read. Sets *@bytesp, unless that is NULL, to the size of the payloads. */
int prep_put_batch(struct stage_sqe *sqe, struct stage_map *map, const struct batch_put *put,
		   const struct stage_opts *opts, uint64_t *bytesp);
