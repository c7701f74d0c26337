/* The opcode table. */
#pragma once

#include "server/handle.h"
#include "server/ring/request.h"

/* The members of an SQE that an opcode reads. */
#define USES_MAP    (1U << 0)
#define USES_KEY    (1U << 1)
#define USES_FIELDS (1U << 2)
#define USES_VALUE  (1U << 3)
#define USES_ARGS   (1U << 4)
#define USES_GROUP  (1U << 5)

/*
 * @sqe is a private copy that has passed the common checks. Its arguments lie within the ring, but
 * in shared memory: copy each byte once, then check the copy.
 */
typedef int op_issue_fn(struct request *req, const struct stage_sqe *sqe);
/* Finishes a parked request with @res. */
typedef void op_cancel_fn(struct request *req, int res);
/* Tries again a request that has waited for a GPU. */
typedef void op_resume_fn(struct request *req);

struct run;

struct op_def {
	const char *name;
	uint16_t flags;
	uint8_t uses;
	bool map_optional;
	bool drops_keys;	/* all of its map's, so that no earlier pop can be undone */
	bool after_other_rings; /* what its context has submitted elsewhere starts first */
	op_issue_fn *issue;
	op_cancel_fn *cancel;
	op_resume_fn *resume;
	/* Optional: starts a run of like requests, if these have no flags but @fastpath_flags. */
	void (*fastpath)(const struct run *run, uint32_t end);
	void (*fastpath_with_extras)(const struct run *run, uint32_t end);
	uint16_t fastpath_flags;
	void (*change)(struct map *map); /* what op_change() does to the map */
};

extern const struct op_def op_defs[], late_put_def;
extern const unsigned int nr_op_defs;

/* Whether @sqe sets a member, past its first eight bytes, that is reserved or not in @uses. */
static __hot_inline bool sqe_sets_unused(const struct stage_sqe *sqe, bool any_key,
					 unsigned int uses)
{
	return sqe->resv2 || ((any_key || !(uses & USES_KEY)) && sqe->key) ||
	       (!(uses & USES_FIELDS) && sqe->fields) || (!(uses & USES_VALUE) && sqe->value) ||
	       (!(uses & USES_ARGS) && (sqe->arg_off | sqe->arg_len));
}

static inline bool args_lie_in_ring(const struct server_ring *ring, uint32_t off, uint32_t len)
{
	return !(off % STAGE_ARG_ALIGN) && (uint64_t)off + len <= ring->mem.arg_size;
}

static inline const char *request_args(const struct request *req, const struct stage_sqe *sqe)
{
	return req->ring->mem.sq_args + sqe->arg_off;
}

/* tuple.c, lease.c and keys.c */
op_issue_fn op_put, op_read, op_ack, op_nack, op_renew;
op_issue_fn op_contains, op_drop, op_drop_below, op_keys;
op_cancel_fn op_tuple_cancel;

/* In batch/. */
op_issue_fn op_put_batch, op_read_batch;
op_cancel_fn op_put_batch_cancel, op_read_batch_cancel;

/* open.c */
op_issue_fn op_open, op_close, op_remove;
op_cancel_fn op_open_cancel;
op_resume_fn op_open_resume;
/* Serves the opens that wait for a map of this name. */
void opens_wake(struct named_map *named);

/* map.c, alloc.c and cancel.c */
op_issue_fn op_change, op_clear, op_abort, op_reset, op_alloc, op_cancel, op_return;
op_issue_fn op_return_batch, op_catch_up, op_finish;

/* The ring's oldest parked request, if that is a posted put or batch. */
struct request *oldest_posted(const struct server_ring *ring);
/* Admits a slice of the handle's parked posted puts past the bounds. True if that was all. */
bool admit_posted(struct handle *handle);

/* stat.c */
op_issue_fn op_stat;
op_cancel_fn op_stat_cancel;
op_resume_fn op_stat_resume;
