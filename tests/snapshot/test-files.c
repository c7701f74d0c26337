/* Files that are not what they should be, starting from the stored one of version 1. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/context.h"
#include "io/socket.h"
#include "server/server.h"
#include "server/snapshot/format.h"
#include "support/rig.h"

#define STORED_MAPS 7

FIXTURE(files)
{
	struct rig rig;
	union {
		struct file_header header;
		char bytes[32 << 10];
	};
	size_t size;
	int fd;
	char path[32];
};

FIXTURE_SETUP(files)
{
	char stored[4096];
	int fd;

	snprintf(stored, sizeof(stored), "%s/tests/snapshot/stored/version-1.stage",
		 getenv("top_srcdir") ?: ".");
	ASSERT_LE(0, fd = open(stored, O_RDONLY));
	self->size = read(fd, self->bytes, sizeof(self->bytes));
	close(fd);
	ASSERT_LT(self->size, sizeof(self->bytes));
	ASSERT_LE(0, self->fd = memfd_create("snapshot", 0));
	snprintf(self->path, sizeof(self->path), "/proc/self/fd/%d", self->fd);
	/* Thousands of io_urings would take long to close. */
	setenv("STAGE_IO", "epoll", 1);
	rig_open(_metadata, &self->rig, false,
		 STAGE_OPTS(stage_open_opts, .flags = STAGE_OPEN_NO_SPIN));
}

FIXTURE_TEARDOWN(files)
{
	close(self->fd);
	rig_close(_metadata, &self->rig);
}

static int restore(TH_CASE, FIXTURE_DATA(files) *self, size_t size)
{
	ASSERT_EQ(size, pwrite(self->fd, self->bytes, size, 0));
	ASSERT_EQ(0, ftruncate(self->fd, size));
	return stage_restore(self->rig.ctx, self->path, NULL);
}

static void expect_nothing_left(TH_CASE, struct stage_ctx *ctx)
{
	EXPECT_EQ(0, server_stats(_metadata, ctx).maps);
	WAIT_UNTIL(!pool_stats(_metadata, ctx).in_use);
}

static void mend_checksums(FIXTURE_DATA(files) *self)
{
	self->header.index_crc =
		crc32c(0, self->bytes + sizeof(self->header), self->header.index_size);
	self->header.crc = header_crc(self->header);
}

TEST(the_checksum_is_crc32c)
{
	static char text[60000];

	EXPECT_EQ(0xe3069283, crc32c(0, "123456789", 9));
	EXPECT_EQ(0xe3069283, crc32c_portable(0, "123456789", 9));
	for (size_t i = 0; i < sizeof(text); i++)
		text[i] = (char)(i * i / 37);
	for (size_t cut = 0; cut <= sizeof(text); cut += 1 + cut / 8)
		EXPECT_EQ(crc32c_portable(0, text, sizeof(text)),
			  crc32c(crc32c(0, text, cut), text + cut, sizeof(text) - cut));
}

TEST_F_TIMEOUT(files, a_flipped_bit_in_any_byte_is_refused, 120)
{
	for (size_t at = 0; at < self->size; at++) {
		self->bytes[at] ^= (char)BIT(at % 8);
		ASSERT_EQ(-EBADMSG, restore(_metadata, self, self->size))
		{
			TH_LOG("byte %zu: %s", at, stage_last_error());
		}
		self->bytes[at] ^= (char)BIT(at % 8);
	}
	expect_nothing_left(_metadata, self->rig.ctx);
	ASSERT_OK(restore(_metadata, self, self->size));
	EXPECT_EQ(STORED_MAPS, server_stats(_metadata, self->rig.ctx).maps);
}

TEST_F_TIMEOUT(files, any_other_length_is_refused, 120)
{
	EXPECT_ERROR(-EBADMSG, "is empty", restore(_metadata, self, 0));
	for (size_t size = 1; size < self->size; size++)
		EXPECT_ERROR(-EBADMSG, "is cut off", restore(_metadata, self, size));
	EXPECT_ERROR(-EBADMSG, "is damaged", restore(_metadata, self, self->size + 1));
	expect_nothing_left(_metadata, self->rig.ctx);
}

TEST_F(files, a_later_version_is_named)
{
	self->header.version = 2;
	mend_checksums(self);
	EXPECT_ERROR(-EPROTONOSUPPORT, "format version 2", restore(_metadata, self, self->size));
}

TEST_F(files, an_index_that_no_pool_could_hold_is_not_read)
{
	self->header.index_size = BIT(42);
	self->header.crc = header_crc(self->header);
	restore(_metadata, self, self->size);
	ASSERT_EQ(0, ftruncate(self->fd, sizeof(self->header) + BIT(42) + self->header.blobs_size));
	EXPECT_ERROR(-ENOMEM, "too many for a pool",
		     stage_restore(self->rig.ctx, self->path, NULL));
}

TEST_F(files, a_late_failure_takes_back_the_maps_and_leaves_readers_waiting)
{
	const int64_t second = 0x5ec0d;
	struct stage_ctx *ctx = self->rig.ctx;
	struct stage_ring *ring = ring_new(_metadata, ctx, 4);
	struct stage_map_stats stats = { sizeof(stats) };
	struct stage_map *map;
	int64_t *key;

	/* Leave one map of the file, empty and with a reader. */
	ASSERT_OK(restore(_metadata, self, self->size));
	for (uint64_t cursor = 0; stage_next_map(ctx, &cursor, &stats) > 0;)
		if (strcmp(stats.name, "team/ordered") != 0)
			ASSERT_OK(stage_map_remove(ctx, stats.name));
	ASSERT_OK(stage_map_open(ctx, "team/ordered", NULL, NULL, &map));
	ASSERT_OK(stage_reset(map));
	ASSERT_OK(stage_prep_popitem(ring_sqe(_metadata, ring, 1), map, NULL));
	ring_expect_parked(_metadata, ring);

	key = memmem(self->bytes, self->size, &second, sizeof(second));
	ASSERT_TRUE(key);
	*key = 12;
	mend_checksums(self);
	EXPECT_ERROR(-EBADMSG, "key 12 twice", restore(_metadata, self, self->size));
	EXPECT_EQ(0, stage_size(map));
	EXPECT_EQ(1, server_stats(_metadata, ctx).maps);
	ring_expect_parked(_metadata, ring);

	*key = second;
	mend_checksums(self);
	ASSERT_OK(restore(_metadata, self, self->size));
	EXPECT_EQ(12, ring_reap(_metadata, ring).key);
}

static int save_to(TH_CASE, struct stage_ctx *ctx, int fd)
{
	int channel = server_begin_snapshot(server_of(ctx->conn), STAGE_MSG_SAVE, fd);
	struct stage_snapshot_status status = { 0 };

	ASSERT_OK(channel);
	while (!(status.flags & STAGE_SNAPSHOT_ENDED))
		ASSERT_EQ(sizeof(status), read(channel, &status, sizeof(status)));
	socket_close(channel);
	return status.res;
}

TEST_F(files, the_server_writes_only_where_its_client_has)
{
	const size_t len = sizeof(STAGE_SAVE_REQUEST);
	struct stage_ctx *ctx = self->rig.ctx;
	int read_only = open(self->path, O_RDONLY), ends[2];
	char first;

	ASSERT_EQ(0, pipe(ends));
	EXPECT_EQ(-EINVAL, save_to(_metadata, ctx, ends[1]));
	ASSERT_EQ(len, pwrite(self->fd, "somebody's file", len, 0));
	EXPECT_EQ(-EINVAL, save_to(_metadata, ctx, self->fd));
	ASSERT_EQ(len, pwrite(self->fd, STAGE_SAVE_REQUEST, len, 0));
	EXPECT_EQ(-EINVAL, save_to(_metadata, ctx, read_only));
	EXPECT_EQ(len, lseek(self->fd, 0, SEEK_END));
	EXPECT_EQ(0, save_to(_metadata, ctx, self->fd));
	ASSERT_EQ(1, pread(self->fd, &first, 1, 0));
	EXPECT_EQ(SNAPSHOT_MAGIC[0], first);
}

TEST_HARNESS_MAIN
