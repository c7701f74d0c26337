#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "harness/case.h"
#include "harness/supervise.h"

struct child {
	pid_t pid;
	int output[2];
	int signals;
	sigset_t saved_mask;
	bool mid_line;
};

enum ending {
	ENDED,
	TIMED_OUT,
	INTERRUPTED
};

void th_bail_out(const char *fmt, ...)
{
	char reason[256];
	va_list args;

	va_start(args, fmt);
	vsnprintf(reason, sizeof(reason), fmt, args);
	va_end(args);
	printf("Bail out! %s\n", reason);
	exit(TH_FAIL);
}

static double now(void)
{
	struct timespec ts;

	clock_gettime(CLOCK_MONOTONIC, &ts);
	return (double)ts.tv_sec + (double)ts.tv_nsec / 1e9;
}

/* The terminal's signals miss the child's group, so the runner must outlive them to end it. */
static void open_channels(struct child *child)
{
	sigset_t mask;

	sigemptyset(&mask);
	sigaddset(&mask, SIGCHLD);
	sigaddset(&mask, SIGHUP);
	sigaddset(&mask, SIGINT);
	sigaddset(&mask, SIGTERM);
	signal(SIGCHLD, SIG_DFL);
	sigprocmask(SIG_BLOCK, &mask, &child->saved_mask);
	child->signals = signalfd(-1, &mask, SFD_CLOEXEC);
	if (child->signals < 0 || pipe2(child->output, O_CLOEXEC))
		th_bail_out("cannot watch a case: %m");
}

static void close_channels(struct child *child)
{
	close(child->output[0]);
	close(child->output[1]);
	close(child->signals);
	sigprocmask(SIG_SETMASK, &child->saved_mask, NULL);
}

static void enter_child(struct child *child)
{
	int null = open("/dev/null", O_RDONLY | O_CLOEXEC);

	setpgid(0, 0);
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	if (null > STDERR_FILENO) {
		dup2(null, STDIN_FILENO);
		close(null);
	}
	dup2(child->output[1], STDOUT_FILENO);
	dup2(child->output[1], STDERR_FILENO);
	close_channels(child);
	/* A crash would lose buffered output, and a fork would repeat it. */
	setvbuf(stdout, NULL, _IONBF, 0);
}

/* Copies what the pipe holds now, with "# " before each line. */
static void relay_output(struct child *child)
{
	char buf[4096];
	int left = 0;

	ioctl(child->output[0], FIONREAD, &left);
	while (left > 0) {
		ssize_t len = read(child->output[0], buf, sizeof(buf));

		if (len <= 0)
			break;
		for (ssize_t i = 0; i < len; i++) {
			if (!child->mid_line)
				fputs("# ", stdout);
			putchar(buf[i]);
			child->mid_line = buf[i] != '\n';
		}
		left -= (int)len;
	}
	fflush(stdout);
}

/* Reaps adopted orphans, but not the child: as a zombie it keeps its group's id from reuse. */
static bool has_ended(const struct child *child)
{
	for (;;) {
		siginfo_t info = { 0 };

		if (waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) || !info.si_pid)
			return false;
		if (info.si_pid == child->pid)
			return true;
		waitpid(info.si_pid, NULL, 0);
	}
}

static enum ending watch(struct child *child, double deadline)
{
	while (!has_ended(child)) {
		struct pollfd fds[] = { { child->signals, POLLIN }, { child->output[0], POLLIN } };
		struct signalfd_siginfo info;
		double left = deadline - now();

		if (left <= 0)
			return TIMED_OUT;
		poll(fds, 2, left < 60 ? (int)(left * 1000) + 1 : 60000);
		relay_output(child);
		if (fds[0].revents && read(child->signals, &info, sizeof(info)) > 0 &&
		    info.ssi_signo != SIGCHLD)
			return INTERRUPTED;
	}
	return ENDED;
}

static void end_group(pid_t leader, int *status)
{
	kill(-leader, SIGKILL);
	kill(leader, SIGKILL); /* in case it left its own group */
	waitpid(leader, status, 0);
	while (waitpid(-leader, NULL, 0) > 0)
		;
}

bool th_supervise(void (*process)(void *arg), void *arg, double timeout, int *status)
{
	struct child child = { 0 };
	enum ending ending;

	/* Orphans come to us, so that we can wait until they are gone. */
	prctl(PR_SET_CHILD_SUBREAPER, 1);
	open_channels(&child);
	fflush(NULL);
	child.pid = fork();
	if (child.pid < 0)
		th_bail_out("fork: %m");
	if (!child.pid) {
		enter_child(&child);
		process(arg);
		_exit(TH_FAIL);
	}
	setpgid(child.pid, child.pid); /* whichever of us runs first makes the group */

	ending = watch(&child, now() + timeout);
	end_group(child.pid, status);
	relay_output(&child);
	if (child.mid_line)
		putchar('\n');
	close_channels(&child);
	if (ending == INTERRUPTED)
		th_bail_out("interrupted");
	return ending == ENDED;
}
