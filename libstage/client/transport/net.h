/*
 * The contract between the library and its network module, which is loaded at first use.
 *
 * The library may be linked into a program or a Python extension that exports nothing. So the
 * module links to none of it, and each side knows the other as a table.
 */
#ifndef CLIENT_TRANSPORT_NET_H
#define CLIENT_TRANSPORT_NET_H

#include "client/buf.h"
#include "client/ring/ring.h"
#include "core/clock.h"
#include "core/containers/hash.h"
#include "core/containers/id_table.h"
#include "core/tensor.h"
#include "io/socket.h"
#include "mem/pool.h"
#include "server/server.h"
#include "threads/thread.h"

#define NET_MODULE_FILE	  "libstage-net.so"
#define NET_MODULE_SYMBOL "stage_net_module"

/* Raise the first number with any change to what the two share. The sizes are a safety net. */
#define NET_ABI                                                                           \
	(1ULL << 56 | sizeof(struct net_imports) << 42 | sizeof(struct stage_ctx) << 28 | \
	 sizeof(struct stage_ring) << 14 | sizeof(struct pool))

/* clang-format off */
#define NET_IMPORTS(X) \
	X(stage_last_error) X(error_set) X(error_set_system) X(time_until) X(stage_deadline) \
	X(fork_generation) X(fd_lock) X(fd_unlock) X(fd_register) X(fd_close) X(socket_close) \
	X(doorbell_pair) X(doorbell_ring) X(loop_new) X(shm_create) X(shm_unmap) \
	X(hash_init) X(hash_resize) X(hash_destroy) \
	X(id_table_reserve) X(id_table_next) X(id_table_destroy) \
	X(ring_layout_init) X(ring_mem_init) X(arg_fifo_init) X(arg_fifo_destroy) \
	X(pool_default_limit) X(pool_init) X(pool_destroy) X(pool_rounded_size) X(pool_alloc) \
	X(buffer_free) X(pool_age) X(pool_take_surplus) X(pool_discard) X(pool_return_cold) \
	X(stage_device_name_parse) X(stage_device_name_is_specification) X(ctx_lost) \
	X(tensor_check_slowly) X(thread_start) \
	X(proxy_open) X(proxy_hang_up) X(gateway_count_refusal) X(stage_close) \
	X(stage_ring_new) X(stage_ring_free) X(stage_ring_submit) X(stage_ring_arm) \
	X(stage_ring_peek_cqe) X(ring_queue_raw) X(ring_seen_raw) \
	X(stage_buf_alloc) X(stage_buf_release) X(ref_release) \
	X(stage_next_pool) X(stage_next_wait) X(handle_stat)
/* clang-format on */

/* What a description in TF_CONFIG's format says. The caller frees @tasks. */
struct cluster {
	struct cluster_task *tasks;
	size_t nr_tasks;
	struct stage_device_name own; /* its job is empty if the description names no task */
};

struct gateway;

/* context.c: a context on @host's server, with a connection of its own that stands for @peer. */
int proxy_open(struct stage_ctx *host, const struct peer *peer, struct stage_ctx **ctxp);

/* guest.c: what a gateway needs beyond the public interface. */
/* Unless @orderly, it is as if its process had died. The context still has to be closed. */
void proxy_hang_up(struct stage_ctx *ctx, bool orderly);
void gateway_count_refusal(struct stage_ctx *host, bool admitted);
/* Marks the oldest completion seen, and leaves its references to the caller. */
void ring_seen_raw(struct stage_ring *ring);
int handle_stat(struct stage_ctx *ctx, uint32_t handle, struct stage_map_stats *stats);

struct net_imports {
#define NET_IMPORT_MEMBER(name) typeof(name) *(name);
	NET_IMPORTS(NET_IMPORT_MEMBER)
};

struct net_module {
	uint64_t abi; /* first in every version */
	/* Returns NULL, or why it cannot serve this library. */
	const char *(*attach)(const struct net_imports *imports);
	/* One try, which sets the context's transport as transport_connect() does. */
	int (*connect)(struct stage_ctx *ctx, const char *url, const struct stage_open_opts *opts);
	/* @url has room for STAGE_MAX_ENDPOINT, and receives the port that was picked. */
	int (*listen)(struct stage_ctx *host, char *url, const struct stage_open_opts *opts,
		      struct gateway **gatewayp);
	void (*stop)(struct gateway *gateway);
	/* From @file or, if that is NULL, from @text. */
	int (*read_cluster)(const char *file, const char *text, struct cluster *cluster);
	int (*find_task)(const struct cluster *cluster, const char *name,
			 const struct cluster_task **taskp);
};

/* net_load.c */
extern const struct net_imports net_imports;
/* @purpose is for the message. The module then stays loaded. */
int net_load(const char *purpose, const struct net_module **modulep);

/* net_open.c */
int net_connect(struct stage_ctx *ctx, const struct stage_open_opts *opts);
/* Hosts a server, with its place in a cluster and its gateway if the options ask for those. */
int embed_server(struct stage_ctx *ctx, const struct stage_open_opts *opts);
void net_stop(struct stage_ctx *ctx);

#endif
