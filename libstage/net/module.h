/* What every file of the network module shares. */
#pragma once

#include "client/transport/net.h"
#include "core/clock.h"

/* The library that loaded the module. */
extern const struct net_library *library;

STAGE_API extern const struct net_module stage_net_module;

/* Returns the bytes read, which are @size if the file may have more. Errors omit @path. */
int read_file(const char *path, void *bytes, size_t size);

/*
 * -EMFILE if the process is down to its last few descriptors. Those are left for UCX, which aborts
 * without them, and for the program itself.
 */
int descriptors_check(void);
/* Raises those few by @nr, which UCX is yet to open, or lowers them again. */
void descriptors_promise(int nr);

/* cluster.c */
int cluster_read(const char *file, const char *text, struct cluster *cluster);
int cluster_find_task(const struct cluster *cluster, const char *name,
		      const struct cluster_task **taskp);

/* gateway/gateway.c */
int gateway_start(struct stage_ctx *owner, char *urls, const struct stage_open_opts *opts,
		  struct gateway **gatewayp);
void gateway_stop(struct gateway *gateway);

/* remote/remote.c */
int remote_connect(struct stage_ctx *ctx, const char *url, const struct stage_open_opts *opts);
