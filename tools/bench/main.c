/* Runs each case turn about with its baseline, and reports the ratio of their median rates. */
#include <getopt.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench.h"

#define MAX_RUNS 99

struct bench_case {
	const char *name;
	double target;
	workload_fn *ours, *baseline;
};

static const struct bench_case cases[] = {
	{ "threads_batched_vs_condvar", 2, batched_threads, condvar_threads },
	{ "threads_blocking_vs_condvar", 1, blocking_threads, condvar_threads },
	{ "processes_batched_vs_condvar", 2, batched_processes, condvar_threads },
};
#define NR_CASES (sizeof(cases) / sizeof(cases[0]))

struct settings {
	int64_t items;
	int runs;
	bool alone;
};

void die(const char *message)
{
	fprintf(stderr, "bench: %s\n", message);
	/* A run has a process group of its own, and its other side would wait for ever. */
	kill(0, SIGKILL);
	_exit(1);
}

int must(int ret)
{
	if (ret < 0)
		die(stage_last_error());
	return ret;
}

/* In millions of items a second. A fresh process keeps one run's heap from helping the next. */
static double measure(workload_fn *workload, int64_t items)
{
	double *seconds = mmap(NULL, sizeof(*seconds), PROT_READ | PROT_WRITE,
			       MAP_SHARED | MAP_ANONYMOUS, -1, 0),
	       rate;
	pid_t pid = seconds == MAP_FAILED ? -1 : fork();
	int status;

	if (!pid) {
		if (setpgid(0, 0))
			_exit(1);
		*seconds = workload(items);
		_exit(0);
	}
	if (pid < 0 || waitpid(pid, &status, 0) < 0 || status) {
		fprintf(stderr, "bench: a run failed\n");
		exit(1);
	}
	rate = (double)items / *seconds / 1e6;
	munmap(seconds, sizeof(*seconds));
	return rate;
}

static int by_value(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) -
	       (*(const double *)a < *(const double *)b);
}

/* Returns the median. */
static double print_rates(double *rates, int runs)
{
	double median;

	qsort(rates, runs, sizeof(*rates), by_value);
	median = (rates[(runs - 1) / 2] + rates[runs / 2]) / 2;
	printf(" %6.2f (%5.2f-%5.2f)", median, rates[0], rates[runs - 1]);
	return median;
}

static void run_case(const struct bench_case *bench, const struct settings *settings)
{
	double ours[MAX_RUNS], baseline[MAX_RUNS], ratio;

	fflush(stdout);
	for (int run = 0; run < settings->runs; run++) {
		if (!settings->alone)
			baseline[run] = measure(bench->baseline, settings->items);
		ours[run] = measure(bench->ours, settings->items);
	}
	printf("%-29s", bench->name);
	ratio = print_rates(ours, settings->runs);
	if (!settings->alone) {
		ratio /= print_rates(baseline, settings->runs);
		printf(" %6.2f %4.1f%s", ratio, bench->target,
		       ratio < bench->target ? " short" : "");
	}
	printf("\n");
}

static int usage(FILE *out, int status)
{
	fprintf(out, "usage: bench [--items N] [--runs N] [--alone] [CASE...]\n"
		     "  --items N  items in each run (default 4000000)\n"
		     "  --runs N   runs of each side, up to 99 (default 7)\n"
		     "  --alone    leave out the baselines, as for a profile\n"
		     "cases:\n");
	for (size_t i = 0; i < NR_CASES; i++)
		fprintf(out, "  %s\n", cases[i].name);
	return status;
}

/* 0 unless @text is a number from 1 to @max. */
static int64_t parse_count(const char *text, int64_t max)
{
	char *end;
	long long count = strtoll(text, &end, 10);

	return !*end && count > 0 && count <= max ? count : 0;
}

static const struct bench_case *find_case(const char *name)
{
	for (size_t i = 0; i < NR_CASES; i++)
		if (strcmp(cases[i].name, name) == 0)
			return &cases[i];
	return NULL;
}

int main(int argc, char **argv)
{
	static const struct option options[] = {
		{ "items", required_argument, NULL, 'i' },
		{ "runs", required_argument, NULL, 'r' },
		{ "alone", no_argument, NULL, 'a' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	struct settings settings = { .items = 4000000, .runs = 7 };

	for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
		if (option == 'i')
			settings.items = parse_count(optarg, INT64_MAX - 1);
		else if (option == 'r')
			settings.runs = (int)parse_count(optarg, MAX_RUNS);
		else if (option == 'a')
			settings.alone = true;
		else
			return option == 'h' ? usage(stdout, 0) : usage(stderr, 2);
	}
	if (!settings.items || !settings.runs)
		return usage(stderr, 2);
	for (int i = optind; i < argc; i++)
		if (!find_case(argv[i]))
			return usage(stderr, 2);

	printf("M items/s: median (least-most) of %d runs of %lld items\n", settings.runs,
	       (long long)settings.items);
	printf("%-29s %20s%s\n", "case", "libstage",
	       settings.alone ? "" : "             baseline  ratio goal");
	for (int i = optind; i < argc; i++)
		run_case(find_case(argv[i]), &settings);
	for (size_t i = 0; optind == argc && i < NR_CASES; i++)
		run_case(&cases[i], &settings);
	return 0;
}
