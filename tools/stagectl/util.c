#include "util.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "text.h"

void *must(void *allocated)
{
	if (allocated)
		return allocated;
	fputs("stagectl: out of memory\n", stderr);
	exit(STATUS_FAILED);
}

static __printf(1, 0) char *vformat(const char *fmt, va_list args)
{
	char *text;

	return must(vasprintf(&text, fmt, args) < 0 ? NULL : text);
}

char *format(const char *fmt, ...)
{
	va_list args;
	char *text;

	va_start(args, fmt);
	text = vformat(fmt, args);
	va_end(args);
	return text;
}

void *grow(void *array, size_t nr, size_t item_size)
{
	/* The array doubles whenever its length reaches a power of two. */
	return nr & (nr - 1) ? array : must(reallocarray(array, nr ? 2 * nr : 1, item_size));
}

char *vformat_escaped(const char *fmt, va_list args)
{
	char *raw = vformat(fmt, args), *text = text_escape(raw, TEXT_TERMINAL);

	free(raw);
	return text;
}

void notice(const char *fmt, ...)
{
	va_list args;
	char *line;

	va_start(args, fmt);
	line = vformat_escaped(fmt, args);
	va_end(args);
	fprintf(stderr, "stagectl: %s\n", line);
	free(line);
}

int check(int64_t ret)
{
	if (ret >= 0)
		return STATUS_DONE;
	notice("%s", stage_last_error());
	if (ret == -ETIMEDOUT || ret == -EINPROGRESS || ret == -EAGAIN)
		return STATUS_TIMED_OUT;
	return ret == -EPIPE ? STATUS_FINISHED : STATUS_FAILED;
}

int built_without(const char *feature, const char *library, const char *package)
{
	return failure("%s needs %s, which this stagectl was built without: "
		       "install %s and build it again",
		       feature, library, package);
}

struct timespec to_timespec(uint64_t nanoseconds)
{
	return (struct timespec){ (time_t)(nanoseconds / STAGE_SEC),
				  (long)(nanoseconds % STAGE_SEC) };
}

void sleep_for(uint64_t nanoseconds)
{
	struct timespec left = to_timespec(nanoseconds);

	while (nanosleep(&left, &left) && errno == EINTR)
		;
}

int flush_stdout(void)
{
	if (fflush(stdout))
		return failure("standard output: %s", strerror(errno));
	return ferror(stdout) ? failure("standard output: a write failed") : STATUS_DONE;
}

void block_ending_signals(sigset_t *signals)
{
	struct sigaction hangup;

	sigemptyset(signals);
	sigaddset(signals, SIGINT);
	sigaddset(signals, SIGTERM);
	/* Leave SIGHUP out under nohup: sigwait() would get it even though it is ignored. */
	if (!sigaction(SIGHUP, NULL, &hangup) && hangup.sa_handler != SIG_IGN)
		sigaddset(signals, SIGHUP);
	sigprocmask(SIG_BLOCK, signals, NULL);
	signal(SIGPIPE, SIG_IGN);
}
