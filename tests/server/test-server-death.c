/* The server ends, killed or closed, under clients that are waiting in every way there is. */
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/inotify.h>

#include "support/parcel.h"
#include "support/site.h"

#define POOL_LIMIT (4 << 20)
#define NR_RACERS  8

FIXTURE(server)
{
	struct site site;
};

FIXTURE_VARIANT(server)
{
	bool file;
};

FIXTURE_VARIANT_ADD(server, name){ .file = false };
FIXTURE_VARIANT_ADD(server, file){ .file = true };

FIXTURE_SETUP(server)
{
	site_make(_metadata, &self->site, variant->file);
}

FIXTURE_TEARDOWN_PARENT(server)
{
	site_remove(_metadata, &self->site);
}

enum family {
	CHILDLESS,
	FORKS,
	CLONES,
};

struct host {
	pid_t pid;
	atomic_int ready, child_ready, close, closed;
};

static struct host *start_host(TH_CASE, const struct site *site, enum family family)
{
	struct host *host = SHARED(struct host);
	pid_t pid = child_fork(_metadata);
	struct stage_ctx *ctx;

	if (pid) {
		host->pid = pid;
		WAIT_UNTIL(host->ready);
		return host;
	}
	ASSERT_OK(stage_open(site->endpoint, LISTEN(.pool_limit = POOL_LIMIT), &ctx));
	host->ready = 1;
	/* Its child comes late, so as to inherit the clients' connections too. */
	WAIT_UNTIL(host->close);
	if (family == CHILDLESS) {
		stage_close(ctx);
		child_linger(&host->closed);
	}
	if (family == CLONES) {
		clone_lingerer(_metadata);
		child_linger(&host->child_ready);
	}
	child_linger(child_fork(_metadata) ? NULL : &host->child_ready);
}

static void kill_host(TH_CASE, struct host *host, enum family family)
{
	if (family != CHILDLESS) {
		host->close = 1;
		WAIT_UNTIL(host->child_ready);
	}
	child_kill(_metadata, host->pid);
}

struct waits {
	struct __test_metadata *metadata;
	struct stage_ctx *ctx;
	struct stage_map *full;
	atomic_int next;
};

enum {
	WAIT_FOR_KEY,
	WAIT_FOR_ROOM,
	WAIT_FOR_MEMORY,
	WAIT_FOR_MAP,
	WAIT_ON_RING,
	WAIT_IN_POLL,
	NR_WAITS
};

static int wait_on_ring(TH_CASE, struct waits *waits, bool in_poll)
{
	struct stage_ring *ring = ring_new(_metadata, waits->ctx, 1);
	struct pollfd pollfd = { stage_ring_fd(ring), POLLIN };
	int ret;

	ASSERT_OK(stage_prep_lease(ring_sqe(_metadata, ring, 1), waits->full, 9, NULL));
	if (!in_poll)
		return stage_ring_submit_and_wait(ring, 1, 0);
	while (!(ret = stage_ring_arm(ring)))
		ASSERT_EQ(1, poll(&pollfd, 1, -1));
	return ret;
}

static void *wait_in_vain(void *arg)
{
	struct waits *waits = arg;
	TH_CASE = waits->metadata;
	int kind = waits->next++, ret;
	struct stage_tuple *tuple;
	struct stage_map *map;
	struct stage_buf *buf;

	if (kind == WAIT_FOR_KEY)
		ret = stage_pop(waits->full, 8, NULL, &tuple);
	else if (kind == WAIT_FOR_ROOM)
		ret = stage_put(waits->full, 2, &NUMBER(2), 1, NULL);
	else if (kind == WAIT_FOR_MEMORY)
		ret = stage_buf_alloc(waits->ctx, POOL_LIMIT, OPTS(.flags = STAGE_WAIT), &buf);
	else if (kind == WAIT_FOR_MAP)
		ret = stage_map_open(waits->ctx, "never", NULL, OPTS(.flags = STAGE_WAIT), &map);
	else
		ret = wait_on_ring(_metadata, waits, kind == WAIT_IN_POLL);
	EXPECT_ERROR(-ECONNRESET, stage_endpoint(waits->ctx), ret);
	return NULL;
}

static unsigned int count_parked(TH_CASE, struct stage_ctx *ctx)
{
	struct stage_ring_stats stats = { sizeof(stats) };
	unsigned int nr = 0;

	for (uint64_t cursor = 0; stage_next_ring(ctx, &cursor, &stats) > 0;)
		nr += stats.parked;
	return nr;
}

static void end_under_waits(TH_CASE, const struct site *site, enum family family, bool orderly)
{
	struct host *host = start_host(_metadata, site, family);
	struct stage_ctx *ctx = site_connect(_metadata, site);
	struct waits waits = { _metadata, ctx, NUMBERS(ctx, "full", .capacity = 1) };
	struct stage_buf *sent = painted_buf(_metadata, ctx, 1 << 20, 0x5a);
	struct stage_buf *kept = painted_buf(_metadata, ctx, 1 << 20, 0xa5);
	pthread_t threads[NR_WAITS];
	struct stage_tuple *tuple;
	struct stage_ring *ring;

	ASSERT_OK(stage_put(waits.full, 1, &BUF_TENSOR(sent), 1, NULL));
	stage_buf_release(sent);
	ASSERT_OK(stage_get(waits.full, 1, NULL, &tuple));
	for (int i = 0; i < NR_WAITS; i++)
		ASSERT_EQ(0, pthread_create(&threads[i], NULL, wait_in_vain, &waits));
	WAIT_UNTIL(count_parked(_metadata, ctx) == NR_WAITS);

	if (orderly) {
		host->close = 1;
		WAIT_UNTIL(host->closed);
	} else {
		kill_host(_metadata, host, family);
	}
	/* A clone keeps the endpoint for as long as it lives. */
	if (family != CLONES)
		stage_close(site_host(_metadata, site));
	for (int i = 0; i < NR_WAITS; i++)
		pthread_join(threads[i], NULL);
	EXPECT_EQ(-ECONNRESET, stage_size(waits.full));
	EXPECT_EQ(-ECONNRESET, stage_ring_new(ctx, 1, &ring));

	stage_close(ctx);
	EXPECT_TRUE(is_painted(tuple->tensors[0].data, 1 << 20, 0x5a));
	EXPECT_TRUE(is_painted(stage_buf_data(kept), 1 << 20, 0xa5));
	stage_tuple_release(tuple);
	stage_buf_release(kept);
	EXPECT_EQ(0, count_mappings(_metadata, getpid(), "memfd:libstage"));
}

TEST_F(server, kill_ends_every_wait)
{
	end_under_waits(_metadata, &self->site, CHILDLESS, false);
}

TEST_F(server, kill_ends_every_wait_though_a_forked_child_lives)
{
	end_under_waits(_metadata, &self->site, FORKS, false);
}

TEST_F(server, kill_ends_every_wait_though_a_clone_holds_its_descriptors)
{
	end_under_waits(_metadata, &self->site, CLONES, false);
}

TEST_F(server, close_ends_every_wait)
{
	end_under_waits(_metadata, &self->site, CHILDLESS, true);
	EXPECT_EQ(0, count_entries(_metadata, self->site.folder));
}

TEST_F(server, stopping_it_loses_nothing_and_callers_keep_their_own_deadlines)
{
	struct host *host = start_host(_metadata, &self->site, CHILDLESS);
	struct stage_ctx *ctx = site_connect(_metadata, &self->site), *late;
	struct stage_ring *ring = ring_new(_metadata, ctx, 1);
	struct stage_map *map = NUMBERS(ctx, "m");
	uint64_t soon = stage_deadline(5 * STAGE_MSEC);

	child_stop(_metadata, host->pid);
	ASSERT_OK(stage_prep_put(ring_sqe(_metadata, ring, 1), map, 1, &NUMBER(10), 1, NULL));
	EXPECT_EQ(-ETIMEDOUT, stage_ring_submit_and_wait(ring, 1, soon));
	EXPECT_ERROR(-ETIMEDOUT, "does not answer",
		     stage_open(self->site.endpoint, STAGE_OPTS(stage_open_opts, .deadline = soon),
				&late));
	ASSERT_EQ(0, kill(host->pid, SIGCONT));
	EXPECT_CQE(ring, 1, 0);
	EXPECT_EQ(10, number_pop(_metadata, map, 1, NOWAIT));
	stage_close(ctx);
}

/* The kernel tells of a file's deletion only once nobody has it open or mapped. */
static int watch_shared_memory(TH_CASE, pid_t pid, int inotify)
{
	char path[64], target[64];
	int nr = 0;

	for (int fd = 0; fd < 256; fd++) {
		snprintf(path, sizeof(path), "/proc/%d/fd/%d", pid, fd);
		memset(target, 0, sizeof(target));
		if (readlink(path, target, sizeof(target) - 1) < 0 ||
		    !strstr(target, "libstage-pool"))
			continue;
		ASSERT_LE(0, inotify_add_watch(inotify, path, IN_DELETE_SELF));
		nr++;
	}
	return nr;
}

TEST_F(server, killing_everything_leaves_nothing)
{
	unsigned int fds = count_fds(_metadata, getpid());
	atomic_int *ready = SHARED(atomic_int);
	int inotify = inotify_init1(IN_CLOEXEC);
	struct stage_ctx *ctx;

	ASSERT_LE(0, inotify);
	for (int round = 0; round < 20; round++) {
		struct host *host = start_host(_metadata, &self->site, CHILDLESS);
		struct pollfd freed = { inotify, POLLIN };
		struct inotify_event event;
		pid_t client;

		*ready = 0;
		client = child_fork(_metadata);
		if (!client) {
			ctx = site_connect(_metadata, &self->site);
			painted_buf(_metadata, ctx, 1 << 20, 1);
			ASSERT_OK(stage_put(NUMBERS(ctx, "m"), 1, &ZEROS(8192), 1, NULL));
			child_linger(ready);
		}
		WAIT_UNTIL(*ready);
		/* All that they share is anonymous, so none of it has a name to leave behind. */
		EXPECT_EQ(0, count_mappings(_metadata, host->pid, " /dev/shm/"));
		EXPECT_EQ(0, count_mappings(_metadata, host->pid, " /SYSV"));
		ASSERT_EQ(1, watch_shared_memory(_metadata, host->pid, inotify));
		child_kill(_metadata, round % 2 ? client : host->pid);
		EXPECT_EQ(0, poll(&freed, 1, 0));
		child_kill(_metadata, round % 2 ? host->pid : client);
		do
			ASSERT_LT(0, read(inotify, &event, sizeof(event)));
		while (!(event.mask & IN_IGNORED));
		EXPECT_EQ(-ECONNREFUSED, stage_open(self->site.endpoint, NULL, &ctx));
		/* Nobody is left to remove a socket file. The next server does. */
		EXPECT_EQ(variant->file, count_entries(_metadata, self->site.folder));
	}
	close(inotify);
	stage_close(site_host(_metadata, &self->site));
	EXPECT_EQ(0, count_entries(_metadata, self->site.folder));
	EXPECT_EQ(fds, count_fds(_metadata, getpid()));
}

struct race {
	atomic_int finished, winners, winner;
};

static void run_in_race(TH_CASE, const struct site *site, const int *gate, struct race *race)
{
	struct stage_ctx *ctx;
	int ret;

	close(gate[1]);
	ASSERT_EQ(0, read(gate[0], &(char){ 0 }, 1));
	ret = stage_open(site->endpoint, LISTEN(), &ctx);
	if (ret) {
		EXPECT_ERROR(-EADDRINUSE, "is taken", ret);
	} else {
		race->winners++;
		race->winner = getpid();
	}
	race->finished++;
	child_linger(NULL);
}

/* From the second round on, a socket file is stale when they find it. */
TEST_F(server, exactly_one_of_eight_hosts_wins)
{
	for (int round = 0; round < 10; round++) {
		struct race *race = SHARED(struct race);
		pid_t racers[NR_RACERS];
		struct stage_ctx *ctx;
		int gate[2];

		ASSERT_EQ(0, pipe(gate));
		for (int i = 0; i < NR_RACERS; i++) {
			racers[i] = child_fork(_metadata);
			if (!racers[i])
				run_in_race(_metadata, &self->site, gate, race);
		}
		close(gate[0]);
		close(gate[1]);
		WAIT_UNTIL(race->finished == NR_RACERS);
		ASSERT_EQ(1, race->winners);
		ctx = site_connect(_metadata, &self->site);
		EXPECT_EQ(race->winner, server_stats(_metadata, ctx).pid);
		stage_close(ctx);
		for (int i = 0; i < NR_RACERS; i++)
			child_kill(_metadata, racers[i]);
	}
}

TEST_HARNESS_MAIN
