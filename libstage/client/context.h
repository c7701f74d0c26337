/* A context, and the transport by which it reaches its server. */
#pragma once

#include <pthread.h>
#include <stage.h>

#include "client/closer.h"
#include "client/hand/hand.h"
#include "core/containers/list.h"
#include "core/error.h"
#include "io/barrier.h"
#include "io/ctx_mem.h"
#include "io/endpoint.h"
#include "io/fd.h"

/* How long to wait for the server's answer. */
struct patience {
	uint64_t until; /* 0 is for ever */
	bool interruptible;
};

struct transport {
	/* Sets the ring's layout, base and doorbell. */
	int (*open_ring)(struct stage_ring *ring, uint32_t entries, struct patience patience);
	void (*close_ring)(struct stage_ring *ring);
	/* Gets the server to see what has just been published on the ring. */
	void (*kick)(struct stage_ring *ring);
	/* The server has asked to hear of the next release. */
	void (*released)(struct stage_ctx *ctx);
	/* NULL for an embedded client. The first returns a descriptor for fd_close(). */
	int (*get_segment)(struct stage_ctx *ctx, uint32_t id, struct stage_segment_record *record);
	int (*confirm_segment)(struct stage_ctx *ctx, uint32_t id);
	/* Tells a server that may outlive this process of an heir. False if it could not. */
	bool (*report_heir)(struct stage_ctx *ctx, int fd);
	/* Only on a socket. As server_begin_snapshot(). */
	int (*begin_snapshot)(struct stage_ctx *ctx, uint32_t type, int file,
			      struct patience patience);
	/* At stage_close(), and then once no buffer needs the transport. */
	void (*close)(struct stage_ctx *ctx);
	void (*free)(struct stage_ctx *ctx);
};

#define NR_SPARE_SLOTS 32

struct stage_ctx {
	const struct transport *transport;
	void *link;	   /* the transport's own state */
	struct conn *conn; /* if the server is in this process */
	char *pool;
	struct ctx_mem *mem;
	int server_pidfd; /* or -1 */
	int io;		  /* for loop_new() */
	uint32_t flags, features;
	unsigned int generation;
	uint64_t grace;
	uint64_t peer_timeout; /* 0 if the server is in this process, or silence ends its link */
	uint64_t close_by;     /* atomic: when its close must end; 0 before, and while it lingers */
	uint32_t nr_closers;   /* atomic: how many calls of ctx_finish_close() are to come */
	uint64_t silent_until; /* atomic: a flush has timed out, so until then no close waits */
	bool flat_batches;     /* its transport carries only batches that hold their own rows */
	bool keeps_refs;       /* atomic: requests that it has left to the server may name them */
	bool gone;	       /* atomic: the server is known to have ended */
	struct stage_thread_pool *threads;
	struct endpoint endpoint;

	_Alignas(64) uint64_t refs; /* atomic: 1 until it is closed, and then 1 for each buffer */
	struct hand hand;
	_Alignas(64) pthread_mutex_t lock; /* guards the lists */
	struct list rings, maps;
	struct closer closer;
	struct list spare_rings;
	struct list orphans;	  /* rings that were freed before the server had answered */
	struct client_gpus *gpus; /* set once, under the lock */

	/* Idle rings of blocking calls, where a thread finds its own without taking the lock. */
	struct {
		_Alignas(64) struct stage_ring *ring;
	} spare_slots[NR_SPARE_SLOTS];

	/* Of a host that others reach over the network. */
	const struct net_module *net;
	struct gateway *gateway;
	char listening[STAGE_MAX_ENDPOINT + 1];
	bool restored;	      /* its server began with the state of an earlier one */
	const char *why_lost; /* atomic: set by a transport that knows */
};

struct peer;
struct server_config;

/* Each sets the transport and what it supplies. */
int transport_embed(struct stage_ctx *ctx, const struct server_config *config);
int transport_proxy(struct stage_ctx *ctx, struct stage_ctx *host, const struct peer *peer);
int transport_connect(struct stage_ctx *ctx, const struct stage_open_opts *opts);

/* Makes a context with no transport, which ctx_free() undoes. An @io below 0 is returned. */
int ctx_new(const char *endpoint, int io, uint32_t flags, struct stage_ctx **ctxp);
void ctx_free(struct stage_ctx *ctx);
void ctx_unref(struct stage_ctx *ctx);
/* The end of stage_close(). A transport that lingers calls it too, and the later call counts. */
void ctx_finish_close(struct stage_ctx *ctx);
/* Records that the server is gone, and returns -ECONNRESET. */
__cold int ctx_lost(struct stage_ctx *ctx);

/* Returns -ETIMEDOUT. */
__cold int ctx_silent(const struct stage_ctx *ctx);

/* The options of a request that never parks, for stage_give_up_time(). */
extern __internal const struct stage_opts no_wait;

/* For a wait that signals end, unless the context restarts those. */
static inline struct patience ctx_patience(const struct stage_ctx *ctx, uint64_t until)
{
	return (struct patience){ until, !(ctx->flags & STAGE_OPEN_RESTART) };
}

static inline bool ctx_is_embedded(const struct stage_ctx *ctx)
{
	return ctx->conn;
}

static inline bool ctx_inherited(const struct stage_ctx *ctx)
{
	return unlikely(ctx->generation != fork_generation);
}

static inline int ctx_check_owner(const struct stage_ctx *ctx)
{
	if (!ctx_inherited(ctx))
		return 0;
	return fail(-EBADF,
		    "this context belongs to the parent process: open \"%s\" anew after fork()",
		    ctx->endpoint.text);
}

static inline int ctx_check(struct stage_ctx *ctx)
{
	if (unlikely(!ctx))
		return fail(-EINVAL, "the context is NULL");
	return ctx_check_owner(ctx) ?: unlikely(load_relaxed(&ctx->gone)) ? ctx_lost(ctx) : 0;
}
