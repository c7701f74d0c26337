/* stagectl top: the dashboard, live. */
#include "../client.h"

static uint64_t interval = STAGE_SEC;

static const struct option_def options[] = {
	{ "interval", OPTION_TIME, &interval, "TIME", "between readings (1s)", 'i' },
	{ NULL },
};

#ifdef HAVE_NCURSES
#include <curses.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../monitor/dashboard.h"
#include "../monitor/sampler.h"
#include "../text.h"
#include "../units.h"

#define FIRST_INTERVAL (200 * STAGE_MSEC)
#define LATE	       STAGE_SEC

struct view {
	struct sample before, after;
	struct sampler sampler;
	uint64_t due; /* when the next sample starts, or the one under way did */
	int scroll;
	char *error;
};

static volatile sig_atomic_t quitting;

static void quit(int signal)
{
	quitting = 1;
}

static void draw_line(int row, const char *line, attr_t look)
{
	attrset(look);
	mvaddnstr(row, 0, line, (int)text_fit(line, COLS));
}

/* The lines down to the table's headings stay, and the rest scroll. */
static void draw_page(struct view *view, char *page)
{
	int headings = (int)view->after.nr_pools + 2, nr_lines = 0, row = 0;

	for (const char *at = page; *at; at++)
		nr_lines += *at == '\n';
	if (view->scroll > nr_lines - (LINES - 1))
		view->scroll = nr_lines - (LINES - 1);
	if (view->scroll < 0)
		view->scroll = 0;
	for (int i = 0; i < nr_lines && row < LINES - 1; i++) {
		const char *line = strsep(&page, "\n");

		if (i <= headings || i > headings + view->scroll)
			draw_line(row++, line, i == headings ? A_REVERSE : A_NORMAL);
	}
}

static void draw_footer(const struct view *view)
{
	uint64_t now = stage_deadline(0);
	bool late = view->sampler.busy && now > view->due + LATE;
	char *footer = late ? format("no answer for %s: is the server stopped?  q quits",
				     time_text(now - view->due).text) :
			      format("every %s; arrows scroll, q quits", time_text(interval).text);

	draw_line(LINES - 1, footer, late ? A_BOLD : A_DIM);
	free(footer);
}

static void draw(struct view *view)
{
	char *page = NULL;
	size_t size;
	FILE *out = must(open_memstream(&page, &size));

	/* The first sample has nothing to be compared with. */
	if (view->before.server.size)
		dashboard_print(out, &view->before, &view->after, COLS);
	fclose(out);
	erase();
	draw_page(view, must(page));
	draw_footer(view);
	refresh();
	free(page);
}

static void read_keys(struct view *view)
{
	for (int key; (key = getch()) != ERR;) {
		if (key == 'q' || key == 'Q')
			quitting = 1;
		else if (key == KEY_DOWN || key == KEY_NPAGE)
			view->scroll += key == KEY_DOWN ? 1 : LINES / 2;
		else if (key == KEY_UP || key == KEY_PPAGE)
			view->scroll -= key == KEY_UP ? 1 : LINES / 2;
	}
}

static void take_reading(struct view *view)
{
	sample_free(&view->before);
	view->before = view->after;
	view->error = sampler_finish(&view->sampler, &view->after);
	view->due = stage_deadline(interval);
}

/* Sleeps until a key, a signal or a sample comes, or the next sample is due. */
static void await_event(struct view *view, const sigset_t *unblocked)
{
	struct pollfd fds[] = { { STDIN_FILENO, POLLIN }, { view->sampler.fd, POLLIN } };
	uint64_t now = stage_deadline(0);
	struct timespec pause;

	if (!view->sampler.busy && now >= view->due) {
		int ret = sampler_start(&view->sampler);

		view->due = now;
		if (ret) {
			view->error = format("cannot start a thread: %s", strerror(-ret));
			return;
		}
	}
	pause = to_timespec(view->sampler.busy ? LATE : view->due - now);
	ppoll(fds, ARRAY_SIZE(fds), &pause, unblocked);
	if (fds[0].revents & ~POLLIN)
		quitting = 1;
	if (fds[1].revents)
		take_reading(view);
}

/* Blocks the signals except inside ppoll(), so that none is missed just before it. */
static void catch_signals(sigset_t *unblocked)
{
	sigset_t blocked;

	signal(SIGINT, quit);
	signal(SIGTERM, quit);
	sigemptyset(&blocked);
	sigaddset(&blocked, SIGINT);
	sigaddset(&blocked, SIGTERM);
	sigaddset(&blocked, SIGWINCH);
	sigprocmask(SIG_BLOCK, &blocked, unblocked);
}

static int run_screen(struct view *view)
{
	sigset_t unblocked;
	SCREEN *screen;

	catch_signals(&unblocked);
	screen = newterm(NULL, stdout, stdin);
	if (!screen)
		return failure("the terminal's type, \"%s\", is unknown: set TERM",
			       getenv("TERM") ?: "");
	cbreak();
	noecho();
	nodelay(stdscr, true);
	keypad(stdscr, true);
	curs_set(0);
	view->due = stage_deadline(interval < FIRST_INTERVAL ? interval : FIRST_INTERVAL);
	while (!quitting && !view->error) {
		draw(view);
		await_event(view, &unblocked);
		read_keys(view);
	}
	endwin();
	delscreen(screen);
	return view->error ? failure("%s", view->error) : STATUS_DONE;
}

static int watch(struct stage_ctx *ctx)
{
	struct view view = { 0 };
	int ret = sampler_init(&view.sampler, ctx, DASHBOARD_PARTS), status;

	if (ret)
		return failure("cannot create an eventfd: %s", strerror(-ret));
	status = check(sample_take(&view.after, ctx, DASHBOARD_PARTS)) ?: run_screen(&view);
	if (!sampler_destroy(&view.sampler))
		_exit(status);
	sample_free(&view.before);
	sample_free(&view.after);
	free(view.error);
	return status;
}

static int top(char **operands)
{
	struct stage_ctx *ctx = NULL;
	int status = dashboard_check_interval(interval);

	if (!status && (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO)))
		return failure("top needs a terminal; 'stagectl stat --interval 1s' does not");
	status = status ?: client_connect(&ctx);
	return status ?: watch(ctx);
}
#else
static int top(char **operands)
{
	return built_without("top", "ncurses", "libncurses-dev");
}
#endif

const struct command top_command = {
	.name = "top",
	.summary = "watch each map's rates and fill, and its bottleneck",
	.details =
		"BLOCKED is the share of the time for which a put was parked, and STARVED a read.\n"
		"BOTTLENECK says what holds a map back, and the lines below name the culprit.\n"
		"A wider terminal shows more columns.\n",
	.options = { client_options, options },
	.run = top,
};
