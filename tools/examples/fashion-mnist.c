/*
 * Labels each Fashion-MNIST test image with the class whose mean training image is nearest.
 * The data set is by Zalando Research: https://github.com/zalandoresearch/fashion-mnist
 *
 *	image producer --- field 0 of key N ---\
 *						map --- key N, whole ---> consumer
 *	label producer --- field 1 of key N ---/
 *
 * This file is the consumer, which hosts the server. The producers are in producer.c.
 */
#include <err.h>
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>

#include "producer.h"

#define DEFAULT_FOLDER "/usr/share/datasets/fashion-mnist"

/*
 * Labels decode far faster than images, and a key that has only its label takes no slot. So the
 * bound is in bytes: a capacity would not hold the labels back.
 *
 * Labels may then fill a map and leave no room for an image, and yet nothing stalls. A put goes
 * past the bound when a pop waits for its key, the window of pops always covers the oldest key,
 * and the producers put their keys in order.
 */
#define MAP_BYTES (4 * MAX_PIXELS)
#define WINDOW	  1024

struct model {
	size_t nr_pixels;
	int64_t trained[NR_CLASSES], tested, correct;
	double means[MAX_PIXELS][NR_CLASSES]; /* sums, until the training set ends */
};

typedef void sample_fn(struct model *model, const struct stage_tensor *image, int64_t label);

static void learn(struct model *model, const struct stage_tensor *image, int64_t label)
{
	const uint8_t *pixels = image->data;

	model->nr_pixels = image->nbytes;
	model->trained[label]++;
	for (size_t i = 0; i < model->nr_pixels; i++)
		model->means[i][label] += pixels[i];
}

static void average(struct model *model)
{
	for (size_t i = 0; i < model->nr_pixels; i++)
		for (int c = 0; c < NR_CLASSES; c++)
			model->means[i][c] /= model->trained[c] ?: 1;
}

static void classify(struct model *model, const struct stage_tensor *image, int64_t label)
{
	const uint8_t *pixels = image->data;
	double distance[NR_CLASSES] = { 0 };
	int nearest = -1;

	for (size_t i = 0; i < model->nr_pixels; i++) {
		for (int c = 0; c < NR_CLASSES; c++) {
			double difference = pixels[i] - model->means[i][c];

			distance[c] += difference * difference;
		}
	}
	for (int c = 0; c < NR_CLASSES; c++)
		if (model->trained[c] && (nearest < 0 || distance[c] < distance[nearest]))
			nearest = c;
	model->tested++;
	model->correct += nearest == label;
}

/* Passes on whether a call into libstage failed, and if so prints why. */
static bool failed(int ret)
{
	if (ret < 0)
		warnx("%s%s", ret == -ECONNABORTED ? "aborted: " : "", stage_last_error());
	return ret < 0;
}

/* Pops keys 0, 1, 2 and so on, a window at a time, until the producers have finished the map. */
static int consume(struct stage_ring *ring, struct stage_map *map, struct model *model,
		   sample_fn *use)
{
	bool finished = false;
	int64_t key = 0;

	while (!finished || stage_ring_in_flight(ring)) {
		const struct stage_cqe *cqe;
		struct stage_sqe *sqe;

		while (!finished && (sqe = stage_ring_get_sqe(ring)))
			if (failed(stage_prep_pop(sqe, map, key++, NULL)))
				return -1;
		if (failed(stage_ring_submit_and_wait(ring, 1, 0)))
			return -1;
		for (; (cqe = stage_ring_peek_cqe(ring)); stage_ring_cqe_seen(ring)) {
			struct stage_tensor sample[NR_FIELDS];
			int ret = stage_cqe_view(ring, cqe, sample, NR_FIELDS);

			if (ret == -EPIPE)
				finished = true;
			else if (failed(ret)) /* a producer gave up, or died */
				return -1;
			else
				use(model, &sample[IMAGE], *(int64_t *)sample[LABEL].data);
		}
	}
	return 0;
}

static int create_map(struct stage_ctx *ctx, enum set set, struct stage_map **map)
{
	const struct stage_field fields[NR_FIELDS] = {
		{ field_names[IMAGE], STAGE_SHAPE(STAGE_ANY_DIM, STAGE_ANY_DIM), STAGE_UINT8 },
		{ field_names[LABEL], STAGE_SCALAR, STAGE_INT64 },
	};

	return stage_map_open(ctx, set_names[set],
			      STAGE_OPTS(stage_map_desc, .fields = fields, .nr_fields = NR_FIELDS,
					 .memory_limit = MAP_BYTES, .writers = NR_FIELDS),
			      NULL, map);
}

static int train_and_test(struct stage_ring *ring, struct stage_map **maps, struct model *model)
{
	if (consume(ring, maps[TRAIN], model, learn))
		return -1;
	average(model);
	return consume(ring, maps[TEST], model, classify);
}

/* Reaps a producer, killing it first if @ret says that the run failed. Returns the new verdict. */
static int end_producer(pid_t pid, int ret)
{
	int status = 0;

	if (pid < 0)
		return -1;
	if (ret)
		kill(pid, SIGKILL);
	waitpid(pid, &status, 0);
	if (!ret && status)
		warnx("the producer in process %d died", pid);
	return ret || status ? -1 : 0;
}

static int report(const struct model *model, struct stage_ring *ring, double seconds)
{
	struct stage_ring_stats stats = { .size = sizeof(stats) };
	int64_t total = model->tested;

	if (failed(stage_ring_stat(ring, &stats)))
		return -1;
	for (int c = 0; c < NR_CLASSES; c++)
		total += model->trained[c];
	printf("correct: %" PRId64 " of %" PRId64 "\n", model->correct, model->tested);
	printf("rate: %.0f images/s (%" PRId64 " in %.3f s)\n", total / seconds, total, seconds);
	printf("ring: %llu submitted, %llu completed, %llu sleeps, %llu wake-ups\n",
	       stats.submitted, stats.completed, stats.sleeps, stats.wakeups);
	if (fflush(stdout) == 0)
		return 0;
	warn("standard output");
	return -1;
}

static int run_with_producers(struct stage_ctx *ctx, const char *folder, struct stage_ring *ring,
			      struct stage_map **maps, struct model *model)
{
	pid_t pids[NR_FIELDS];
	int ret = producers_start(stage_endpoint(ctx), folder, pids) ?:
			  train_and_test(ring, maps, model);

	ret = end_producer(pids[IMAGE], ret);
	return end_producer(pids[LABEL], ret);
}

/* A server that listens has its producers elsewhere. */
static int run(struct stage_ctx *ctx, const char *folder)
{
	static struct model model; /* only the pages that the images need are ever touched */
	uint64_t start = stage_deadline(0);
	struct stage_map *maps[NR_SETS];
	struct stage_ring *ring;
	int ret;

	if (failed(create_map(ctx, TRAIN, &maps[TRAIN])) ||
	    failed(create_map(ctx, TEST, &maps[TEST])) ||
	    failed(stage_ring_new(ctx, WINDOW, &ring)))
		return -1;

	if (stage_listening(ctx))
		ret = train_and_test(ring, maps, &model);
	else
		ret = run_with_producers(ctx, folder, ring, maps, &model);
	return ret ?: report(&model, ring, (double)(stage_deadline(0) - start) / STAGE_SEC);
}

static int usage(FILE *out, int status)
{
	fputs("usage: fashion-mnist [FOLDER]\n"
	      "       fashion-mnist --listen tls://ADDRESS:PORT\n"
	      "       fashion-mnist --images|--labels tls://ADDRESS:PORT [FOLDER]\n"
	      "Stages Fashion-MNIST, by Zalando Research, from two processes to a third, which\n"
	      "labels each test image by the nearest class mean. FOLDER holds the four gzipped\n"
	      "IDX files, and is " DEFAULT_FOLDER " by default.\n"
	      "With the options, each of the three is started by hand, on any host, with the same\n"
	      "secret in the file that STAGE_SECRET_FILE names.\n",
	      out);
	return status;
}

int main(int argc, char **argv)
{
	const char *role = argc > 2 && argv[1][0] == '-' ? argv[1] : "";
	const char *endpoint = *role ? argv[2] : NULL;
	int first = *role ? 3 : 1, ret;
	const char *folder = argc > first ? argv[first] : DEFAULT_FOLDER;
	struct stage_ctx *ctx;

	if (strcmp(folder, "--help") == 0 || strcmp(folder, "-h") == 0)
		return usage(stdout, 0);
	if (argc > first + 1 || folder[0] == '-' || !folder[0])
		return usage(stderr, 2);
	if (strcmp(role, "--images") == 0 || strcmp(role, "--labels") == 0)
		producer_run(endpoint, folder, strcmp(role, "--images") == 0 ? IMAGE : LABEL);
	if (*role && (strcmp(role, "--listen") != 0 || argc > first))
		return usage(stderr, 2);

	/* With no endpoint, this process hosts. The flag keeps Ctrl-Z and fg from ending a wait. */
	if (failed(stage_open(
		    NULL,
		    STAGE_OPTS(stage_open_opts, .flags = STAGE_OPEN_RESTART, .listen = endpoint),
		    &ctx)))
		return 1;
	ret = run(ctx, folder);
	stage_close(ctx); /* with its maps and its ring */
	return ret ? 1 : 0;
}
