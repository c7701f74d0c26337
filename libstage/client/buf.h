/* The client's view of a buffer. All that share it hold one reference on the server. */
#ifndef CLIENT_BUF_H
#define CLIENT_BUF_H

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
	struct block *block; /* NULL if it was allocated alone */
};

/* Takes over the server's reference @ref. */
void buf_init(struct stage_buf *buf, struct stage_ctx *ctx, uint32_t ref, uint64_t offset,
	      size_t size);
void block_put(struct block *block);
/* Gives a reference back to the server. Never waits. */
void ref_release(struct stage_ctx *ctx, uint32_t ref);

#endif
