/* stagectl serve: a server in a process of its own. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "../chardev/chardev.h"
#include "../client.h"
#include "../monitor/metrics.h"
#include "../progress.h"
#include "../table.h"
#include "../units.h"

static uint64_t pool_limit, mode, replica, task;
static const char *job, *chardev, *listen_at, *metrics_at, *visible_devices, *state;
static struct text_list quota_specs;
static bool no_spin;
static struct metrics metrics;

static const struct option_def options[] = {
	{ "pool-limit", OPTION_SIZE, &pool_limit, "SIZE",
	  "most memory to use (half of what there is)" },
	{ "quota", OPTION_LIST, &quota_specs, "CONTAINER=SIZE",
	  "most of that for one container's maps" },
	{ "state", OPTION_TEXT, &state, "DIR", "save the maps there at the end, and restore them" },
	{ "mode", OPTION_MODE, &mode, "MODE", "permissions of a socket file (600)" },
	{ "listen", OPTION_TEXT, &listen_at, "WHERE",
	  "serve other hosts too, at tls://ADDRESS:PORT" },
	{ "metrics", OPTION_TEXT, &metrics_at, "ADDRESS:PORT",
	  "serve /metrics there, for Prometheus" },
	{ "chardev", OPTION_TEXT, &chardev, "NAME", "also serve /dev/NAME, through CUSE" },
	{ "visible-devices", OPTION_TEXT, &visible_devices, "LIST",
	  "CUDA ordinals of GPU:0 and on, as in 2,0 (all)" },
	{ "job", OPTION_TEXT, &job, "NAME", "the job in its devices' names (localhost)" },
	{ "replica", OPTION_INDEX, &replica, "N", "the replica in them (0)" },
	{ "task", OPTION_INDEX, &task, "N", "the task in them (0)" },
	{ "no-spin", OPTION_FLAG, &no_spin, NULL, "sleep at once: less CPU, more latency" },
	{ NULL },
};

static int announce(struct stage_ctx *ctx)
{
	print_line(stdout, "ready: serving \"%s\"%s%s as process %d%s%s", stage_endpoint(ctx),
		   listen_at ? " and " : "", listen_at ? stage_listening(ctx) : "", getpid(),
		   metrics.url ? ", with metrics at " : "", metrics.url ?: "");
	return flush_stdout();
}

static int run_until_signalled(struct stage_ctx *ctx, const sigset_t *signals)
{
	struct stage_ctx *watcher = NULL;
	int status = STATUS_DONE, received;

	if (metrics_at)
		status = check(stage_open_proxy(ctx, &watcher)) ?: metrics_start(&metrics, watcher);
	if (!status)
		status = announce(ctx);
	if (!status)
		sigwait(signals, &received);
	metrics_stop(&metrics);
	stage_close(watcher);
	return status;
}

#ifdef HAVE_FUSE
static int run_with_chardev(struct stage_ctx *ctx, const sigset_t *signals)
{
	struct chardev *dev;
	int status;

	if (chardev_start(ctx, chardev, &dev))
		return STATUS_FAILED;
	status = run_until_signalled(ctx, signals);
	chardev_stop(dev);
	return status;
}
#else
static int run_with_chardev(struct stage_ctx *ctx, const sigset_t *signals)
{
	return built_without("--chardev", "libfuse3", "libfuse3-dev");
}
#endif

/* Raises the soft limit, usually 1024, because each client costs several descriptors. */
static void raise_descriptor_limit(void)
{
	struct rlimit limit;

	if (getrlimit(RLIMIT_NOFILE, &limit))
		return;
	limit.rlim_cur = limit.rlim_max;
	setrlimit(RLIMIT_NOFILE, &limit);
}

/* Says each cause once, however often it comes up. */
static void say_why_it_stays(const struct stage_snapshot_status *status)
{
	static int said;

	if (status->res == said)
		return;
	said = status->res;
	progress_clear();
	notice("cannot save the maps in \"%s\" yet: %s", state, status->message);
	notice("trying again until that is mended; \"kill -9 %d\" gives the maps up", getpid());
}

static int report_state(const struct stage_snapshot_status *status, void *lost)
{
	char *summary;

	if (status->res && !(status->flags & STAGE_SNAPSHOT_ENDED)) {
		say_why_it_stays(status);
		return 0;
	}
	progress_show(status);
	if (!(status->flags & STAGE_SNAPSHOT_ENDED))
		return 0;
	*(bool *)lost = status->res;
	summary = progress_summary(status);
	if (status->res)
		notice("the maps are lost, since they cannot be saved in \"%s\": %s", state,
		       status->message);
	else
		notice("%s", summary);
	free(summary);
	return 0;
}

static void say_what_is_dropped(struct stage_ctx *ctx)
{
	struct stage_map_stats map = { sizeof(map) };
	uint64_t maps = 0, keys = 0, bytes = 0;
	char *contents;

	for (uint64_t cursor = 0; stage_next_map(ctx, &cursor, &map) > 0;) {
		uint64_t held = map.keys + map.incomplete_keys + map.dead_keys;

		maps += !!held;
		keys += held;
		bytes += map.bytes + map.dead_bytes;
	}
	contents = contents_text(maps, keys, bytes);
	if (keys)
		notice("dropping %s; --state DIR would keep them", contents);
	free(contents);
}

static int open_and_run(const struct stage_quota *quotas)
{
	bool lost = false;
	struct stage_open_opts opts = {
		.size = sizeof(opts),
		.flags = STAGE_OPEN_LISTEN | (no_spin ? STAGE_OPEN_NO_SPIN : 0),
		.mode = mode,
		.pool_limit = pool_limit,
		.job = job,
		.replica = replica,
		.task = task,
		.visible_devices = visible_devices,
		.listen = listen_at,
		.quotas = quotas,
		.nr_quotas = quota_specs.nr,
		.state = state,
		.state_progress = report_state,
		.state_progress_arg = &lost,
	};
	struct stage_ctx *ctx;
	sigset_t signals;
	int status;

	client_add_host_opts(&opts);
	block_ending_signals(&signals);
	raise_descriptor_limit();
	status = stage_open(client_endpoint(), &opts, &ctx);
	progress_clear();
	if (status)
		return check(status);
	status = chardev ? run_with_chardev(ctx, &signals) : run_until_signalled(ctx, &signals);
	if (!state)
		say_what_is_dropped(ctx);
	stage_close(ctx);
	return lost ? STATUS_FAILED : status;
}

/* From the right, since a name may hold '='. The caller frees the container's name. */
static int parse_quota(const char *spec, struct stage_quota *quota)
{
	const char *equals = strrchr(spec, '=');

	if (!equals || !parse_size(equals + 1, &quota->limit))
		return misuse("--quota: \"%s\" is not such as team=2G", spec);
	quota->container = must(strndup(spec, equals - spec));
	return STATUS_DONE;
}

static int serve(char **operands)
{
	struct stage_quota quotas[ARRAY_SIZE(quota_specs.items)] = { 0 };
	int status = STATUS_DONE;

	for (unsigned int i = 0; i < quota_specs.nr && !status; i++)
		status = parse_quota(quota_specs.items[i], &quotas[i]);
	/* First, so that a bad address does not cost a restore and a save. */
	if (!status && metrics_at)
		status = metrics_listen(&metrics, metrics_at);
	if (!status)
		status = open_and_run(quotas);
	metrics_stop(&metrics);
	for (unsigned int i = 0; i < quota_specs.nr; i++)
		free((char *)quotas[i].container);
	return status;
}

const struct command serve_command = {
	.name = "serve",
	.summary = "run a server until SIGINT or SIGTERM",
	.details = "It prints a line that starts with \"ready:\" once clients can connect.\n"
		   "Its maps are memory, and end with it unless --state keeps them.\n"
		   "WHERE may also be a task of the cluster, as in /job:worker/task:1, or self.\n",
	.options = { endpoint_options, options },
	.run = serve,
};
