/* tools/examples/stage-file, with this process as its server and its consumer. */
#include <fcntl.h>
#include <liburing.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/rig.h"

#define CHUNK (1 << 20)

FIXTURE(example)
{
	struct rig rig;
	char file[PATH_MAX], said[512];
	pid_t pid;
	int output;
};

FIXTURE_SETUP(example)
{
	struct io_uring uring;

	if (io_uring_queue_init(1, &uring, 0))
		SKIP(return, "io_uring is refused here");
	io_uring_queue_exit(&uring);
	/* In the build tree, which is more likely than /tmp to take O_DIRECT. */
	ASSERT_EQ(0, chdir(getenv("top_builddir") ?: "."));
	snprintf(self->file, sizeof(self->file), "tests/chardev/test-data-%d", getpid());
	rig_open(_metadata, &self->rig, false, NULL);
}

FIXTURE_TEARDOWN(example)
{
	unlink(self->file);
	rig_close(_metadata, &self->rig);
}

static void start(TH_CASE, FIXTURE_DATA(example) *self, const char *file)
{
	int out[2];

	ASSERT_EQ(0, pipe2(out, O_CLOEXEC));
	self->pid = child_fork(_metadata);
	if (!self->pid) {
		dup2(out[1], STDOUT_FILENO);
		dup2(out[1], STDERR_FILENO);
		execl("tools/examples/stage-file", "stage-file", self->rig.endpoint, "chunks", file,
		      NULL);
		_exit(127);
	}
	close(out[1]);
	self->output = out[0];
}

/* Returns the exit status, and keeps what the example printed. */
static int finish(TH_CASE, FIXTURE_DATA(example) *self)
{
	int status;

	ASSERT_EQ(self->pid, waitpid(self->pid, &status, 0));
	memset(self->said, 0, sizeof(self->said));
	EXPECT_LT(0, read(self->output, self->said, sizeof(self->said) - 1));
	close(self->output);
	return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

static struct stage_map *await_map(TH_CASE, FIXTURE_DATA(example) *self)
{
	struct stage_map *map = NULL;

	ASSERT_OK(stage_map_open(self->rig.ctx, "chunks", NULL, OPTS(.flags = STAGE_WAIT), &map));
	return map;
}

static void expect_staged(TH_CASE, FIXTURE_DATA(example) *self, const char *path)
{
	static char expected[CHUNK];
	FILE *file = fopen(path, "re");
	struct stage_tuple *tuple;
	struct stage_map *map;
	int64_t key = 0;

	ASSERT_TRUE(file);
	start(_metadata, self, path);
	map = await_map(_metadata, self);
	for (size_t len; (len = fread(expected, 1, CHUNK, file)); key++) {
		ASSERT_OK(stage_pop(map, key, NULL, &tuple));
		ASSERT_EQ(len, tuple->tensors[0].nbytes);
		EXPECT_EQ(0, memcmp(expected, tuple->tensors[0].data, len));
		stage_tuple_release(tuple);
	}
	fclose(file);
	EXPECT_EQ(-EPIPE, stage_popitem(map, NULL, &tuple));
	EXPECT_EQ(0, finish(_metadata, self));
	ASSERT_OK(stage_map_remove(self->rig.ctx, "chunks"));
}

static void make_file(TH_CASE, const char *path, size_t size)
{
	uint64_t *words = malloc(size + sizeof(*words));
	int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);

	ASSERT_TRUE(words);
	for (size_t i = 0; i <= size / sizeof(*words); i++)
		words[i] = (i + 1) * 0x9e3779b97f4a7c15;
	EXPECT_EQ(size, write(fd, words, size));
	close(fd);
	free(words);
}

TEST_F(example, stages_a_file_of_any_size)
{
	static const size_t sizes[] = { 0, 1, 4096, CHUNK, CHUNK + 513, 14 * CHUNK - 1 };

	for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++) {
		int direct;

		make_file(_metadata, self->file, sizes[i]);
		expect_staged(_metadata, self, self->file);
		direct = open(self->file, O_RDONLY | O_DIRECT | O_CLOEXEC);
		EXPECT_EQ(direct < 0, !!strstr(self->said, "refuses O_DIRECT"));
		close(direct);
	}
}

TEST_F(example, says_so_where_direct_reads_are_refused)
{
	expect_staged(_metadata, self, "/proc/version");
	EXPECT_TRUE(strstr(self->said, "refuses O_DIRECT"));
}

TEST_F(example, names_a_missing_file)
{
	start(_metadata, self, self->file);
	EXPECT_EQ(1, finish(_metadata, self));
	EXPECT_TRUE(strstr(self->said, self->file));
}

TEST_F(example, stops_when_its_consumer_gives_up)
{
	struct stage_map *map;

	make_file(_metadata, self->file, 10 * CHUNK);
	start(_metadata, self, self->file);
	map = await_map(_metadata, self);
	WAIT_UNTIL(map_stats(_metadata, map).parked_puts);
	ASSERT_OK(stage_abort(map, "enough"));
	EXPECT_EQ(1, finish(_metadata, self));
	EXPECT_TRUE(strstr(self->said, "enough"));
}

TEST_HARNESS_MAIN
