/*
 * Saving and restoring items of 1 MiB, against plain sequential calls on the same disk. A write
 * ends with a flush, and a read starts with none of the file cached. The files lie in the folder
 * that STAGE_BENCH_FOLDER names, or else in /var/tmp.
 */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "ours.h"

#define ITEMS 4096

static char path[PATH_MAX];

static int64_t begin(void)
{
	snprintf(path, sizeof(path), "%s/libstage-bench-%d",
		 getenv("STAGE_BENCH_FOLDER") ?: "/var/tmp", getpid());
	return items_wanted() ?: ITEMS;
}

/* Opens the file, drops it from the cache and takes its name away. */
static int open_cold(void)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);

	require(fd >= 0 && !posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED), "cannot open the file");
	unlink(path);
	return fd;
}

static void report_rate(int64_t nr, double began)
{
	report("bytes_per_s", (double)nr * MiB / (seconds_now() - began));
	report("items", (double)nr);
}

void run_disk(const void *reads)
{
	int64_t nr = begin();
	char *item = warm_alloc(MiB);
	double began = seconds_now();
	int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

	for (int64_t key = 0; key < nr; key++) {
		item_write(item, MiB, key);
		require(write(fd, item, MiB) == MiB, "cannot write the file");
	}
	require(!fsync(fd) && !close(fd), "cannot flush the file");
	if (!reads)
		report_rate(nr, began);
	fd = open_cold();
	began = seconds_now();
	for (int64_t key = 0; reads && key < nr; key++) {
		require(read(fd, item, MiB) == MiB, "cannot read the file");
		item_check(item, MiB, key);
	}
	if (reads)
		report_rate(nr, began);
	close(fd);
	free(item);
}

static void fill(struct stage_ctx *ctx, int64_t nr)
{
	struct stage_map *map = items_open(ctx, "items", (struct stage_map_desc){ 0 });
	static const int64_t bytes = MiB;
	const struct stage_tensor item = item_tensor(warm_alloc(MiB), &bytes);

	for (int64_t key = 0; key < nr; key++) {
		item_write(item.data, MiB, key);
		must(stage_put(map, key, &item, 1, NULL));
	}
	free(item.data);
}

static void check_restored(struct stage_ctx *ctx, int64_t nr)
{
	struct stage_map *map = items_open(ctx, "items", (struct stage_map_desc){ 0 });

	for (int64_t key = 0; key < nr; key++) {
		struct stage_tuple *tuple;

		must(stage_popitem(map, STAGE_OPTS(stage_opts, .flags = STAGE_NOWAIT), &tuple));
		tensor_check(tuple->tensors, MiB, key);
		stage_tuple_release(tuple);
	}
}

/* A new server restores it, so its pool has no pages yet. */
static void time_restore(int64_t nr)
{
	struct watcher *watcher;
	struct stage_ctx *ctx;
	int fd = open_cold();
	double began;

	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	watcher = watcher_start(&ctx);
	began = seconds_now();
	must(stage_restore(ctx, path, NULL));
	report_rate(nr, began);
	watcher_stop(watcher);
	check_restored(ctx, nr);
	stage_close(ctx);
}

void run_snapshot(const void *restores)
{
	int64_t nr = begin();
	struct watcher *watcher = NULL;
	struct stage_ctx *ctx;
	double began;

	if (restores)
		must(stage_open(NULL, NULL, &ctx));
	else
		watcher = watcher_start(&ctx);
	fill(ctx, nr);
	began = seconds_now();
	must(stage_save(ctx, path, NULL));
	if (!restores) {
		report_rate(nr, began);
		watcher_stop(watcher);
		unlink(path);
	}
	stage_close(ctx);
	if (restores)
		time_restore(nr);
}
