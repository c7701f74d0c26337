/*
 * Saving and restoring items of 1 MiB, against plain sequential calls on the same disk. A write
 * ends with a flush, and a read starts with none of the file cached. The files lie in the folder
 * that STAGE_BENCH_FOLDER names, or else in /var/tmp.
 *
 * Each side reports the best of a few passes. A virtual machine may hand its free memory back to
 * the host, and a pass that has to get it again is several times slower. That befalls about every
 * other pass of both sides that read, so those make more.
 */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "ours.h"

#define ITEMS	     4096
#define WRITE_PASSES 3
#define READ_PASSES  8

static char path[PATH_MAX];
static double best_rate;

static int64_t begin(void)
{
	snprintf(path, sizeof(path), "%s/libstage-bench-%d",
		 getenv("STAGE_BENCH_FOLDER") ?: "/var/tmp", getpid());
	return items_wanted() ?: ITEMS;
}

/* Opens the file, and takes its name away. */
static int open_for_good(void)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);

	require(fd >= 0, "cannot open the file");
	unlink(path);
	return fd;
}

static void drop_from_cache(int fd)
{
	require(!posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED), "cannot drop the file's pages");
}

static void end_pass(int64_t nr, double began)
{
	double rate = (double)nr * MiB / (seconds_now() - began);

	if (rate > best_rate)
		best_rate = rate;
}

static void report_best(int64_t nr)
{
	report("bytes_per_s", best_rate);
	report("items", (double)nr);
}

/* Flushes them too. */
static void write_items(int fd, char *item, int64_t nr)
{
	for (int64_t key = 0; key < nr; key++) {
		item_write(item, MiB, key);
		require(write(fd, item, MiB) == MiB, "cannot write the file");
	}
	require(!fsync(fd), "cannot flush the file");
}

static void time_reads(int fd, char *item, int64_t nr)
{
	double began;

	drop_from_cache(fd);
	began = seconds_now();
	for (int64_t key = 0; key < nr; key++) {
		require(pread(fd, item, MiB, key * (off_t)MiB) == MiB, "cannot read the file");
		item_check(item, MiB, key);
	}
	end_pass(nr, began);
}

void run_disk(const void *reads)
{
	int64_t nr = begin();
	char *item = warm_alloc(MiB);

	for (int pass = 0; pass < (reads ? 1 : WRITE_PASSES); pass++) {
		double began = seconds_now();
		int fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

		unlink(path);
		write_items(fd, item, nr);
		if (!reads)
			end_pass(nr, began);
		for (int i = 0; reads && i < READ_PASSES; i++)
			time_reads(fd, item, nr);
		close(fd);
	}
	report_best(nr);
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

/* A new server restores it each time, so its pool has no pages yet. */
static void time_restores(int64_t nr)
{
	int fd = open_for_good();

	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	for (int pass = 0; pass < READ_PASSES; pass++) {
		struct stage_ctx *ctx;
		struct watcher *watcher = watcher_start(&ctx);
		double began;

		drop_from_cache(fd);
		began = seconds_now();
		must(stage_restore(ctx, path, NULL));
		end_pass(nr, began);
		watcher_stop(watcher);
		check_restored(ctx, nr);
		stage_close(ctx);
	}
}

static void time_saves(int64_t nr)
{
	struct stage_ctx *ctx;
	struct watcher *watcher = watcher_start(&ctx);

	fill(ctx, nr);
	for (int pass = 0; pass < WRITE_PASSES; pass++) {
		double began = seconds_now();

		must(stage_save(ctx, path, NULL));
		end_pass(nr, began);
		unlink(path);
	}
	watcher_stop(watcher);
	stage_close(ctx);
}

void run_snapshot(const void *restores)
{
	int64_t nr = begin();
	struct stage_ctx *ctx;

	if (restores) {
		must(stage_open(NULL, NULL, &ctx));
		fill(ctx, nr);
		must(stage_save(ctx, path, NULL));
		stage_close(ctx);
	}
	(restores ? time_restores : time_saves)(nr);
	report_best(nr);
	report_lateness();
}
