/*
 * A client that speaks <stage/uapi.h> directly and checks nothing, for tests and fuzzers that say
 * what the library never would. Its functions return a negative errno on failure.
 */
#pragma once

#include "io/ctx_mem.h"
#include "io/ring_mem.h"
#include "io/shm.h"

struct raw {
	int sock, doorbell;
	struct stage_reply reply; /* the latest */
	struct shm pool, ctx_shm, ring_shm;
	struct ctx_mem *ctx;
	struct ring_mem ring;
	uint32_t sq_tail, cq_head;
	struct stage_cqe cqe; /* the latest */
};

#define RAW_MSG(kind, number) \
	((struct stage_msg){ STAGE_MAGIC, STAGE_PROTOCOL_VERSION, (kind), (number) })

/* Only connects. */
int raw_dial(struct raw *raw, const char *endpoint);
/* Waits for a reply and returns its result. Maps what it brings, in place of any earlier ring. */
int raw_await_reply(struct raw *raw);
int raw_ask(struct raw *raw, const void *msg, size_t len);
/* Connects, says hello and asks for a ring. */
int raw_open(struct raw *raw, const char *endpoint, uint32_t entries);
void raw_close(struct raw *raw);

void raw_push(struct raw *raw, const struct stage_sqe *sqe);
/* Publishes @sq_tail, and rings whether the server sleeps or not. */
void raw_submit(struct raw *raw);
/* Waits for the next completion, copies it to @cqe and marks it seen. 0 or -ECONNRESET. */
int raw_reap(struct raw *raw);
/* Sends one request with @len bytes of arguments, and returns its result. */
int raw_call(struct raw *raw, struct stage_sqe sqe, const void *args, uint32_t len);
/* Those of @cqe, until the next request. */
const void *raw_cqe_args(const struct raw *raw);

/* Opens or creates a map of int64 fields, and returns the handle. */
int64_t raw_map_open(struct raw *raw, const char *name, uint32_t nr_fields, uint64_t capacity);
int raw_alloc(struct raw *raw, uint64_t size, struct stage_buffer_record *record);
void raw_release(struct raw *raw, uint32_t ref);
