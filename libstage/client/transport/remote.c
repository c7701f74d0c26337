/* Opening endpoints that involve other hosts: addresses, and the tasks of a cluster. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/transport/net.h"
#include "server/snapshot/snapshots.h"

#define OWN_TASK "self"

static const char *variable(const char *name)
{
	const char *value = secure_getenv(name);

	return value && *value ? value : NULL;
}

static const char *cluster_file(const struct stage_open_opts *opts)
{
	return opts->cluster_file ?: variable("STAGE_CLUSTER_FILE");
}

static bool cluster_is_described(const struct stage_open_opts *opts)
{
	return cluster_file(opts) || variable("TF_CONFIG");
}

static int read_cluster(const struct net_module *module, const struct stage_open_opts *opts,
			struct cluster *cluster)
{
	if (!cluster_is_described(opts))
		return fail(-EINVAL,
			    "a task can be named only in a cluster, and none is described: "
			    "set TF_CONFIG or STAGE_CLUSTER_FILE");
	return module->read_cluster(cluster_file(opts), variable("TF_CONFIG"), cluster);
}

int net_connect(struct stage_ctx *ctx, const struct stage_open_opts *opts)
{
	const char *text = ctx->endpoint.text;
	const struct net_module *module;
	const struct cluster_task *task;
	struct cluster cluster = { 0 };
	bool local = ctx->endpoint.kind == ENDPOINT_LOCAL;
	int ret = net_load(local ? "reconnect" : text, &module);

	if (ret)
		return ret;
	if (local || ctx->endpoint.kind == ENDPOINT_URL)
		return module->connect(ctx, text, opts);
	ret = read_cluster(module, opts, &cluster) ?: module->find_task(&cluster, text, &task);
	if (!ret)
		ret = module->connect(ctx, task->endpoint, opts);
	free(cluster.tasks);
	return ret;
}

/* The server's task comes from @listen, else from @opts, else from the description's "task". */
static int choose_task(struct stage_ctx *ctx, const struct cluster *cluster, const char *listen,
		       struct stage_open_opts *opts)
{
	const struct stage_device_name *own = &cluster->own;
	const struct cluster_task *task;
	stage_device_text name;
	int ret;

	if (!opts->job && !opts->replica && !opts->task && own->job[0]) {
		opts->job = own->job;
		opts->task = own->task;
	}
	if (!listen || endpoint_kind(listen) == ENDPOINT_URL)
		return 0;
	if (strcmp(listen, OWN_TASK) == 0) {
		if (!opts->job)
			return fail(-EINVAL, "cannot listen as \"" OWN_TASK
					     "\": the cluster description has no \"task\"");
		snprintf(name, sizeof(name), "/job:%s/task:%d", opts->job, opts->task);
		listen = name;
	}
	ret = ctx->net->find_task(cluster, listen, &task);
	if (ret)
		return ret;
	opts->job = task->name.job;
	opts->replica = task->name.replica;
	opts->task = task->name.task;
	memcpy(ctx->listening, task->endpoint, sizeof(ctx->listening));
	return 0;
}

bool net_is_wanted(const struct stage_ctx *ctx, const struct stage_open_opts *opts)
{
	/* A private server ignores the environment's cluster. */
	return ctx->endpoint.kind != ENDPOINT_LOCAL || opts->listen || opts->cluster_file ||
	       (opts->flags & STAGE_OPEN_LISTEN && cluster_is_described(opts));
}

/*
 * A description that only the environment offers is passed over if it cannot be read, unless the
 * server is to listen as a task. TensorFlow accepts many a TF_CONFIG that has no meaning here.
 */
static int find_cluster(struct stage_ctx *ctx, const struct stage_open_opts *opts,
			const char *listen, struct cluster *cluster)
{
	int ret = net_load(listen ?: opts->cluster_file ?: "TF_CONFIG", &ctx->net);

	if (ret)
		return listen || opts->cluster_file ? ret : 0;
	ret = read_cluster(ctx->net, opts, cluster);
	return opts->cluster_file || (listen && endpoint_kind(listen) != ENDPOINT_URL) ? ret : 0;
}

static int check_listen(struct stage_ctx *ctx, const char *listen)
{
	struct endpoint parsed;
	int ret = endpoint_parse(&parsed, listen);

	if (ret)
		return ret;
	if (parsed.kind == ENDPOINT_LOCAL && strcmp(listen, OWN_TASK) != 0)
		return fail(-EINVAL,
			    "cannot listen on \"%s\": give tls://ADDRESS:PORT, ucx://ADDRESS:PORT, "
			    "/job:NAME/task:N "
			    "or " OWN_TASK,
			    listen);
	memcpy(ctx->listening, parsed.text, sizeof(ctx->listening));
	return 0;
}

static int start_server(struct stage_ctx *ctx, const struct stage_open_opts *given,
			const char *listen)
{
	struct stage_open_opts opts = *given;
	struct endpoint local = ctx->endpoint;
	struct cluster cluster = { 0 };
	int ret = local.kind == ENDPOINT_LOCAL ? 0 : endpoint_parse(&local, NULL);

	if (!ret)
		ret = find_cluster(ctx, &opts, listen, &cluster);
	if (!ret)
		ret = choose_task(ctx, &cluster, listen, &opts);
	if (!ret)
		ret = transport_embed(ctx,
				      &(struct server_config){ &local, &opts, ctx->io,
							       cluster.tasks, cluster.nr_tasks });
	free(cluster.tasks);
	return ret;
}

int net_start_server(struct stage_ctx *ctx, const struct stage_open_opts *opts)
{
	bool remote = ctx->endpoint.kind != ENDPOINT_LOCAL;
	const char *listen = remote ? ctx->endpoint.text : opts->listen;
	int ret = listen ? check_listen(ctx, listen) : 0;

	if (!ret)
		ret = start_server(ctx, opts, listen);
	if (ret || !listen)
		return ret;
	ctx->restored = state_was_restored(ctx->conn);
	ret = ctx->net->listen(ctx, ctx->listening, opts, &ctx->gateway);
	if (ret) {
		ctx->transport->close(ctx);
		ctx->transport->free(ctx);
	} else if (ctx->endpoint.kind == ENDPOINT_URL) {
		memcpy(ctx->endpoint.text, ctx->listening, sizeof(ctx->listening));
	}
	return ret;
}

void net_stop(struct stage_ctx *ctx)
{
	if (!ctx->gateway)
		return;
	/*
	 * First post the results that wait for a GPU: the gateway sends only what is in its rings.
	 */
	server_deliver_backlog(server_of(ctx->conn));
	ctx->net->stop(ctx->gateway);
}

const char *stage_listening(const struct stage_ctx *ctx)
{
	return ctx->gateway ? ctx->listening : NULL;
}
