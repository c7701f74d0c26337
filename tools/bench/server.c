/* `stagectl serve` as a process of the run, and what processes cost in memory and CPU time. */
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "ours.h"

pid_t server_start(void)
{
	const char *endpoint = run_endpoint();
	pid_t pid = child_start();
	char *self;

	if (pid)
		return pid;
	self = realpath("/proc/self/exe", NULL);
	if (self && !chdir(dirname(self)) && dup2(open("/dev/null", O_WRONLY), STDOUT_FILENO) >= 0)
		execl("../stagectl/stagectl", "stagectl", "serve", "--endpoint", endpoint, NULL);
	die("cannot run tools/stagectl/stagectl");
}

void server_stop(pid_t pid)
{
	kill(pid, SIGTERM);
	child_wait(pid);
}

/* @label begins a line of smaps_rollup. */
static double memory_of(pid_t pid, const char *label)
{
	char text[256];
	double kib = -1;
	FILE *file;

	snprintf(text, sizeof(text), "/proc/%d/smaps_rollup", pid);
	file = fopen(text, "re");
	if (!file)
		die("cannot read smaps_rollup");
	while (fgets(text, sizeof(text), file))
		if (strncmp(text, label, strlen(label)) == 0)
			kib = strtod(text + strlen(label), NULL);
	fclose(file);
	require(kib >= 0, "smaps_rollup lacks a line");
	return kib * KiB;
}

double own_memory(void)
{
	return memory_of(getpid(), "Pss_Anon:") + memory_of(getpid(), "Pss_Shmem:");
}

static void wait_in_vain(struct stage_map *map, double seconds)
{
	uint64_t deadline = stage_deadline((uint64_t)(seconds * STAGE_SEC));
	struct stage_tuple *none;

	require(stage_pop(map, 0, STAGE_OPTS(stage_opts, .deadline = deadline), &none) ==
			-ETIMEDOUT,
		"a pop from an empty map did not time out");
}

/* A server with one map, and one client whose pop waits. The CPU time is that of both. */
void run_idle(const void *unused)
{
	pid_t server = server_start();
	struct stage_ctx *ctx = context_open(0);
	struct stage_map *map = items_open(ctx, "items", (struct stage_map_desc){ 0 });
	double cpu, start;

	wait_in_vain(map, 0.01);
	start = seconds_now();
	cpu = cpu_seconds(server) + cpu_seconds(0);
	wait_in_vain(map, seconds_wanted());
	cpu = cpu_seconds(server) + cpu_seconds(0) - cpu;
	report("cpu_percent", 100 * cpu / (seconds_now() - start));
	report("resident_mib", memory_of(server, "Rss:") / MiB);
	stage_close(ctx);
	server_stop(server);
}
