/* One case: a test with one variant of its fixture. Internal to the harness. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/types.h>

#include "harness/registry.h"

/* Also the exit codes of cases and programs. */
enum th_result {
	TH_PASS,
	TH_FAIL,
	TH_XFAIL,
	TH_XPASS,
	TH_SKIP,
	TH_RESULTS
};

enum th_phase {
	TH_IN_SETUP,
	TH_IN_BODY,
	TH_IN_TEARDOWN,
	TH_FINISHED
};

struct th_case {
	const struct th_test *test;
	const struct th_variant *variant;
	char name[256];
};

/* Lies in shared memory, so that the runner hears from every process of the case. */
struct __test_metadata {
	const struct th_case *tcase;
	void *self;
	pid_t pid;
	pthread_t thread;
	enum th_phase phase;
	enum th_result exit_code; /* what the process meant to exit with, once finished */
	bool set_up;
	atomic_bool failed;
	atomic_bool sanitizer_report;
	atomic_bool skipped;
	char skip_reason[256];
};

/* Runs the case and prints its diagnostics. @reason gets the reason for a skip. */
enum th_result th_run_case(const struct th_case *tcase, double timeout_scale, char *reason,
			   size_t reason_size);

/* From now on, a sanitizer report in this process or its forks sets @reported. */
void th_watch_sanitizers(atomic_bool *reported);
