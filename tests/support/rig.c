#include "support/rig.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/util.h"

int64_t rig_zeros[8192];

void rig_pause(void)
{
	usleep(200);
}

static bool thread_is_busy(DIR *tasks, const char *tid)
{
	char path[NAME_MAX + sizeof("/stat")], stat[128] = "";
	const char *state;
	int fd;

	snprintf(path, sizeof(path), "%s/stat", tid);
	fd = openat(dirfd(tasks), path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return false;
	state = read(fd, stat, sizeof(stat) - 1) > 0 ? strrchr(stat, ')') : NULL;
	close(fd);
	return state && (state[2] == 'R' || state[2] == 'D');
}

static bool other_threads_are_busy(void)
{
	DIR *tasks = opendir("/proc/self/task");
	const struct dirent *task;
	int busy = 0;

	if (!tasks)
		return false;
	while ((task = readdir(tasks)))
		busy += task->d_name[0] != '.' && thread_is_busy(tasks, task->d_name);
	closedir(tasks);
	return busy > 1;
}

/*
 * AddressSanitizer's allocator is not safe across fork(): if another thread is inside it, the child
 * hangs. Threads that have just started are, so this lets them settle, unless one never rests.
 */
static void let_threads_settle(void)
{
	uint64_t end = stage_deadline(100 * STAGE_MSEC);

	while (other_threads_are_busy() && stage_deadline(0) < end)
		rig_pause();
}

pid_t child_fork(TH_CASE)
{
	pid_t pid;

	if (HAVE_ADDRESS_SANITIZER)
		let_threads_settle();
	pid = fork();
	ASSERT_LE(0, pid);
	return pid;
}

/* What a child inherited of its parent's contexts is not its to free, so no leak check runs. */
void child_exit(void)
{
	_exit(0);
}

void child_wait(TH_CASE, pid_t pid)
{
	int status;

	ASSERT_EQ(pid, waitpid(pid, &status, 0));
	EXPECT_EQ(0, status);
}

void child_kill(TH_CASE, pid_t pid)
{
	int status;

	ASSERT_EQ(0, kill(pid, SIGKILL));
	ASSERT_EQ(pid, waitpid(pid, &status, 0));
	EXPECT_EQ(SIGKILL, WIFSIGNALED(status) ? WTERMSIG(status) : 0);
}

static void serve_in_child(TH_CASE, struct rig *rig, const struct stage_open_opts *opts)
{
	struct stage_ctx *ctx;
	int stop[2], opened[2];
	char byte;

	ASSERT_EQ(0, pipe2(stop, O_CLOEXEC));
	ASSERT_EQ(0, pipe2(opened, O_CLOEXEC));
	rig->server = child_fork(_metadata);
	if (rig->server) {
		close(stop[0]);
		rig->stop_fd = stop[1];
		/* A server accepts clients before its own context has a ring, which tests count. */
		close(opened[1]);
		ASSERT_EQ(0, TEMP_FAILURE_RETRY(read(opened[0], &byte, 1)));
		close(opened[0]);
		return;
	}
	close(stop[1]);
	close(opened[0]);
	ASSERT_OK(stage_open(rig->endpoint, opts, &ctx));
	close(opened[1]);
	while (read(stop[0], &byte, 1) < 0 && errno == EINTR)
		;
	stage_close(ctx);
	exit(0);
}

void rig_open(TH_CASE, struct rig *rig, bool remote, const struct stage_open_opts *opts)
{
	struct stage_open_opts server = opts ? *opts : (struct stage_open_opts){ sizeof(server) };

	*rig = (struct rig){ .flags = server.flags };
	snprintf(rig->endpoint, sizeof(rig->endpoint), "test-%d-%llx", getpid(),
		 (unsigned long long)stage_deadline(0));
	/* So that the same cases can run over the network. */
	if (remote && getenv("STAGE_TEST_ENDPOINT"))
		snprintf(rig->endpoint, sizeof(rig->endpoint), "%s", getenv("STAGE_TEST_ENDPOINT"));
	server.flags |= STAGE_OPEN_LISTEN;
	if (remote) {
		serve_in_child(_metadata, rig, &server);
		rig->ctx = rig_connect(_metadata, rig);
	} else {
		ASSERT_OK(stage_open(rig->endpoint, &server, &rig->ctx));
	}
}

struct stage_ctx *rig_connect(TH_CASE, const struct rig *rig)
{
	uint32_t flags = getenv("STAGE_TEST_RECONNECT") ? STAGE_OPEN_RECONNECT : 0;
	struct stage_ctx *ctx = NULL;

	/* With this much grace, a busy machine does not pass for a stopped server. */
	ASSERT_OK(stage_open(rig->endpoint,
			     STAGE_OPTS(stage_open_opts,
					.flags = flags | rig->flags | STAGE_OPEN_WAIT,
					.grace = 600 * STAGE_SEC),
			     &ctx));
	return ctx;
}

void rig_kill_server(TH_CASE, struct rig *rig)
{
	child_kill(_metadata, rig->server);
	close(rig->stop_fd);
	rig->server = 0;
}

void rig_close(TH_CASE, struct rig *rig)
{
	stage_close(rig->ctx);
	rig->ctx = NULL;
	if (!rig->server)
		return;
	EXPECT_EQ(1, write(rig->stop_fd, "", 1));
	close(rig->stop_fd);
	child_wait(_metadata, rig->server);
	rig->server = 0;
}

struct stage_map *numbers_open(TH_CASE, struct stage_ctx *ctx, const char *name,
			       struct stage_map_desc desc)
{
	struct stage_field fields[STAGE_MAX_FIELDS];
	struct stage_map *map = NULL;

	for (int i = 0; i < STAGE_MAX_FIELDS; i++)
		fields[i] = (struct stage_field){ .dtype = STAGE_INT64 };
	desc.size = sizeof(desc);
	desc.fields = fields;
	desc.nr_fields = desc.nr_fields ?: 1;
	ASSERT_OK(stage_map_open(ctx, name, &desc, NULL, &map));
	return map;
}

int64_t number_at(const struct stage_tuple *tuple, unsigned int index)
{
	return *(const int64_t *)tuple->tensors[index].data;
}

int64_t number_pop(TH_CASE, struct stage_map *map, int64_t key, const struct stage_opts *opts)
{
	struct stage_tuple *tuple;
	int64_t number;

	ASSERT_OK(stage_pop(map, key, opts, &tuple));
	EXPECT_EQ(key, tuple->key);
	number = number_at(tuple, 0);
	stage_tuple_release(tuple);
	return number;
}

struct stage_map_stats map_stats(TH_CASE, struct stage_map *map)
{
	struct stage_map_stats stats = { sizeof(stats) };

	ASSERT_OK(stage_map_stat(map, &stats));
	return stats;
}

struct stage_pool_stats pool_stats(TH_CASE, struct stage_ctx *ctx)
{
	struct stage_pool_stats stats = { sizeof(stats) };

	ASSERT_EQ(1, stage_next_pool(ctx, &(uint64_t){ 0 }, &stats));
	return stats;
}

struct stage_server_stats server_stats(TH_CASE, struct stage_ctx *ctx)
{
	struct stage_server_stats stats = { sizeof(stats) };

	ASSERT_OK(stage_server_stat(ctx, &stats));
	return stats;
}

struct stage_ring *ring_new(TH_CASE, struct stage_ctx *ctx, unsigned int entries)
{
	struct stage_ring *ring = NULL;

	ASSERT_OK(stage_ring_new(ctx, entries, &ring));
	return ring;
}

struct stage_sqe *ring_sqe(TH_CASE, struct stage_ring *ring, uint64_t user_data)
{
	struct stage_sqe *sqe = stage_ring_get_sqe(ring);

	ASSERT_TRUE(sqe);
	sqe->user_data = user_data;
	return sqe;
}

struct stage_cqe ring_reap(TH_CASE, struct stage_ring *ring)
{
	const struct stage_cqe *cqe;
	struct stage_cqe copy;

	ASSERT_OK(stage_ring_submit(ring));
	ASSERT_OK(stage_ring_wait_cqe(ring, 0, &cqe));
	copy = *cqe;
	stage_ring_cqe_seen(ring);
	return copy;
}

void ring_expect_parked(TH_CASE, struct stage_ring *ring)
{
	struct stage_cqe cqe;

	ASSERT_OK(stage_prep_nop(ring_sqe(_metadata, ring, 0)));
	cqe = ring_reap(_metadata, ring);
	ASSERT_EQ(STAGE_OP_NOP, cqe.opcode)
	{
		TH_LOG("request %llu ended with %d", cqe.user_data, cqe.res);
	}
}
