/* The requests of one open file, from the write that brings them to the read that takes them. */
#pragma once

#include <sys/types.h>

#include "handles.h"

/* Requests in flight. As many cancels again are admitted. */
#define QUEUE_ENTRIES 64

/* An entry always fits in the 31 pages that the kernel hands over in one piece. */
#define MAX_PAYLOAD  (64 << 10)
#define MAX_TRANSFER (96 << 10)

struct queue {
	struct stage_ctx *ctx; /* the file's own, so the server keeps files apart */
	struct stage_ring *ring;
	TAILQ_HEAD(request_list, request) started, completed;
	unsigned int in_flight;
	bool changed; /* set when a request completes or makes room */
	struct handles handles;
};

static inline size_t pad_args(size_t len)
{
	return (len + STAGE_ARG_ALIGN - 1) & ~(size_t)(STAGE_ARG_ALIGN - 1);
}

/* Call queue_destroy() even if this fails. */
int queue_init(struct queue *queue, struct stage_ctx *host);
/* Cancels the requests, and gives back the leases and handles. */
void queue_destroy(struct queue *queue);

bool queue_has_room(const struct queue *queue, enum stage_op opcode);
/*
 * Starts the entry that @data begins with, and returns its size, or -EINVAL if it is cut short,
 * -E2BIG, -EAGAIN while there is no room, or -ENOMEM. Any other fault goes in its completion.
 */
ssize_t queue_submit(struct queue *queue, const char *data, size_t len);
/* Submits what is prepared on the ring, and collects what that has completed. */
void queue_reap(struct queue *queue);

/* Writes the oldest completions that fit in @size. Returns their bytes, -EAGAIN or -EMSGSIZE. */
ssize_t queue_peek(const struct queue *queue, char *dst, size_t size);
/* Drops the completions of a queue_peek() that returned @len. */
void queue_advance(struct queue *queue, size_t len);
