#pragma once

#include "client/buf.h"

struct gpu_card;

/* Waits for a stream of the application's. Refuses one that is being captured. */
int await_callers_stream(struct gpu_card *card, void *stream);
/* Waits for what is queued on the streams that @buf was recorded on. */
int buf_await_streams(struct stage_buf *buf);
/* A buffer in device memory that the server does not know. Its @ref is 0. */
int buf_alloc_private(struct stage_ctx *ctx, int ordinal, size_t size, struct stage_buf **bufp);
