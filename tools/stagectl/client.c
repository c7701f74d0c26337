#include "client.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* Past --timeout, for a server that is well to answer, and for UCX to start. */
#define SLACK	  (250 * STAGE_MSEC)
#define UCX_SLACK (2 * STAGE_SEC)
/* Somewhat less than the longest peer timeout. */
#define LONGEST_TIMEOUT (86000 * STAGE_SEC)

static const char *endpoint, *secret_file, *cluster_file, *group;
static uint64_t timeout = NOT_GIVEN, peer_timeout = NOT_GIVEN;
static bool wait_to_appear, no_wait, dead;

static struct stage_ctx *connection;
static uint64_t deadline;

/* clang-format off */
#define ENDPOINT_OPTIONS \
	{ "endpoint", OPTION_TEXT, &endpoint, "ENDPOINT", \
	  "the server ($STAGE_ENDPOINT, or default)", 'e' }, \
	{ "secret-file", OPTION_TEXT, &secret_file, "FILE", \
	  "what hosts share ($STAGE_SECRET_FILE)" }, \
	{ "cluster-file", OPTION_TEXT, &cluster_file, "FILE", \
	  "the tasks' addresses, as in $TF_CONFIG" }, \
	{ "peer-timeout", OPTION_TIME, &peer_timeout, "TIME", \
	  "silence after which another host is dead (10s)" }
#define DEAD_OPTION { "dead", OPTION_FLAG, &dead, NULL, "among the keys that were set aside" }
/* clang-format on */

const struct option_def endpoint_options[] = { ENDPOINT_OPTIONS, { NULL } };

const struct option_def client_options[] = {
	ENDPOINT_OPTIONS,
	{ "timeout", OPTION_TIME, &timeout, "TIME", "give up after this long, with status 3", 't' },
	{ "wait", OPTION_FLAG, &wait_to_appear, NULL, "wait for the server, and a map, to appear",
	  'w' },
	{ NULL },
};

const struct option_def parking_options[] = {
	{ "no-wait", OPTION_FLAG, &no_wait, NULL, "exit with status 3 instead of waiting", 'n' },
	{ NULL },
};

const struct option_def dead_options[] = { DEAD_OPTION, { NULL } };

const struct option_def reader_options[] = {
	{ "group", OPTION_TEXT, &group, "NAME", "as that group of readers", 'g' },
	DEAD_OPTION,
	{ NULL },
};

const char *client_endpoint(void)
{
	const char *inherited = getenv("STAGE_ENDPOINT");

	return endpoint ?: inherited && *inherited ? inherited : "default";
}

bool is_remote(const char *text)
{
	struct stage_device_name name;

	return strstr(text, "://") || (text[0] == '/' && !stage_device_name_parse(text, &name));
}

void client_add_host_opts(struct stage_open_opts *opts)
{
	opts->secret_file = secret_file;
	opts->cluster_file = cluster_file;
	/* Pass a given 0 as 1 ns, to be refused: the library takes 0 for the default. */
	opts->peer_timeout = peer_timeout == NOT_GIVEN ? 0 : peer_timeout ?: 1;
}

/* Makes --timeout bound the calls that take no deadline, and connecting. */
static void add_timeout(struct stage_open_opts *opts)
{
	bool remote = is_remote(client_endpoint());
	bool may_use_ucx = remote && !strstr(client_endpoint(), "tls://");
	uint64_t patience;

	if (wait_to_appear)
		opts->deadline = deadline;
	if (timeout == NOT_GIVEN || !timeout || timeout > LONGEST_TIMEOUT)
		return;
	patience = timeout + (may_use_ucx ? UCX_SLACK : SLACK);
	if (!wait_to_appear)
		opts->deadline = stage_deadline(patience);
	/* On a link, a short peer timeout would also end a wait that is going well. */
	if (!remote && peer_timeout == NOT_GIVEN)
		opts->peer_timeout = patience;
}

int client_connect(struct stage_ctx **ctxp)
{
	/* Do not spin, which would take a CPU from the job that is being watched. */
	struct stage_open_opts opts = { sizeof(opts), STAGE_OPEN_NO_SPIN | STAGE_OPEN_RESTART };
	int ret;

	deadline = timeout == NOT_GIVEN ? 0 : stage_deadline(timeout);
	if (wait_to_appear)
		opts.flags |= STAGE_OPEN_WAIT;
	client_add_host_opts(&opts);
	add_timeout(&opts);
	ret = stage_open(client_endpoint(), &opts, &connection);
	*ctxp = connection;
	if (ret == -ECONNREFUSED && !is_remote(client_endpoint()))
		return failure("%s; 'stagectl servers' lists yours", stage_last_error());
	return check(ret);
}

int client_open_map(const char *name, const struct stage_map_desc *desc, struct stage_map **mapp)
{
	struct stage_opts opts = { sizeof(opts) };
	struct stage_ctx *ctx;
	int status = client_connect(&ctx);

	if (status)
		return status;
	if (wait_to_appear && !desc) {
		opts.flags = STAGE_WAIT;
		opts.deadline = deadline;
	}
	return check(stage_map_open(ctx, name, desc, &opts, mapp));
}

int client_open_reader(const char *name, struct stage_map **mapp)
{
	int status;

	if (group && dead)
		return misuse("--dead goes with no --group: a key is set aside for all");
	status = client_open_map(name, NULL, mapp);
	if (status || (!group && !dead))
		return status;
	return check(dead ? stage_map_dead(*mapp, mapp) : stage_map_group(*mapp, group, mapp));
}

bool client_reads_as_group(void)
{
	return group;
}

uint64_t client_readable_fields(const struct stage_map *map)
{
	const struct stage_map_desc *desc = stage_map_describe(map);

	for (size_t i = 0; group && i < desc->nr_groups; i++)
		if (strcmp(desc->groups[i].name, group) == 0 && desc->groups[i].fields)
			return desc->groups[i].fields;
	return all_fields(desc);
}

struct stage_ctx *client_ctx(void)
{
	return connection;
}

void client_close(void)
{
	stage_close(connection);
	connection = NULL;
}

struct stage_opts client_request_opts(void)
{
	struct stage_opts opts = { sizeof(opts) };

	if (no_wait || !timeout)
		opts.flags = STAGE_NOWAIT;
	else
		opts.deadline = deadline;
	return opts;
}
