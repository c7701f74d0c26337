/* The command line of a test program, and its TAP output. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "harness/case.h"
#include "harness/harness.h"
#include "harness/supervise.h"

#define MAX_FILTERS 64

struct filter {
	int option;
	const char *name;
};

struct run {
	struct filter filters[MAX_FILTERS];
	unsigned int nr_filters;
	bool list;
	double timeout_scale;
	unsigned int planned;
	unsigned int done;
	unsigned int totals[TH_RESULTS];
};

__attribute__((noreturn)) static void usage(const char *program, enum th_result result)
{
	fprintf(result == TH_PASS ? stdout : stderr,
		"usage: %s [-h] [-l] [-r CASE] [-t|-T TEST] [-f|-F FIXTURE] [-v|-V VARIANT]\n"
		"  -l        list the cases instead of running them\n"
		"  -r        run the case with this full name\n"
		"  -t -f -v  run the cases with this test, fixture or variant\n"
		"  -T -F -V  leave those cases out\n"
		"Repeating an option adds names. A case must satisfy each kind of option given.\n"
		"STAGE_TEST_TIMEOUT_SCALE in the environment multiplies every timeout.\n",
		program);
	exit(result);
}

static void parse_options(struct run *run, int argc, char **argv)
{
	int option;

	while ((option = getopt(argc, argv, "hlr:t:T:f:F:v:V:")) != -1) {
		if (option == 'h')
			usage(argv[0], TH_PASS);
		else if (option == 'l')
			run->list = true;
		else if (option == '?' || run->nr_filters == MAX_FILTERS)
			usage(argv[0], TH_FAIL);
		else
			run->filters[run->nr_filters++] = (struct filter){ option, optarg };
	}
	if (optind < argc)
		usage(argv[0], TH_FAIL);
	optind = 1; /* for cases that parse options themselves */
}

static double read_timeout_scale(void)
{
	const char *text = getenv("STAGE_TEST_TIMEOUT_SCALE");
	double scale;
	char *end;

	if (!text || !*text)
		return 1;
	scale = strtod(text, &end);
	if (*end || !(scale > 0))
		th_bail_out("STAGE_TEST_TIMEOUT_SCALE is not a positive number");
	return scale;
}

/* Whether the filters with this lower-case @option, and with its capital, let @name through. */
static bool admits(const struct run *run, int option, const char *name)
{
	bool restricted = false, named = false;

	for (unsigned int i = 0; i < run->nr_filters; i++) {
		const struct filter *filter = &run->filters[i];
		bool match = strcmp(filter->name, name) == 0;

		if (filter->option == toupper(option) && match)
			return false;
		if (filter->option == option) {
			restricted = true;
			named |= match;
		}
	}
	return named || !restricted;
}

static void for_each_selected(struct run *run, void (*visit)(struct run *, const struct th_case *))
{
	static const struct th_variant no_variant = { .name = "" };

	for (const struct th_test *test = th_first_test(); test; test = test->next) {
		const struct th_fixture *fixture = test->fixture;
		const struct th_variant *variant = fixture->variants;

		for (variant = variant ? variant : &no_variant; variant; variant = variant->next) {
			struct th_case tcase = { .test = test, .variant = variant };

			snprintf(tcase.name, sizeof(tcase.name), "%s.%s%s%s", fixture->name,
				 variant->name, *variant->name ? "." : "", test->name);
			if (admits(run, 'r', tcase.name) && admits(run, 't', test->name) &&
			    admits(run, 'f', fixture->name) && admits(run, 'v', variant->name))
				visit(run, &tcase);
		}
	}
}

static void plan_case(struct run *run, const struct th_case *tcase)
{
	run->planned++;
	if (run->list)
		puts(tcase->name);
}

static void run_case(struct run *run, const struct th_case *tcase)
{
	static const char *const directives[TH_RESULTS] = {
		[TH_PASS] = "",
		[TH_FAIL] = "",
		[TH_XFAIL] = " # XFAIL failed as expected",
		[TH_XPASS] = " # XPASS expected to fail",
		[TH_SKIP] = " # SKIP ",
	};
	char reason[256];
	enum th_result result = th_run_case(tcase, run->timeout_scale, reason, sizeof(reason));

	run->totals[result]++;
	printf("%s %u %s%s%s\n", result == TH_FAIL || result == TH_XPASS ? "not ok" : "ok",
	       ++run->done, tcase->name, directives[result], result == TH_SKIP ? reason : "");
}

int th_main(int argc, char **argv)
{
	struct run run = { 0 };

	parse_options(&run, argc, argv);
	run.timeout_scale = read_timeout_scale();
	for_each_selected(&run, plan_case);
	if (!run.planned)
		th_bail_out("no case is selected");
	if (run.list)
		return TH_PASS;

	printf("TAP version 13\n1..%u\n", run.planned);
	for_each_selected(&run, run_case);
	printf("# Totals: pass:%u fail:%u xfail:%u xpass:%u skip:%u\n", run.totals[TH_PASS],
	       run.totals[TH_FAIL], run.totals[TH_XFAIL], run.totals[TH_XPASS],
	       run.totals[TH_SKIP]);
	return run.totals[TH_FAIL] || run.totals[TH_XPASS] ? TH_FAIL : TH_PASS;
}

int th_skip_program(const char *reason)
{
	printf("TAP version 13\n1..0 # SKIP %s\n", reason);
	return TH_SKIP;
}
