/* Measures puts from another host, or bare UCX or OpenSSL to compare them with. */
#include "hosts.h"

#include <err.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "hosts-pair.h"

#define WORDS	(PAYLOAD / sizeof(uint64_t))
#define WARM_UP 64 /* payloads */
/* Every payload's stamps are checked. Reading all of every one would measure the memory instead. */
#define STAMP_EVERY	 (WORDS / 16)
#define READ_WHOLE_EVERY 64

static uint64_t filler(size_t word)
{
	return word * UINT64_C(0x9e3779b97f4a7c15);
}

void payload_fill(void *payload)
{
	for (size_t word = 0; word < WORDS; word++)
		((uint64_t *)payload)[word] = filler(word);
}

void payload_stamp(void *payload, uint64_t number)
{
	for (size_t word = STAMP_EVERY - 1; word < WORDS; word += STAMP_EVERY)
		((uint64_t *)payload)[word] = number;
}

void meter_add(struct meter *meter, const void *payload, size_t size)
{
	size_t step = meter->nr % READ_WHOLE_EVERY ? STAMP_EVERY : 1;
	const uint64_t *words = payload;

	if (size != PAYLOAD)
		errx(1, "payload %" PRIu64 " has %zu bytes", meter->nr, size);
	for (size_t word = step - 1; word < WORDS; word += step)
		if (words[word] != ((word + 1) % STAMP_EVERY ? filler(word) : meter->nr))
			errx(1, "payload %" PRIu64 " is wrong at word %zu", meter->nr, word);
	meter->end = stage_deadline(0);
	if (++meter->nr <= WARM_UP) {
		meter->first = meter->nr;
		meter->start = meter->end;
	}
}

double meter_rate(const struct meter *meter)
{
	if (meter->nr == meter->first)
		errx(1, "the stream was too short to measure");
	return (double)(meter->nr - meter->first) * PAYLOAD * STAGE_SEC /
	       (double)(meter->end - meter->start);
}

/* The receiver may be polling for what a dead sender will never send. */
static void on_child(int signal, siginfo_t *info, void *context)
{
	if (info->si_code != CLD_EXITED || info->si_status)
		_exit(1);
}

static double measure(const struct side *side, double seconds)
{
	const struct sigaction watch = { .sa_sigaction = on_child,
					 .sa_flags = SA_SIGINFO | SA_RESTART | SA_NOCLDSTOP };
	int far = pair_create(), socks[2];
	double rate;
	pid_t pid;

	if (far < 0)
		err(1, "cannot make network namespaces");
	if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, socks))
		err(1, "socketpair");
	sigaction(SIGCHLD, &watch, NULL);
	pid = fork();
	if (pid < 0)
		err(1, "fork");
	if (!pid) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		pair_enter_far(far);
		side->send(socks[1], (uint64_t)(seconds * STAGE_SEC));
		_exit(0);
	}
	rate = side->receive(socks[0]);
	waitpid(pid, NULL, 0);
	return rate;
}

static const struct side *find_side(const char *name)
{
	const struct side *sides[] = { &our_side,	&our_tls_side,	  &openssl_side, &ucx_side,
				       &tuned_ucx_side, &fitted_ucx_side, NULL },
			  **side = sides;

	while (*side && strcmp((*side)->name, name) != 0)
		side++;
	return *side;
}

int main(int argc, char **argv)
{
	const struct side *side = argc == 3 ? find_side(argv[1]) : NULL;
	char *end = NULL;
	double seconds = argc == 3 ? strtod(argv[2], &end) : 0;

	if (!side || *end || !(seconds > 0 && seconds < 3600)) {
		fputs("usage: hosts ours|ours-tls|openssl|ucx|ucx-tuned|ucx-fitted SECONDS\n"
		      "Streams 1 MiB payloads between two network namespaces over TCP, as puts or as\n"
		      "bare tagged messages or a bare TLS stream, and prints the rate as JSON.\n",
		      stderr);
		return 2;
	}
	if (side->prepare)
		side->prepare();
	printf("{\"bytes_per_s\": %.0f}\n", measure(side, seconds));
	return fflush(stdout) ? 1 : 0;
}
