/* Saving maps that are in use, and restarting a server that keeps its state. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "io/barrier.h"
#include "support/process.h"

/* Enough for many slices. */
#define NR_KEYS 6000

static char folder[] = "/tmp/stage-snapshot-XXXXXX", path[64];

static void live_open(TH_CASE, struct rig *rig, bool remote, const struct stage_open_opts *opts)
{
	ASSERT_TRUE(mkdtemp(folder));
	snprintf(path, sizeof(path), "%s/maps.stage", folder);
	rig_open(_metadata, rig, remote, opts);
}

static void live_close(TH_CASE, struct rig *rig)
{
	rig_close(_metadata, rig);
	unlink(path);
	EXPECT_EQ(0, rmdir(folder));
}

RIG_FIXTURE_WITH(live, live_open, live_close, .flags = STAGE_OPEN_NO_SPIN);

static struct stage_ctx *restored(TH_CASE)
{
	struct stage_ctx *ctx;

	ASSERT_OK(stage_open(NULL, NULL, &ctx));
	ASSERT_OK(stage_restore(ctx, path, NULL));
	return ctx;
}

static struct stage_map *find(TH_CASE, struct stage_ctx *ctx, const char *name)
{
	struct stage_map *map;

	ASSERT_OK(stage_map_open(ctx, name, NULL, NULL, &map));
	return map;
}

struct mover {
	TH_CASE;
	struct stage_map *maps[2];
	bool stop;
};

/* Moves each key to the other map, putting it before it takes it. */
static void *move_keys(void *arg)
{
	struct mover *mover = arg;
	TH_CASE = mover->_metadata;

	for (int64_t step = 0; !load_relaxed(&mover->stop); step++) {
		int64_t key = step % NR_KEYS, from = step / NR_KEYS % 2;

		ASSERT_OK(stage_put(mover->maps[!from], key, &NUMBER(key), 1, NULL));
		ASSERT_EQ(key, number_pop(_metadata, mover->maps[from], key, NULL));
	}
	return NULL;
}

TEST_F(live, all_maps_are_of_one_instant)
{
	struct stage_ctx *ctx = self->rig.ctx;
	struct mover mover = { _metadata, { NUMBERS(ctx, "a"), NUMBERS(ctx, "b") } };
	pthread_t thread;

	for (int64_t key = 0; key < NR_KEYS; key++)
		ASSERT_OK(stage_put(mover.maps[0], key, &NUMBER(key), 1, NULL));
	ASSERT_EQ(0, pthread_create(&thread, NULL, move_keys, &mover));
	for (int round = 0; round < 4; round++) {
		struct stage_map *a, *b;
		struct stage_ctx *copy;

		ASSERT_OK(stage_save(ctx, path, NULL));
		copy = restored(_metadata);
		a = find(_metadata, copy, "a");
		b = find(_metadata, copy, "b");
		for (int64_t key = 0; key < NR_KEYS; key++)
			ASSERT_TRUE(stage_contains(a, key) == 1 || stage_contains(b, key) == 1);
		EXPECT_GE(NR_KEYS + 1, stage_size(a) + stage_size(b));
		stage_close(copy);
	}
	store_relaxed(&mover.stop, true);
	pthread_join(thread, NULL);
}

TEST_F(live, keys_that_are_set_aside_meanwhile_are_there_once)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m", .max_deliveries = 1), *dead;
	struct stage_ctx *copy;
	pid_t holder;

	for (int64_t key = 0; key < NR_KEYS; key++)
		ASSERT_OK(stage_put(map, key, &NUMBER(key), 1, NULL));
	holder = child_fork(_metadata);
	if (!holder) {
		struct stage_tuple *tuple;

		map = find(_metadata, rig_connect(_metadata, &self->rig), "m");
		for (int64_t key = 0; key < NR_KEYS; key++)
			ASSERT_OK(stage_lease(map, key, NULL, &tuple));
		pause();
	}
	WAIT_UNTIL(map_stats(_metadata, map).leased_keys == NR_KEYS);
	kill(holder, SIGKILL);
	ASSERT_OK(stage_save(self->rig.ctx, path, NULL));
	child_kill(_metadata, holder);

	copy = restored(_metadata);
	map = find(_metadata, copy, "m");
	ASSERT_OK(stage_map_dead(map, &dead));
	for (int64_t key = 0; key < NR_KEYS; key++)
		ASSERT_EQ(1, stage_contains(map, key) + stage_contains(dead, key));
	stage_close(copy);
}

TEST_F(live, a_buffer_that_keys_share_is_stored_once)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_tuple *tuple;
	struct stage_ctx *copy;

	ASSERT_OK(stage_put(map, 0, &ZEROS(8192), 1, NULL));
	ASSERT_OK(stage_get(map, 0, NULL, &tuple));
	for (int64_t key = 1; key < 50; key++)
		ASSERT_OK(stage_put(map, key, tuple->tensors, 1, NULL));
	stage_tuple_release(tuple);
	ASSERT_OK(stage_put(map, 50, &ZEROS(8192), 1, NULL));
	ASSERT_OK(stage_save(self->rig.ctx, path, NULL));

	copy = restored(_metadata);
	EXPECT_EQ(2, pool_stats(_metadata, copy).buffers);
	map = find(_metadata, copy, "m");
	for (int64_t key = 49; key <= 50; key++) {
		ASSERT_OK(stage_pop(map, key, NULL, &tuple));
		EXPECT_EQ(key == 49, !!(tuple->tensors[0].flags & STAGE_TENSOR_SHARED));
		stage_tuple_release(tuple);
	}
	stage_close(copy);
}

TEST_F(live, a_full_pool_is_saved_and_fits_again_but_not_in_half)
{
	struct stage_open_opts opts = { sizeof(opts), .pool_limit = 1 << 20, .state = folder };
	struct stage_map *map;
	struct stage_ctx *ctx;
	int64_t nr = 0;

	ASSERT_OK(stage_open(NULL, &opts, &ctx));
	map = NUMBERS(ctx, "m");
	while (!stage_put(map, nr, &ZEROS(1 + nr * 77 % 600), 1, NOWAIT))
		nr++;
	stage_close(ctx);

	opts.pool_limit /= 2;
	EXPECT_ERROR(-ENOMEM, "raise the pool's limit", stage_open(NULL, &opts, &ctx));
	opts.pool_limit *= 2;
	ASSERT_OK(stage_open(NULL, &opts, &ctx));
	EXPECT_EQ(nr, stage_size(find(_metadata, ctx, "m")));
	stage_close(ctx);
}

struct hearer {
	int failures, last;
};

static int give_up_at_second_failure(const struct stage_snapshot_status *status, void *arg)
{
	struct hearer *hearer = arg;

	if (status->flags & STAGE_SNAPSHOT_ENDED)
		hearer->last = status->res;
	else if (status->res)
		hearer->failures++;
	return hearer->failures == 2;
}

TEST_F(live, a_state_that_cannot_be_saved_is_tried_until_its_owner_gives_up)
{
	struct hearer hearer = { 0 };
	struct stage_open_opts opts = { sizeof(opts), .state = folder,
					.state_progress_arg = &hearer };
	char obstacle[sizeof(path)];
	struct stage_ctx *ctx;

	snprintf(obstacle, sizeof(obstacle), "%s/maps.stage", folder);
	/* An owner that cannot be asked must not be kept waiting either. */
	for (int asked = 0; asked <= 1; asked++) {
		opts.state_progress = asked ? give_up_at_second_failure : NULL;
		ASSERT_OK(stage_open(NULL, &opts, &ctx));
		ASSERT_OK(stage_put(NUMBERS(ctx, "m"), 0, &ZEROS(1024), 1, NULL));
		ASSERT_EQ(0, mkdir(obstacle, 0700));
		stage_close(ctx);
		ASSERT_EQ(0, rmdir(obstacle));
	}
	EXPECT_EQ(2, hearer.failures);
	EXPECT_EQ(-EINVAL, hearer.last);
}

TEST_F(live, tensors_of_all_sizes_keep_their_bytes)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	static int64_t words[1 << 20];
	struct stage_tuple *tuple;
	struct stage_ctx *copy;

	for (size_t i = 0; i < ARRAY_SIZE(words); i++)
		words[i] = (int64_t)(i * i);
	/* Many that share a chunk of the file, and then some that take several. */
	for (int64_t key = 0; key < 1500; key++) {
		int64_t nr = key < 1490 ? key % 150 : (key - 1489) * 70001;
		struct stage_tensor tensor = { words + key, STAGE_SHAPE(nr), .dtype = STAGE_INT64 };

		ASSERT_OK(stage_put(map, key, &tensor, 1, NULL));
	}
	ASSERT_OK(stage_save(self->rig.ctx, path, NULL));
	copy = restored(_metadata);
	for (int64_t key = 0; key < 1500; key++) {
		size_t nbytes;

		ASSERT_OK(stage_pop(map, key, NULL, &tuple));
		nbytes = tuple->tensors[0].nbytes;
		stage_tuple_release(tuple);
		ASSERT_OK(stage_popitem(find(_metadata, copy, "m"), NULL, &tuple));
		ASSERT_EQ(nbytes, tuple->tensors[0].nbytes);
		ASSERT_TRUE(!nbytes || memcmp(words + key, tuple->tensors[0].data, nbytes) == 0);
		stage_tuple_release(tuple);
	}
	stage_close(copy);
}

/* Large files take another way to the disk, but for a last piece of less than 1 MiB. */
TEST_F(live, a_large_file_may_end_anywhere_and_is_checked_throughout)
{
	const size_t whole = 9 << 20;
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stat file;
	off_t overhead;
	int fd;

	ASSERT_OK(stage_put(map, 0, &ZEROS(1024), 1, NULL));
	ASSERT_OK(stage_save(self->rig.ctx, path, NULL));
	ASSERT_EQ(0, stat(path, &file));
	overhead = file.st_size - 8192;
	for (size_t size = whole - 8; size <= whole + 8; size += 8) {
		static int64_t words[(10 << 20) / 8];
		const size_t nr = (size - overhead) / 8;
		const struct stage_tensor tensor = { words, STAGE_SHAPE(nr), .dtype = STAGE_INT64 };
		struct stage_tuple *tuple;

		memset(words, (int)size % 251, sizeof(words));
		ASSERT_OK(stage_reset(map));
		ASSERT_OK(stage_put(map, 0, &tensor, 1, NULL));
		ASSERT_OK(stage_save(self->rig.ctx, path, NULL));
		ASSERT_EQ(0, stat(path, &file));
		ASSERT_EQ(size, file.st_size);
		ASSERT_OK(stage_reset(map));
		ASSERT_OK(stage_restore(self->rig.ctx, path, NULL));
		ASSERT_OK(stage_pop(map, 0, NULL, &tuple));
		ASSERT_EQ(0, memcmp(words, tuple->tensors[0].data, 8 * nr));
		stage_tuple_release(tuple);
	}
	ASSERT_LE(0, fd = open(path, O_WRONLY));
	ASSERT_EQ(2, pwrite(fd, "no", 2, (off_t)whole / 2));
	close(fd);
	EXPECT_ERROR(-EBADMSG, "checksum of its tensors", stage_restore(self->rig.ctx, path, NULL));
}

TEST_F(live, a_system_without_memory_fails_the_restore)
{
	struct stage_ctx *ctx;

	ASSERT_OK(stage_put(NUMBERS(self->rig.ctx, "m"), 0, &ZEROS(8192), 1, NULL));
	ASSERT_OK(stage_save(self->rig.ctx, path, NULL));
	/* The kernel's answers under strict overcommit, where a store would raise SIGBUS. */
	refuse_syscall(_metadata, SYS_pwrite64, ENOSPC);
	refuse_syscall(_metadata, SYS_madvise, EFAULT);
	ASSERT_OK(stage_open(NULL, NULL, &ctx));
	EXPECT_ERROR(-ENOMEM, "no memory left", stage_restore(ctx, path, NULL));
	EXPECT_EQ(0, server_stats(_metadata, ctx).maps);
	WAIT_UNTIL(!pool_stats(_metadata, ctx).in_use);
	stage_close(ctx);
}

static int give_up(const struct stage_snapshot_status *status, void *arg)
{
	return 1;
}

TEST_F(live, a_save_that_is_given_up_leaves_no_file_and_holds_nothing)
{
	struct stage_ctx *ctx = self->rig.ctx;
	struct stage_map *map = NUMBERS(ctx, "m");

	ASSERT_OK(stage_put(map, 1, &ZEROS(8192), 1, NULL));
	EXPECT_ERROR(-EINTR, "interrupted",
		     stage_save(ctx, path, STAGE_OPTS(stage_snapshot_opts, .progress = give_up)));
	EXPECT_EQ(-1, access(path, F_OK));
	number_pop(_metadata, map, 1, NULL);
	WAIT_UNTIL(!pool_stats(_metadata, ctx).in_use);
}

TEST_HARNESS_MAIN
