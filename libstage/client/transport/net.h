/*
 * The contract between the library and its network module, which is loaded at first use.
 *
 * The library may be linked into a program or a Python extension that exports nothing, so each
 * side reaches the other through a table: struct net_module and struct net_library.
 */
#pragma once

#include "client/buf.h"
#include "client/exit.h"
#include "client/ring/ring.h"
#include "io/socket.h"
#include "server/gateway.h"
#include "server/server.h"

#define NET_MODULE_FILE	  "libstage-net.so"
#define NET_MODULE_SYMBOL "stage_net_module"

/* Raise the first number with any change to what the two share. The sizes are a safety net. */
#define NET_ABI                                                                           \
	(7ULL << 56 | sizeof(struct net_library) << 42 | sizeof(struct stage_ctx) << 28 | \
	 sizeof(struct stage_ring))

/* What a description in TF_CONFIG's format says. The caller frees @tasks. */
struct cluster {
	struct cluster_task *tasks;
	size_t nr_tasks;
	struct stage_device_name own; /* its job is empty if the description names no task */
};

struct gateway;

/* context.c: a context on @host's server, with a connection of its own that stands for @peer. */
int proxy_open(struct stage_ctx *host, const struct peer *peer, struct stage_ctx **ctxp);

/* proxy.c: what a gateway needs beyond the public interface. */
/* Like proxy_open(), but without a ring for blocking calls, which would cost descriptors. */
int proxy_open_bare(struct stage_ctx *host, const struct peer *peer, struct stage_ctx **ctxp);
/* Ends the proxy's connection, as a death unless @orderly. The context must still be closed. */
void proxy_hang_up(struct stage_ctx *ctx, bool orderly);
void gateway_count_refusal(struct stage_ctx *host, bool admitted);
/* Marks the oldest completion seen, and leaves its references to the caller. */
void ring_seen_raw(struct stage_ring *ring);
/* The unseen completion with that @index, or NULL if it has not come. */
const struct stage_cqe *ring_peek_at(struct stage_ring *ring, uint32_t index);
/* Asks for a proxy's waker to be told of that completion. False if it has come already. */
bool ring_arm_at(struct stage_ring *ring, uint32_t index);

/* What the module needs of the library's state, and so cannot link a copy of. */
struct net_library {
	/* One for each thread or process: see net/forward.c. */
	const unsigned int *fork_generation;
	struct per_thread *(*per_thread)(void);
	void (*fd_lock)(void);
	void (*fd_unlock)(void);
	int (*fd_register)(int fd);
	void (*fd_unregister)(int fd);
	void (*fd_close)(int fd);
	typeof(exit_watch) *exit_watch;
	typeof(exit_hold) *exit_hold;
	typeof(exit_note_loss) *exit_note_loss;
	typeof(exit_begin_teardown) *exit_begin_teardown;
	typeof(exit_end_teardown) *exit_end_teardown;

	/* The library's contexts, of which the gateway and remote/by_socket.c are users. */
	int (*ctx_lost)(struct stage_ctx *ctx);
	typeof(ctx_finish_close) *ctx_finish_close;
	typeof(stage_open) *open;
	int (*proxy_open)(struct stage_ctx *owner, const struct peer *peer,
			  struct stage_ctx **ctxp);
	void (*proxy_hang_up)(struct stage_ctx *ctx, bool orderly);
	void (*close)(struct stage_ctx *ctx);
	void (*count_refusal)(struct stage_ctx *owner, bool admitted);
	int (*ring_new)(struct stage_ctx *ctx, unsigned int entries, struct stage_ring **ringp);
	typeof(stage_ring_new_opts) *ring_new_opts;
	void (*ring_free)(struct stage_ring *ring);
	bool (*ring_queue_raw)(struct stage_ring *ring, const struct stage_sqe *sqe,
			       const void *args);
	int (*ring_queue_give_up)(struct stage_ring *ring, uint16_t flags, uint64_t target,
				  uint64_t user_data);
	int (*ring_submit)(struct stage_ring *ring);
	int (*ring_arm)(struct stage_ring *ring);
	typeof(ring_arm_at) *ring_arm_at;
	typeof(ring_peek_at) *ring_peek_at;
	typeof(stage_ring_cqe_seen) *ring_cqe_seen;
	typeof(ring_discard_head) *ring_discard_head;
	void (*ring_seen_raw)(struct stage_ring *ring);
	void (*ref_release)(struct stage_ctx *ctx, uint32_t ref);

	/* Those of server/gateway.h. */
	typeof(server_set_waker) *set_waker;
	typeof(server_report_missing) *report_missing;
	typeof(server_alloc_now) *alloc_now;
	typeof(server_charge) *charge;
	typeof(server_next_admitted) *next_admitted;
	typeof(server_fill) *fill;
	typeof(server_abort) *abort;
	typeof(server_put_must_wait) *put_must_wait;
};

struct net_module {
	uint64_t abi; /* first in every version */
	/* Returns NULL, or why it cannot serve this library. */
	const char *(*attach)(const struct net_library *loader);
	/* Connects once, and sets the context's transport as transport_connect() does. */
	int (*connect)(struct stage_ctx *ctx, const char *url, const struct stage_open_opts *opts);
	/* @urls has commas between them and room for STAGE_MAX_ENDPOINT. It receives the ports. */
	int (*listen)(struct stage_ctx *owner, char *urls, const struct stage_open_opts *opts,
		      struct gateway **gatewayp);
	void (*stop)(struct gateway *gateway);
	/* Parses the description in @file or, if that is NULL, in @text. */
	int (*read_cluster)(const char *file, const char *text, struct cluster *cluster);
	int (*find_task)(const struct cluster *cluster, const char *name,
			 const struct cluster_task **taskp);
};

/* net_load.c */
extern const struct net_library net_library;
/* Loads the module for good. @purpose is for the error message. */
int net_load(const char *purpose, const struct net_module **modulep);

/* remote.c */
int net_connect(struct stage_ctx *ctx, const struct stage_open_opts *opts);
/* Whether a new server is to listen for other hosts or to join a cluster. */
bool net_is_wanted(const struct stage_ctx *ctx, const struct stage_open_opts *opts);
/* Like transport_embed(), for such a server. */
int net_start_server(struct stage_ctx *ctx, const struct stage_open_opts *opts);
void net_stop(struct stage_ctx *ctx);
