/* The client's view of a buffer. All that share it hold one reference on the server. */
#pragma once

#include "client/context.h"

/* One allocation for a tuple and its buffers, freed with the last of them. */
struct block {
	uint64_t users; /* atomic */
};

struct stage_buf {
	struct stage_ctx *ctx;
	char *data;
	size_t size;
	uint64_t refs; /* atomic */
	uint32_t ref;
	bool on_device;
	bool is_copy;	     /* atomic: it was made for a put, and the application never sees it */
	bool unlisted;	     /* in its context's hand */
	bool bequeathed;     /* it was in hand at a fork */
	bool deferred;	     /* it is released, but an heir holds it */
	int ordinal;	     /* of its card */
	char *origin;	     /* what the server's offsets count from */
	struct block *block; /* NULL if it was allocated alone */
	struct buf_streams *streams; /* that it was recorded on */
	struct stage_buf *next_deferred;
};

static inline bool buf_is_heritable(const struct stage_buf *buf)
{
	return !buf->on_device && !buf->deferred && !load_relaxed(&buf->is_copy);
}

static inline void buf_mark_copy(struct stage_buf *buf)
{
	store_relaxed(&buf->is_copy, true);
}

/* Makes a put's @record name the bytes at @data, in @buf. */
static inline void buf_name_in_record(const struct stage_buf *buf, const void *data,
				      struct stage_tensor_record *record)
{
	record->ref = buf->ref;
	record->offset = (uintptr_t)data - (uintptr_t)buf->origin;
	if (load_relaxed(&buf->is_copy) && buf->ctx->features & STAGE_FEAT_COPIES)
		record->flags = STAGE_TENSOR_COPY;
}

/* Takes over the server's reference @ref. */
void buf_init(struct stage_buf *buf, struct stage_ctx *ctx, uint32_t ref, uint64_t offset,
	      size_t size);
/* A buffer for a put with @opts, which say how long to wait for it. */
int buf_alloc_for(struct stage_ctx *ctx, size_t size, const struct stage_opts *opts,
		  struct stage_buf **bufp);
/* The same, but a wait for memory ends once @map refuses all puts. */
int buf_alloc_for_put(const struct stage_map *map, size_t size, const struct stage_opts *opts,
		      struct stage_buf **bufp);
/* A buffer on a GPU map's card. The caller has yet to say where that lies in this process. */
int buf_alloc_in_map(struct stage_map *map, size_t size, const struct stage_opts *opts,
		     struct stage_buffer_record *record, struct stage_buf **bufp);
/* After the last release. The second first waits, on a thread, for the buffer's streams. */
void buf_free(struct stage_buf *buf);
void buf_release_after_streams(struct stage_buf *buf);
void block_unref(struct block *block);
/* Gives a reference back to the server. Never waits. */
void ref_release(struct stage_ctx *ctx, uint32_t ref);
