#include <getopt.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "measure.h"

#define WARM_SHARE    0.3 /* of the timed span */
#define WARM_ITEMS    16  /* so that even the largest have been through every buffer */
#define LOOK_INTERVAL 200e-6
#define WARM_TRIPS    1000
#define MAX_TRIPS     1000000

bool *meter_full;

static double span = 1;
static int64_t fixed_items;
static char figures[512];

void die(const char *message)
{
	fprintf(stderr, "bench: %s\n", message);
	_exit(1);
}

void report(const char *name, double value)
{
	size_t len = strlen(figures);

	snprintf(figures + len, sizeof(figures) - len, "%s\"%s\": %.12g", len ? ", " : "", name,
		 value);
}

double seconds_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

double cpu_seconds(pid_t pid)
{
	struct timespec used;
	clockid_t clock;

	if (clock_getcpuclockid(pid, &clock) || clock_gettime(clock, &used))
		die("cannot read a process's CPU time");
	return (double)used.tv_sec + (double)used.tv_nsec * 1e-9;
}

int64_t items_wanted(void)
{
	return fixed_items;
}

double seconds_wanted(void)
{
	return span;
}

void pin_to_cpu(int index)
{
	cpu_set_t set;
	int chosen = 0;

	require(!sched_getaffinity(0, sizeof(set), &set), "cannot list the CPUs");
	for (int cpu = 0; cpu < CPU_SETSIZE && index >= 0; cpu++) {
		if (CPU_ISSET(cpu, &set)) {
			chosen = cpu;
			index--;
		}
	}
	CPU_ZERO(&set);
	CPU_SET(chosen, &set);
	require(!sched_setaffinity(0, sizeof(set), &set), "cannot choose a CPU");
}

void *shared_alloc(size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	require(memory != MAP_FAILED, "out of memory");
	return memory;
}

void *warm_alloc(size_t size)
{
	void *memory = malloc(size);

	if (!memory)
		die("out of memory");
	return memset(memory, 0x55, size);
}

/* The other side would otherwise wait for ever. */
static void on_child_end(int signal, siginfo_t *info, void *context)
{
	static const char message[] = "bench: another process of the run failed\n";

	if (info->si_status)
		_exit(write(STDERR_FILENO, message, sizeof(message) - 1) < 0 ? 2 : 1);
}

pid_t child_start(void)
{
	const struct sigaction action = {
		.sa_sigaction = on_child_end,
		.sa_flags = SA_SIGINFO | SA_RESTART | SA_NOCLDSTOP,
	};
	pid_t parent = getpid(), pid;

	sigaction(SIGCHLD, &action, NULL);
	pid = fork();
	require(pid >= 0, "cannot start a process");
	if (!pid && (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent))
		_exit(1);
	return pid;
}

void child_wait(pid_t pid)
{
	int status;

	require(waitpid(pid, &status, 0) == pid && !status, "another process of the run failed");
}

/* The loops end when the meter is full, or with this process. */
static void start_busy_loops(void)
{
	cpu_set_t set;

	require(!sched_getaffinity(0, sizeof(set), &set), "cannot list the CPUs");
	for (int i = 0; i < CPU_COUNT(&set); i++) {
		if (child_start())
			continue;
		while (meter_running())
			;
		_exit(0);
	}
}

struct meter meter_start(void)
{
	double now = seconds_now();

	if (fixed_items)
		return (struct meter){ .next_look = fixed_items, .start = now };
	return (struct meter){ .next_look = WARM_ITEMS, .stride = 1, .began = now };
}

/* The stride grows until reading the clock costs the consumer nothing to speak of. */
void meter_look(struct meter *meter)
{
	double now = seconds_now();

	if (now - meter->last_look < LOOK_INTERVAL)
		meter->stride *= 2;
	meter->last_look = now;
	meter->next_look = meter->items + meter->stride;
	if (!meter->start) {
		if (now - meter->began >= span * WARM_SHARE) {
			meter->start = now;
			meter->first_item = meter->items;
		}
	} else if (fixed_items || now - meter->start >= span) {
		meter->items_per_s =
			(double)(meter->items - meter->first_item) / (now - meter->start);
		meter->next_look = INT64_MAX;
		__atomic_store_n(meter_full, true, __ATOMIC_RELAXED);
	}
}

void meter_report(const struct meter *meter, size_t item_bytes)
{
	require(!meter_running(), "the stream ended early");
	report("items_per_s", meter->items_per_s);
	report("bytes_per_s", meter->items_per_s * (double)item_bytes);
	report("items", (double)meter->items);
}

static int by_value(const void *a, const void *b)
{
	return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

void measure_latency(void (*round_trip)(void *arg), void *arg)
{
	int64_t most = fixed_items && fixed_items < MAX_TRIPS ? fixed_items : MAX_TRIPS, trips = 0;
	float *one_way = warm_alloc(most * sizeof(*one_way));
	double before, end;

	for (int i = 0; !fixed_items && i < WARM_TRIPS; i++)
		round_trip(arg);
	before = seconds_now();
	end = before + span;
	do {
		double after;

		round_trip(arg);
		after = seconds_now();
		one_way[trips++] = (float)((after - before) * 1e6 / 2);
		before = after;
	} while (trips < most && (fixed_items || before < end));
	qsort(one_way, trips, sizeof(*one_way), by_value);
	report("p50_us", one_way[trips / 2]);
	report("p99_us", one_way[trips * 99 / 100]);
	report("items", (double)trips);
	free(one_way);
}

static int usage(FILE *out, const char *program, int status)
{
	fprintf(out,
		"usage: %s CASE [--seconds S | --items N] [--one-cpu] [--crowded]\n"
		"  --seconds S  how long to measure, after a warm-up (1)\n"
		"  --items N    stop at N items instead, with no warm-up, as for callgrind\n"
		"  --one-cpu    confine every thread and process to one CPU\n"
		"  --crowded    run beside a busy process for each CPU\n"
		"cases:\n",
		program);
	for (const struct bench_case *bench = bench_cases; bench->name; bench++)
		fprintf(out, "  %s\n", bench->name);
	return status;
}

/* 0 unless @text is a positive number of a sensible size. */
static double parse_positive(const char *text)
{
	char *end;
	double value = strtod(text, &end);

	return !*end && value > 0 && value < 1e15 ? value : 0;
}

int main(int argc, char **argv)
{
	static const struct option options[] = {
		{ "seconds", required_argument, NULL, 's' },
		{ "items", required_argument, NULL, 'i' },
		{ "one-cpu", no_argument, NULL, '1' },
		{ "crowded", no_argument, NULL, 'c' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	const struct bench_case *bench = bench_cases;
	bool crowded = false;

	for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
		if (option == 's' && parse_positive(optarg) > 0)
			span = parse_positive(optarg);
		else if (option == 'i' && parse_positive(optarg) >= 1)
			fixed_items = (int64_t)parse_positive(optarg);
		else if (option == '1')
			pin_to_cpu(0);
		else if (option == 'c')
			crowded = true;
		else
			return option == 'h' ? usage(stdout, *argv, 0) : usage(stderr, *argv, 2);
	}
	if (optind != argc - 1)
		return usage(stderr, *argv, 2);
	while (bench->name && strcmp(bench->name, argv[optind]) != 0)
		bench++;
	if (!bench->name)
		return usage(stderr, *argv, 2);

	meter_full = shared_alloc(sizeof(*meter_full));
	if (crowded)
		start_busy_loops();
	bench->run(bench->arg);
	printf("{%s}\n", figures);
	return 0;
}
