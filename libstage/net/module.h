/* What every file of the network module shares. */
#ifndef NET_MODULE_H
#define NET_MODULE_H

#include "client/transport/net.h"

/* The library that loaded the module. */
extern const struct net_imports *lib;

/* For fail() and fd_own(), which name these. */
#define error_set	 lib->error_set
#define error_set_system lib->error_set_system
#define fd_lock		 lib->fd_lock
#define fd_unlock	 lib->fd_unlock
#define fd_register	 lib->fd_register

STAGE_API extern const struct net_module stage_net_module;

/* Returns the length, which is @size if there may be more. The message leaves out the path. */
int read_file(const char *path, void *bytes, size_t size);

/* cluster.c */
int cluster_read(const char *file, const char *text, struct cluster *cluster);
int cluster_find_task(const struct cluster *cluster, const char *name,
		      const struct cluster_task **taskp);

/* gateway.c */
int gateway_start(struct stage_ctx *host, char *url, const struct stage_open_opts *opts,
		  struct gateway **gatewayp);
void gateway_stop(struct gateway *gateway);

/* remote.c */
int remote_connect(struct stage_ctx *ctx, const char *url, const struct stage_open_opts *opts);

/* As hash_add(), whose own call to hash_resize() would not link here. */
static inline void hash_insert(struct hash *hash, struct hash_node *node, uint64_t key)
{
	if (hash->count >= BIT(hash->bits))
		lib->hash_resize(hash, hash->bits + 1);
	node->key = key;
	hash_link(hash, node);
	hash->count++;
}

#endif
