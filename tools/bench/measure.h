/*
 * What the measuring programs share. Each runs one side of one case once, and prints one line of
 * JSON:
 *
 *	PROGRAM CASE [--seconds S | --items N] [--one-cpu] [--crowded]
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define KiB ((size_t)1 << 10)
#define MiB ((size_t)1 << 20)

struct bench_case {
	const char *name;
	void (*run)(const void *arg);
	const void *arg;
};

/* Each program defines its own, ended by one without a name. */
extern const struct bench_case bench_cases[];

/* Ends this process, and with it the others of the run. */
__attribute__((noreturn)) void die(const char *message);

static inline void require(bool ok, const char *message)
{
	if (!ok)
		die(message);
}

/* Adds a figure to the line that is printed once the case has returned. */
void report(const char *name, double value);

double seconds_now(void);
/* The CPU time of a process so far, or with 0 of this one. */
double cpu_seconds(pid_t pid);
double seconds_wanted(void);
/* 0 unless --items was given. */
int64_t items_wanted(void);

/* Confines this process to the @index-th of its CPUs, or to the last if there are fewer. */
void pin_to_cpu(int index);

/* Zeroed memory that later children share. */
void *shared_alloc(size_t size);

/* Private memory whose pages are all present. */
void *warm_alloc(size_t size);

/* As fork(). The child dies with its parent, and the parent with a child that fails. */
pid_t child_start(void);
void child_wait(pid_t pid);

/* Counts what a consumer receives: first to warm up, then against the clock. */
struct meter {
	int64_t items, next_look, stride;
	int64_t first_item;
	double began, last_look, start;
	double items_per_s;
};

/* Set when the meter has seen enough. Every process of the run sees it, and producers then end. */
extern bool *meter_full;

static inline bool meter_running(void)
{
	return !__atomic_load_n(meter_full, __ATOMIC_RELAXED);
}

struct meter meter_start(void);
void meter_look(struct meter *meter);

static inline void meter_add(struct meter *meter, int64_t items)
{
	meter->items += items;
	if (meter->items >= meter->next_look)
		meter_look(meter);
}

/* Reports items_per_s and bytes_per_s, and the count of all items, timed or not. */
void meter_report(const struct meter *meter, size_t item_bytes);

/* Calls @round_trip over and over, and reports percentiles of half its time. */
void measure_latency(void (*round_trip)(void *arg), void *arg);
