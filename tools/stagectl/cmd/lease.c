/* stagectl lease: hold a key for as long as a shell command works on it. */
#include <errno.h>
#include <inttypes.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../client.h"
#include "../files/export.h"
#include "../files/import.h"

#define RENEWALS_PER_TIMEOUT 3

static const char *script, *key_text;
static struct text_list added;
static uint64_t delay;
static bool renew;

static const struct option_def options[] = {
	{ "run", OPTION_TEXT, &script, "COMMAND", "what the shell is to run; required" },
	{ "key", OPTION_TEXT, &key_text, "KEY", "lease this key, not the next one" },
	{ "add", OPTION_LIST, &added, "FIELD=FILE", "add this field with the ack" },
	{ "delay", OPTION_TIME, &delay, "TIME", "hold the key back this long after a failure" },
	{ "renew", OPTION_FLAG, &renew, NULL, "keep the lease from timing out meanwhile" },
	{ NULL },
};

static void export_number(const char *name, int64_t value)
{
	char *text = format("%" PRId64, value);

	must(setenv(name, text, true) ? NULL : text);
	free(text);
}

/* The command gets the signals' defaults back, and @mask. Returns 0 or an errno. */
static int spawn(pid_t *child, const sigset_t *mask)
{
	char *const argv[] = { (char *)"sh", (char *)"-c", (char *)script, NULL };
	posix_spawnattr_t attr;
	sigset_t ignored;
	int err;

	sigemptyset(&ignored);
	sigaddset(&ignored, SIGPIPE);
	sigaddset(&ignored, SIGXFSZ);
	posix_spawnattr_init(&attr);
	posix_spawnattr_setsigdefault(&attr, &ignored);
	posix_spawnattr_setsigmask(&attr, mask);
	posix_spawnattr_setflags(&attr, POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK);
	err = posix_spawn(child, "/bin/sh", NULL, &attr, argv, environ);
	posix_spawnattr_destroy(&attr);
	return err;
}

static int run_script(struct stage_map *map, const struct stage_tuple *leased)
{
	uint64_t timeout = stage_map_describe(map)->lease_timeout;
	const struct timespec pause = to_timespec(timeout / RENEWALS_PER_TIMEOUT);
	bool renewing = renew && timeout;
	sigset_t ending, before;
	int err, result = 0;
	pid_t child;

	export_number("STAGE_KEY", leased->key);
	export_number("STAGE_DELIVERIES", leased->deliveries);
	signal(SIGCHLD, SIG_DFL);
	sigemptyset(&ending);
	sigaddset(&ending, SIGCHLD);
	sigprocmask(SIG_BLOCK, &ending, &before);
	err = spawn(&child, &before);
	if (err)
		return failure("/bin/sh: %s", strerror(err));
	/* If a renewal fails, so will the ack, which says why. */
	while (!waitpid(child, &result, renewing ? WNOHANG : 0))
		if (sigtimedwait(&ending, NULL, &pause) < 0)
			renewing = stage_renew(map, leased->token) != -ESTALE;
	if (WIFSIGNALED(result))
		return failure("the command ended with signal %d", WTERMSIG(result));
	if (WEXITSTATUS(result))
		return failure("the command ended with status %d", WEXITSTATUS(result));
	return STATUS_DONE;
}

static int acknowledge(struct stage_map *map, uint64_t token, struct importer *importer)
{
	struct stage_tensor tensors[STAGE_MAX_FIELDS];
	struct stage_opts opts = { sizeof(opts) };

	if (!importer->bindings.nr)
		return check(stage_ack(map, token));
	if (importer_load(importer, tensors))
		return STATUS_FAILED;
	bindings_select(&importer->bindings, &opts);
	return check(stage_ack_with(map, token, tensors, importer->bindings.nr, &opts));
}

/* Closes @exporter, so that the command does not inherit a pipe's end. */
static int work_on(struct stage_map *map, const struct stage_tuple *leased,
		   struct exporter *exporter, struct importer *importer)
{
	int status = exporter_write(exporter, leased);

	exporter_close(exporter);
	if (!status)
		status = run_script(map, leased);
	if (!status)
		status = acknowledge(map, leased->token, importer);
	if (status && !stage_nack_delayed(map, leased->token, delay))
		notice("key %" PRId64 " is given back", leased->key);
	return status;
}

/* With a NULL @key, takes the next key. */
static int lease_into(struct stage_map *map, const int64_t *key, const struct bindings *bindings,
		      struct importer *importer)
{
	struct stage_opts opts = client_request_opts();
	struct stage_tuple *leased = NULL;
	struct exporter exporter;
	int status = exporter_open(&exporter, bindings);

	opts.flags |= STAGE_TO_HOST;
	if (!status)
		status = check(key ? stage_lease(map, *key, &opts, &leased) :
				     stage_leaseitem(map, &opts, &leased));
	if (leased)
		status = work_on(map, leased, &exporter, importer);
	stage_tuple_release(leased);
	exporter_close(&exporter);
	return status;
}

static int lease(char **operands)
{
	struct importer importer = { 0 };
	struct stage_map *map = NULL;
	struct bindings bindings;
	int64_t key = 0;
	int status;

	if (!script)
		return misuse("a lease ends with its process, so give --run the work to do");
	if (key_text && parse_key(key_text, &key))
		return STATUS_USAGE;
	if (added.nr && !client_reads_as_group())
		return misuse("--add needs --group, since any other ack removes the key");
	status = client_open_reader(operands[0], &map) ?:
							 exporter_bind(&bindings, map, operands + 1);
	/* These files do not exist yet, so none is opened as an archive. */
	for (unsigned int i = 0; i < added.nr && !status; i++)
		status = bindings_add_operand(&importer.bindings, map, added.items[i]);
	if (!status)
		status = lease_into(map, key_text ? &key : NULL, &bindings, &importer);
	importer_close(&importer);
	return status;
}

const struct command lease_command = {
	.name = "lease",
	.operands = "MAP [FIELD=FILE]...",
	.summary = "lease the next key, and ack it if a command succeeds",
	.details = BINDING_DETAILS
	"COMMAND runs once the files are written, with $STAGE_KEY and $STAGE_DELIVERIES.\n"
	"If it fails, the key is given back, and the exit status is 1.\n",
	.options = { client_options, parking_options, binding_options, reader_options, options },
	.min_operands = 1,
	.max_operands = ANY_NUMBER,
	.run = lease,
};
