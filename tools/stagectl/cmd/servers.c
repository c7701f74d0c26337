/* stagectl servers: this user's servers, with those inside running jobs. */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../client.h"
#include "../describe.h"
#include "../discover.h"
#include "../monitor/sample.h"

#define MAX_AT_ONCE 32

static uint64_t timeout = 2 * STAGE_SEC;
static bool names_only;

static const struct option_def options[] = {
	{ "timeout", OPTION_TIME, &timeout, "TIME", "how long a server has to answer (2s)", 't' },
	{ "names", OPTION_FLAG, &names_only, NULL, "print only the names, and ask no server" },
	{ NULL },
};

/* A child process fills this in, since only a process can be given up on at any point. */
struct probe {
	bool answered;
	int err;
	struct stage_server_stats server;
	uint64_t in_use;
	char message[256];
};

static void alarm_after(uint64_t nanoseconds)
{
	uint64_t micros = (nanoseconds + 999) / 1000;
	const struct itimerval timer = { .it_value = { micros / 1000000, micros % 1000000 } };

	setitimer(ITIMER_REAL, &timer, NULL);
}

static __attribute__((noreturn)) void run_probe(struct probe *probe, const char *endpoint)
{
	struct sample sample = { 0 };
	struct stage_ctx *ctx;
	sigset_t none;

	sigemptyset(&none);
	sigprocmask(SIG_SETMASK, &none, NULL);
	signal(SIGALRM, SIG_DFL);
	alarm_after(timeout ?: 1);
	probe->err = stage_open(
		endpoint,
		STAGE_OPTS(stage_open_opts, .flags = STAGE_OPEN_NO_SPIN | STAGE_OPEN_RESTART),
		&ctx);
	probe->err = probe->err ?: sample_take(&sample, ctx, SAMPLE_POOLS);
	snprintf(probe->message, sizeof(probe->message), "%s", stage_last_error());
	probe->server = sample.server;
	for (size_t i = 0; i < sample.nr_pools; i++)
		probe->in_use += sample.pools[i].in_use;
	probe->answered = probe->err != -ETIMEDOUT;
	_exit(0);
}

static int run_probes(struct probe *probes, char **endpoints, size_t nr)
{
	int status = STATUS_DONE;

	for (size_t i = 0; i < nr && !status; i++) {
		pid_t child;

		if (i >= MAX_AT_ONCE)
			wait(NULL);
		child = fork();
		if (!child)
			run_probe(&probes[i], endpoints[i]);
		if (child < 0)
			status = failure("cannot fork: %s", strerror(errno));
	}
	while (wait(NULL) > 0)
		;
	return status;
}

static char *process_name(pid_t pid)
{
	char *path = format("/proc/%d/comm", pid), name[64] = "";
	FILE *file = fopen(path, "re");
	size_t len = file ? fread(name, 1, sizeof(name) - 1, file) : 0;

	if (file)
		fclose(file);
	free(path);
	return len ? format("%.*s", (int)len - 1, name) : format("-");
}

static void add_row(struct table *table, const char *endpoint, const struct probe *probe)
{
	bool well = probe->answered && !probe->err;
	pid_t pid = well ? (pid_t)probe->server.pid : discover_pid(endpoint);

	table_add(table, "%s", endpoint);
	table_give(table, pid ? format("%d", pid) : format("-"));
	table_give(table, process_name(pid));
	if (well) {
		table_add_time(table, probe->server.uptime);
		table_add_count(table, probe->server.clients);
		table_add_count(table, probe->server.maps);
		table_add_size(table, probe->in_use);
	}
	for (int i = 0; !well && i < 4; i++)
		table_add(table, "-");
	table_add(table, "%s", well ? "ok" : probe->answered ? probe->message : "no answer");
}

/* Leaves out a discovered server that has since ended. A @named server must answer. */
static int print_probes(const struct probe *probes, char **endpoints, size_t nr, bool named)
{
	int status = STATUS_DONE;
	struct table table;

	table_init(&table, "ENDPOINT >PID PROGRAM >UP >CLIENTS >MAPS >MEMORY STATE");
	for (size_t i = 0; i < nr; i++) {
		const struct probe *probe = &probes[i];

		if (named || (probe->err != -ECONNREFUSED && probe->err != -ECONNRESET))
			add_row(&table, endpoints[i], probe);
		if (named && !status && (!probe->answered || probe->err))
			status = probe->answered ? STATUS_FAILED : STATUS_TIMED_OUT;
	}
	table_finish(&table, stdout);
	return status;
}

static int show(char **endpoints, size_t nr, bool named)
{
	size_t size = (nr + 1) * sizeof(struct probe);
	struct probe *probes;
	int status;

	if (names_only) {
		for (size_t i = 0; i < nr; i++)
			print_line(stdout, "%s", endpoints[i]);
		return STATUS_DONE;
	}
	probes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	must(probes == MAP_FAILED ? NULL : probes);
	status = run_probes(probes, endpoints, nr) ?: print_probes(probes, endpoints, nr, named);
	munmap(probes, size);
	return status;
}

static int servers(char **operands)
{
	char **found;
	size_t nr = 0;
	int status;

	while (operands[nr])
		nr++;
	if (nr)
		return show(operands, nr, true);
	status = discover_servers(&found, &nr) ?: show(found, nr, false);
	while (nr)
		free(found[--nr]);
	free(found);
	return status;
}

const struct command servers_command = {
	.name = "servers",
	.operands = "[ENDPOINT]...",
	.summary = "list your servers, with those embedded in running jobs",
	.details =
		"It finds those that listen under a name in this network namespace. Nothing marks\n"
		"a socket file as a server's, so those are shown only when given as ENDPOINT.\n",
	.options = { options },
	.max_operands = ANY_NUMBER,
	.run = servers,
};
