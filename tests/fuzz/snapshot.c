/*
 * The reader of snapshots. An input is a list of changes to the stored file, whose checksums are
 * then mended. What is accepted must be fit to be saved, restored again, and read to its end.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/context.h"
#include "fuzz/fuzz.h"
#include "io/socket.h"
#include "server/server.h"
#include "server/snapshot/format.h"

static union file {
	struct file_header header;
	uint8_t bytes[32 << 10];
} stored, changed;
static size_t file_size, nr_rows;
/* Most of a description is padding, so most changes aim at the rows that are not. */
static uint16_t rows[sizeof(stored) / INDEX_ALIGN];

static void read_stored(void)
{
	char path[4096];
	int fd;

	snprintf(path, sizeof(path), "%s/tests/snapshot/stored/version-1.stage",
		 getenv("top_srcdir") ?: ".");
	fd = open(path, O_RDONLY);
	REQUIRE(fd >= 0);
	file_size = read(fd, &stored, sizeof(stored));
	close(fd);
	for (size_t at = 0; at < sizeof(stored.header) + stored.header.index_size;
	     at += INDEX_ALIGN)
		if (!all_zero(stored.bytes + at, INDEX_ALIGN))
			rows[nr_rows++] = at;
	setenv("STAGE_IO", "epoll", 1);
}

static void change(struct input *input)
{
	struct file_header *header = &changed.header;

	changed = stored;
	while (input->size) {
		uint8_t how = take_byte(input);
		uint16_t where;

		take_bytes(input, &where, sizeof(where));
		where = how & 0x80 ? where : rows[where % nr_rows] + how % INDEX_ALIGN;
		changed.bytes[where % file_size] = take_byte(input);
	}
	if (header->index_size <= file_size - sizeof(*header))
		header->index_crc = crc32c(0, header + 1, header->index_size);
	header->crc = header_crc(*header);
}

static int run(struct stage_ctx *ctx, enum stage_msg_type type, const void *bytes, size_t len,
	       int fd)
{
	struct stage_snapshot_status status = { 0 };
	int channel;

	REQUIRE(pwrite(fd, bytes, len, 0) == (ssize_t)len);
	channel = server_begin_snapshot(server_of(ctx->conn), type, fd);
	/* libFuzzer's timer interrupts reads. */
	while (!(status.flags & STAGE_SNAPSHOT_ENDED))
		REQUIRE(TEMP_FAILURE_RETRY(read(channel, &status, sizeof(status))) ==
			sizeof(status));
	socket_close(channel);
	REQUIRE(!status.res || status.message[0]);
	return status.res;
}

static void drain(struct stage_map *map)
{
	struct stage_tuple *tuple;

	while (!stage_popitem(map, STAGE_OPTS(stage_opts, .flags = STAGE_NOWAIT), &tuple))
		stage_tuple_release(tuple);
}

static void drain_and_remove(struct stage_ctx *ctx)
{
	struct stage_map_stats stats = { sizeof(stats) };

	for (uint64_t cursor = 0; stage_next_map(ctx, &cursor, &stats) > 0;) {
		const struct stage_map_desc *desc;
		struct stage_map *map, *view;

		REQUIRE(!stage_map_open(ctx, stats.name, NULL, NULL, &map));
		desc = stage_map_describe(map);
		drain(map);
		for (uint64_t i = 0; i < desc->nr_groups; i++)
			if (!stage_map_group(map, desc->groups[i].name, &view))
				drain(view);
		if (!stage_map_dead(map, &view))
			drain(view);
		stage_map_close(map);
		REQUIRE(!stage_map_remove(ctx, stats.name));
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	int first = memfd_create("first", 0), second = memfd_create("second", 0);
	struct stage_ctx *ctx;

	if (!file_size)
		read_stored();
	change(&(struct input){ data, size });
	ctx = fuzz_server_start();
	if (!run(ctx, STAGE_MSG_RESTORE, &changed, file_size, first)) {
		REQUIRE(!run(ctx, STAGE_MSG_SAVE, STAGE_SAVE_REQUEST, sizeof(STAGE_SAVE_REQUEST),
			     second));
		drain_and_remove(ctx);
		REQUIRE(!run(ctx, STAGE_MSG_RESTORE, "", 0, second));
		drain_and_remove(ctx);
	}
	close(first);
	close(second);
	/* A restore that fails late leaves its keys to a chore. */
	for (struct stage_pool_stats pool = { sizeof(pool) };
	     stage_next_pool(ctx, &(uint64_t){ 0 }, &pool) == 1 && pool.in_use;)
		usleep(20);
	fuzz_server_finish(ctx);
	return 0;
}
