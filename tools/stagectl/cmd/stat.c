/* stagectl stat: a server's counters, once or at intervals. */
#include "../monitor/stat.h"

#include <time.h>

#include "../client.h"
#include "../monitor/dashboard.h"

#define ALL_PARTS (SAMPLE_MAPS | SAMPLE_RINGS | SAMPLE_POOLS | SAMPLE_HOLDERS)

static bool json, prometheus;
static uint64_t interval = NOT_GIVEN, count = NOT_GIVEN;

static const struct option_def options[] = {
	{ "json", OPTION_FLAG, &json, NULL, "as JSON; with --interval, an object a line" },
	{ "prometheus", OPTION_FLAG, &prometheus, NULL, "as Prometheus metrics" },
	{ "interval", OPTION_TIME, &interval, "TIME", "print what top shows, this often", 'i' },
	{ "count", OPTION_COUNT, &count, "N", "stop after N intervals", 'c' },
	{ NULL },
};

static int show_once(const struct sample *sample)
{
	if (json)
		return stat_print_json(sample, false);
	return prometheus ? stat_print_prometheus(sample) : stat_print_tables(sample);
}

static int show_interval(const struct sample *before, const struct sample *after)
{
	time_t now = time(NULL);
	char stamp[32];
	struct tm tm;

	if (json)
		return stat_print_json(after, true);
	strftime(stamp, sizeof(stamp), "%FT%TZ", gmtime_r(&now, &tm));
	printf("%s ", stamp);
	dashboard_print(stdout, before, after, 0);
	putchar('\n');
	return STATUS_DONE;
}

static int show_intervals(void)
{
	unsigned int parts = json ? ALL_PARTS : DASHBOARD_PARTS;
	struct sample before = { 0 }, after = { 0 };
	struct stage_ctx *ctx;
	int status = client_connect(&ctx) ?: check(sample_take(&before, ctx, parts));

	for (uint64_t i = 0; i < count && !status; i++) {
		sleep_for(interval);
		status = check(sample_take(&after, ctx, parts));
		status = status ?: show_interval(&before, &after) ?: flush_stdout();
		sample_free(&before);
		before = after;
	}
	sample_free(&before);
	return status;
}

static int show_stat(char **operands)
{
	if (prometheus && (json || interval != NOT_GIVEN))
		return misuse("--prometheus goes with neither --json nor --interval");
	if (interval == NOT_GIVEN && count != NOT_GIVEN)
		return misuse("--count needs --interval");
	if (interval == NOT_GIVEN)
		return sample_show(ALL_PARTS, show_once);
	return dashboard_check_interval(interval) ?: show_intervals();
}

const struct command stat_command = {
	.name = "stat",
	.summary = "show the counters of maps, rings and pools",
	.details = "BLOCKED is the time for which a put was parked, and STARVED a read.\n",
	.options = { client_options, options },
	.run = show_stat,
};
