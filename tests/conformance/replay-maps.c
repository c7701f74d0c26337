/* Replays a file of map traces against a server in this process, in another, or at an endpoint. */
#include <err.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "player.h"

static struct stage_ctx *open_context(const char *endpoint)
{
	struct stage_ctx *ctx = NULL;

	if (stage_open(endpoint, STAGE_OPTS(stage_open_opts, .flags = STAGE_OPEN_RESTART), &ctx))
		warnx("%s", stage_last_error());
	return ctx;
}

/* Hosts the server if @endpoint is NULL. */
static bool replay(const struct trace *trace, const char *endpoint, const char *server)
{
	struct stage_ctx *ctx = open_context(endpoint);
	bool good = ctx && play_trace(trace, ctx, server);

	stage_close(ctx);
	if (good)
		printf("%s: %zu cases passed (%zu records)\n", server, trace->nr_cases,
		       trace->nr_records);
	return good;
}

/* Sends its endpoint, and serves until the other side of @sock is closed. */
static bool serve(int sock)
{
	struct stage_ctx *ctx = open_context(NULL);
	char byte;
	bool good = ctx && write(sock, stage_endpoint(ctx), strlen(stage_endpoint(ctx))) > 0 &&
		    read(sock, &byte, 1) == 0;

	stage_close(ctx);
	return good;
}

static bool replay_remote(const struct trace *trace)
{
	char endpoint[STAGE_MAX_ENDPOINT + 1] = "";
	int socks[2], status = 0;
	bool good;
	pid_t pid;

	if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, socks))
		err(1, "socketpair");
	fflush(stdout);
	pid = fork();
	if (pid < 0)
		err(1, "fork");
	if (pid == 0) {
		close(socks[0]);
		_exit(!serve(socks[1]));
	}
	close(socks[1]);
	good = read(socks[0], endpoint, STAGE_MAX_ENDPOINT) > 0 &&
	       replay(trace, endpoint, "remote");
	close(socks[0]);
	waitpid(pid, &status, 0);
	if (status)
		warnx("the server's process ended with status %#x", status);
	return good && !status;
}

static int usage(FILE *out, int status)
{
	fputs("usage: replay-maps [OPTION]... FILE\n"
	      "Replays the traces in FILE, whose format is that of map-traces.txt, against:\n"
	      "  --embedded       a server in this process\n"
	      "  --remote         a server in another process\n"
	      "  --endpoint NAME  a server that is already running\n"
	      "The default is the first two. It stops at the first wrong answer, with status 1.\n",
	      out);
	return status;
}

int main(int argc, char **argv)
{
	static const struct option options[] = {
		{ "embedded", no_argument, NULL, 'e' },
		{ "remote", no_argument, NULL, 'r' },
		{ "endpoint", required_argument, NULL, 'n' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	bool embedded = false, remote = false, good;
	const char *endpoint = NULL;
	struct trace trace;
	int option;

	while ((option = getopt_long(argc, argv, "h", options, NULL)) != -1) {
		if (option == 'e')
			embedded = true;
		else if (option == 'r')
			remote = true;
		else if (option == 'n')
			endpoint = optarg;
		else
			return option == 'h' ? usage(stdout, 0) : usage(stderr, 2);
	}
	if (optind != argc - 1)
		return usage(stderr, 2);
	if (!embedded && !remote && !endpoint)
		embedded = remote = true;

	good = trace_load(&trace, argv[optind]) &&
	       (!embedded || replay(&trace, NULL, "embedded")) &&
	       (!remote || replay_remote(&trace)) &&
	       (!endpoint || replay(&trace, endpoint, endpoint));
	free(trace.records);
	return !good;
}
