/* The opcode table. */
#ifndef SERVER_OP_OPDEF_H
#define SERVER_OP_OPDEF_H

#include "server/maps.h"

/* The members of an SQE that an opcode reads. */
#define USES_MAP    (1U << 0)
#define USES_KEY    (1U << 1)
#define USES_FIELDS (1U << 2)
#define USES_VALUE  (1U << 3)
#define USES_ARGS   (1U << 4)

/* From issue(): the request has been finished already, or else is to be parked. */
#define OP_HANDLED INT32_MIN

struct op_def {
	const char *name;
	uint16_t flags;
	uint8_t uses;
	bool map_optional;
	/*
	 * @sqe is a private copy that has passed the common checks. Its arguments lie within the
	 * ring, but in shared memory: copy each byte once, then check the copy.
	 */
	int (*issue)(struct request *req, const struct stage_sqe *sqe);
	/* For those that park: finishes the request with @res. */
	void (*cancel)(struct request *req, int res);
	/* For those that wait for a GPU: tries again. */
	void (*resume)(struct request *req);
};

#define NR_OPS (STAGE_OP_STAT + 1)
extern const struct op_def op_defs[NR_OPS];

static inline const char *request_args(const struct request *req, const struct stage_sqe *sqe)
{
	return req->ring->mem.sq_args + sqe->arg_off;
}

/* op_tuple.c */
extern const struct map_ops tuple_ops;
/* Delivers a read with its reply set aside. */
int tuple_deliver_aside(struct request *req, const struct map_entry *entry);
int op_put(struct request *req, const struct stage_sqe *sqe);
int op_read(struct request *req, const struct stage_sqe *sqe);
int op_end_lease(struct request *req, const struct stage_sqe *sqe);
void op_tuple_cancel(struct request *req, int res);

/* op_open.c */
int op_open(struct request *req, const struct stage_sqe *sqe);
void op_open_cancel(struct request *req, int res);
void op_open_resume(struct request *req);
int op_close(struct request *req, const struct stage_sqe *sqe);
int op_remove(struct request *req, const struct stage_sqe *sqe);

/* op_map.c */
int op_clear(struct request *req, const struct stage_sqe *sqe);
int op_finish(struct request *req, const struct stage_sqe *sqe);
int op_abort(struct request *req, const struct stage_sqe *sqe);
int op_reset(struct request *req, const struct stage_sqe *sqe);

/* memory.c */
/* Takes over a reference, and leaves the reply that passes it on ready to send. */
int memory_grant(struct request *req, struct buffer *buffer);
int op_alloc(struct request *req, const struct stage_sqe *sqe);
void op_alloc_cancel(struct request *req, int res);

/* park.c */
int op_cancel(struct request *req, const struct stage_sqe *sqe);

/* op_stat.c */
int op_stat(struct request *req, const struct stage_sqe *sqe);
void op_stat_cancel(struct request *req, int res);
void op_stat_resume(struct request *req);

#endif
