/* The requests of one open file, from the write that brings them to the read that takes them. */
#ifndef CHARDEV_QUEUE_H
#define CHARDEV_QUEUE_H

#include "handles.h"
#include "wire.h"

/* Requests in flight. As many cancels again are admitted. */
#define QUEUE_ENTRIES 64

struct request {
	TAILQ_ENTRY(request) link;
	struct queue *queue;
	struct stage_cqe cqe;
	struct handle *handle; /* until it completes */
	unsigned int awaited;  /* CQEs of the ring: one, but for a cancel */
	bool cancelled;
	struct lease *lease;	   /* made ready, so that a lease is never granted unrecorded */
	void *args;		   /* of the completion; an open keeps the map's name here */
	struct stage_tuple *tuple; /* follows @args */
};

TAILQ_HEAD(request_list, request);

struct queue {
	struct stage_ctx *ctx;
	struct stage_ring *ring;
	struct request_list started, completed;
	unsigned int in_flight;
	bool changed; /* set when a request completes or makes room */
	struct handles handles;
};

int queue_init(struct queue *queue, struct stage_ctx *ctx);
/* Cancels the requests, and gives back the leases and handles. */
void queue_destroy(struct queue *queue);

/* Returns 0, -EAGAIN while there is no room, or -ENOMEM. A bad entry completes with its error. */
int queue_submit(struct queue *queue, const struct entry *entry);
/* Submits what is prepared on the ring, and collects what that has completed. False if stuck. */
bool queue_reap(struct queue *queue);

/* Writes the oldest completions that fit in @size. Returns their bytes, -EAGAIN or -EMSGSIZE. */
ssize_t queue_peek(const struct queue *queue, char *dst, size_t size);
/* Drops the completions of a queue_peek() that returned @len. */
void queue_advance(struct queue *queue, size_t len);

/* For the opcodes: an SQE whose completion goes to @req, or NULL. */
struct stage_sqe *request_sqe(struct request *req);
/* A NULL @message sends none. The first two return @res. */
int request_fail(struct request *req, int res, const char *message);
int request_result(struct request *req, int res);
int request_reply(struct request *req, const void *args, size_t len);
/* Ends @target if it is parked. The outcome is added to @cancel's, unless that is NULL. */
void request_withdraw(struct request *target, struct request *cancel);

#endif
