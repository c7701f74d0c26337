/* Reading a batch that a client has sent, row by row, as the values of puts. */
#pragma once

#include "core/batch.h"
#include "server/value.h"

struct rows {
	struct stage_batch_record head;
	const char *base; /* shared memory, so each byte is read once */
	uint64_t size;
	struct buffer *carrier; /* NULL if the batch came in an argument area */
	uint64_t carrier_offset;
	char *kept;    /* the copy of that which rows_keep() made */
	bool seen;     /* a client may have looked at rows that it did not mark as copies */
	uint32_t next; /* the row that rows_take() makes next */
	uint32_t nr_runs;

	/* A private copy of the runs, and for each a reference to its buffer or NULL. */
	struct stage_run_record *runs;
	struct buffer **buffers;
	uint32_t nr_resolved, nr_begun;
	const struct stage_run_record *unbegun;
	/* The last run of each of @fields that has begun. */
	uint64_t fields;
	struct current_run {
		const struct stage_run_record *run;
		struct buffer *buffer;
		uint64_t row_zero; /* the offset that row 0 would have in it, unless it is ragged */
		uint64_t step;	   /* run_step() if it is ragged, and otherwise 0 */
		uint16_t head_size, record_size;
		bool unseen;
		struct stage_tensor_record record; /* as its values begin */
	} current[STAGE_MAX_FIELDS];
};

/* Copies and checks the batch whose record is the @len shared bytes at @args. */
int rows_open(struct rows *rows, struct conn *conn, const char *args, uint32_t len);
/* Checks the rows against the map's fields, and references their buffers. */
int rows_resolve(struct rows *rows, struct conn *conn, const struct named_map *named);
/* Lets the rows outlast their argument area. */
int rows_keep(struct rows *rows);
/* Also after a failure of rows_open(). */
void rows_close(struct rows *rows);

/* Sets the values, fields and bytes of @put from the next row, and *@missing to its gaps. */
int rows_take(struct rows *rows, struct named_map *named, struct map_request *put,
	      uint64_t *missing);
/*
 * The fast path: stores whole rows that nobody waits for, and returns how many. Automatic keys
 * count on from fastpath_auto_key(). Call map_serve_batches() afterwards.
 */
uint32_t rows_store(struct rows *rows, struct named_map *named);

/* Of the next row, in a batch that has them. */
static inline int64_t rows_key(const struct rows *rows)
{
	return load_relaxed((const int64_t *)(rows->base + rows->head.keys_off) + rows->next);
}

static inline void rows_receipt(const struct rows *rows, struct stage_receipt_record *receipt)
{
	memcpy(receipt, rows->base + rows->head.receipts_off + rows->next * sizeof(*receipt),
	       sizeof(*receipt));
	compiler_barrier();
}
