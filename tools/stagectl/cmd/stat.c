/* stagectl stat: a server's counters, once or at intervals. */
#include "../monitor/stat.h"

#include <errno.h>
#include <time.h>

#include "../client.h"
#include "../monitor/dashboard.h"
#include "../monitor/metrics.h"
#include "../table.h"

static bool json, prometheus;
static const char *metrics_at;
static uint64_t interval = NOT_GIVEN, count = NOT_GIVEN;

static const struct option_def options[] = {
	{ "json", OPTION_FLAG, &json, NULL, "as JSON; with --interval, an object a line" },
	{ "prometheus", OPTION_FLAG, &prometheus, NULL, "as Prometheus metrics" },
	{ "metrics", OPTION_TEXT, &metrics_at, "ADDRESS:PORT",
	  "serve those at /metrics, while the server lasts" },
	{ "interval", OPTION_TIME, &interval, "TIME", "print what top shows, this often", 'i' },
	{ "count", OPTION_COUNT, &count, "N", "stop after N intervals", 'c' },
	{ NULL },
};

static int show_once(const struct sample *sample)
{
	if (json)
		return stat_print_json(sample, false);
	if (!prometheus)
		return stat_print_tables(sample);
	stat_write_prometheus(stdout, sample);
	return STATUS_DONE;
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
	unsigned int parts = json ? STAT_PARTS : DASHBOARD_PARTS;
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

/* Waits for one of @signals, or for the server's end. One that is only stopped may come back. */
static int await_end(struct stage_ctx *ctx, const sigset_t *signals)
{
	const struct timespec pause = to_timespec(STAGE_SEC);
	struct stage_server_stats server = { sizeof(server) };
	int ret = 0;

	while (ret != -ECONNRESET && sigtimedwait(signals, NULL, &pause) < 0)
		ret = stage_server_stat(ctx, &server);
	return ret == -ECONNRESET ? check(ret) : STATUS_DONE;
}

static int serve_metrics(void)
{
	struct metrics metrics = { 0 };
	struct stage_ctx *ctx;
	sigset_t signals;
	int status = client_connect(&ctx);

	/* Only now, so that --wait can be interrupted. The library's threads block all signals. */
	block_ending_signals(&signals);
	if (!status)
		status = metrics_listen(&metrics, metrics_at) ?: metrics_start(&metrics, ctx);
	if (!status) {
		print_line(stdout, "ready: metrics at %s", metrics.url);
		status = flush_stdout() ?: await_end(ctx, &signals);
	}
	metrics_stop(&metrics);
	return status;
}

static int show_stat(char **operands)
{
	if (metrics_at && (json || prometheus || interval != NOT_GIVEN || count != NOT_GIVEN))
		return misuse("--metrics goes with no other form of output");
	if (metrics_at)
		return serve_metrics();
	if (prometheus && (json || interval != NOT_GIVEN))
		return misuse("--prometheus goes with neither --json nor --interval");
	if (interval == NOT_GIVEN && count != NOT_GIVEN)
		return misuse("--count needs --interval");
	if (interval == NOT_GIVEN)
		return sample_show(STAT_PARTS, show_once);
	return dashboard_check_interval(interval) ?: show_intervals();
}

const struct command stat_command = {
	.name = "stat",
	.summary = "show the counters of maps, rings and pools",
	.details = "BLOCKED is the time for which a put was parked, and STARVED a read.\n",
	.options = { client_options, options },
	.run = show_stat,
};
