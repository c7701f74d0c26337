/*
 * A producer or a consumer for a storm, with short deadlines and a timer that interrupts it.
 *
 *	storm-worker produce ENDPOINT MAP FIRST COUNT SEED [WIDTH]
 *	storm-worker consume ENDPOINT MAP SEED
 *
 * The map has one int64 field. A value is its key, or for some keys WIDTH copies of it. The
 * producer prints "unanswered KEY" for each put that may have been applied, and puts the key again
 * until it can print "put KEY" or "exists KEY". The consumer prints "got KEY" until the map is
 * finished. Both end with "timeouts COUNT", "interrupts COUNT" and "late NANOSECONDS", the most
 * by which a call outlasted its deadline. SIGUSR1 interrupts.
 */
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stage.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>

#include "support/dice.h"

#define MAX_WIDTH 1024

static struct dice dice;
static struct stage_ctx *ctx;
static struct stage_map *map;
static struct stage_ring *ring;
static struct stage_opts opts = { sizeof(opts) };
static uint64_t worst, nr_timeouts, nr_interrupts;

static void must(bool holds, const char *what)
{
	if (holds)
		return;
	fprintf(stderr, "storm-worker: %s: %s\n", what, stage_last_error());
	exit(1);
}

static bool gave_up(int ret)
{
	return ret == -ETIMEDOUT || ret == -EINTR || ret == -ECANCELED;
}

static const struct stage_opts *soon(void)
{
	opts.deadline = stage_deadline(roll(&dice, 3 * STAGE_MSEC));
	return &opts;
}

/* Call when a call with the latest soon() has returned @ret. */
static int timed(int ret)
{
	uint64_t now = stage_deadline(0);

	nr_timeouts += ret == -ETIMEDOUT;
	nr_interrupts += ret == -EINTR;
	if (now > opts.deadline)
		worst = max_u64(worst, now - opts.deadline);
	return ret;
}

static void produce(int64_t key, int64_t width)
{
	struct stage_tensor tensor = { .dtype = STAGE_INT64 };
	int64_t values[MAX_WIDTH] = { key };
	int ret;

	tensor.data = values;
	if (width && one_in(&dice, 4)) {
		for (int64_t i = 0; i < width; i++)
			values[i] = key;
		tensor.shape = &width;
		tensor.ndim = 1;
	}
	/* If a put that gave up were applied after all, its key would come once too often. */
	do {
		ret = timed(stage_put(map, key, &tensor, 1, soon()));
		if (ret == -EINPROGRESS)
			printf("unanswered %" PRId64 "\n", key);
	} while (gave_up(ret) || ret == -EINPROGRESS);
	must(!ret || ret == -EEXIST, "put");
	printf("%s %" PRId64 "\n", ret ? "exists" : "put", key);
}

/* Gives up after a random time, even if the answer has come. */
static int pop_on_ring(struct stage_tuple **tuplep)
{
	const struct stage_cqe *cqe;
	int ret;

	must(!stage_prep_popitem(stage_ring_get_sqe(ring), map, NULL), "prep");
	ret = timed(stage_ring_wait_cqe(ring, soon()->deadline, &cqe));
	if (!ret && !one_in(&dice, 4)) {
		ret = stage_cqe_take(ring, cqe, tuplep);
	} else {
		must(stage_ring_give_up(ring, 0, 1) >= 0, "give up");
		ret = -ECANCELED;
	}
	while (stage_ring_in_flight(ring))
		if (!stage_ring_wait_cqe(ring, 0, &cqe))
			stage_ring_cqe_seen(ring);
	return ret;
}

static void acknowledge(uint64_t token)
{
	bool maybe_done = false;
	int ret;

	while (gave_up(ret = stage_ack(map, token)) || ret == -EINPROGRESS)
		maybe_done |= ret == -EINPROGRESS;
	must(!ret || (ret == -ESTALE && maybe_done), "ack");
}

static void use(const struct stage_tuple *tuple)
{
	const int64_t *values = tuple->tensors[0].data;

	for (size_t i = 0; i < tuple->tensors[0].nbytes / sizeof(*values); i++)
		must(values[i] == tuple->key, "a value is damaged");
	must(tuple->deliveries <= 1, "a lease that reached nobody was counted");
	if (one_in(&dice, 16) && !stage_return(map, tuple))
		return;
	if (tuple->token)
		acknowledge(tuple->token);
	printf("got %" PRId64 "\n", tuple->key);
}

/* False at the end of the stream. */
static bool consume(void)
{
	struct stage_tuple *tuple = NULL;
	int ret;

	if (one_in(&dice, 3))
		ret = pop_on_ring(&tuple);
	else
		ret = timed(
			(one_in(&dice, 4) ? stage_leaseitem : stage_popitem)(map, soon(), &tuple));
	must(!ret || gave_up(ret) || ret == -EPIPE, "read");
	if (tuple)
		use(tuple);
	stage_tuple_release(tuple);
	return ret != -EPIPE;
}

static void on_signal(int signal)
{
}

static void start(const char *endpoint, const char *name, const char *seed)
{
	const uint64_t grace_ms = strtoull(getenv("STAGE_STORM_GRACE_MS") ?: "10", NULL, 10);
	const struct stage_open_opts open_opts = { sizeof(open_opts), STAGE_OPEN_WAIT,
						   .grace = grace_ms * STAGE_MSEC };
	const struct sigaction action = { .sa_handler = on_signal, .sa_flags = SA_RESTART };
	const struct timeval period = { .tv_usec = 7000 };
	uint64_t number = strtoull(seed, NULL, 0);
	int ret;

	dice = (struct dice){ { number >> 32, number >> 16, number } };
	sigaction(SIGUSR1, &action, NULL);
	sigaction(SIGALRM, &action, NULL);
	while (gave_up(ret = stage_open(endpoint, &open_opts, &ctx)))
		;
	must(!ret, "open");
	while (gave_up(ret = stage_map_open(ctx, name, NULL,
					    STAGE_OPTS(stage_opts, .flags = STAGE_WAIT), &map)))
		;
	must(!ret && !stage_ring_new(ctx, 1, &ring), "open");
	setitimer(ITIMER_REAL, &(struct itimerval){ period, period }, NULL);
}

int main(int argc, char **argv)
{
	if ((argc == 7 || argc == 8) && strcmp(argv[1], "produce") == 0) {
		int64_t first = strtoll(argv[4], NULL, 0), count = strtoll(argv[5], NULL, 0);
		uint64_t width = argc == 8 ? strtoull(argv[7], NULL, 0) : 0;

		start(argv[2], argv[3], argv[6]);
		for (int64_t key = first; key < first + count; key++)
			produce(key, (int64_t)min_u64(width, MAX_WIDTH));
	} else if (argc == 5 && strcmp(argv[1], "consume") == 0) {
		start(argv[2], argv[3], argv[4]);
		while (consume())
			;
	} else {
		fprintf(stderr, "usage: see the top of storm-worker.c\n");
		return 2;
	}
	stage_close(ctx);
	printf("timeouts %" PRIu64 "\ninterrupts %" PRIu64 "\n", nr_timeouts, nr_interrupts);
	printf("late %" PRIu64 "\n", worst);
	return 0;
}
