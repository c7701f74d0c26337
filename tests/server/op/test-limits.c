/* Each stated limit can be reached, and the step past it is refused by name. */
#include <stdio.h>
#include <sys/resource.h>

#include "core/description.h"
#include "io/socket.h"
#include "support/raw.h"
#include "support/site.h"

FIXTURE(limit)
{
	struct stage_ctx *ctx;
};

FIXTURE_SETUP(limit)
{
	ASSERT_OK(stage_open(NULL, NULL, &self->ctx));
}

FIXTURE_TEARDOWN(limit)
{
	stage_close(self->ctx);
}

/* A string of @len letters, good until the next call. */
static const char *letters(size_t len)
{
	static char text[2 * STAGE_MAX_MESSAGE];

	memset(text, 'a', len);
	text[len] = '\0';
	return text;
}

static int create(struct stage_ctx *ctx, const char *name, const struct stage_field *fields,
		  uint32_t nr)
{
	struct stage_map *map;

	return stage_map_open(ctx, name,
			      STAGE_OPTS(stage_map_desc, .fields = fields, .nr_fields = nr), NULL,
			      &map);
}

#define FIELD(...) (&(struct stage_field){ .dtype = STAGE_INT64, __VA_ARGS__ })

static bool allow_fds(rlim_t nr)
{
	struct rlimit limit;

	getrlimit(RLIMIT_NOFILE, &limit);
	limit = (struct rlimit){ nr, max_u64(nr, limit.rlim_max) };
	return !setrlimit(RLIMIT_NOFILE, &limit);
}

TEST_F(limit, fields_and_dimensions)
{
	struct stage_field fields[STAGE_MAX_FIELDS + 1];
	struct stage_map *map = NUMBERS(self->ctx, "m");
	struct stage_tensor tensor = NUMBER(1);
	int64_t ones[STAGE_MAX_DIMS + 1];

	for (size_t i = 0; i < ARRAY_SIZE(ones); i++)
		ones[i] = 1;
	for (size_t i = 0; i < ARRAY_SIZE(fields); i++)
		fields[i] = *FIELD(.shape = ones, .ndim = STAGE_MAX_DIMS);
	EXPECT_EQ(0, create(self->ctx, "a", fields, STAGE_MAX_FIELDS));
	EXPECT_ERROR(-E2BIG, "STAGE_MAX_FIELDS",
		     create(self->ctx, "b", fields, STAGE_MAX_FIELDS + 1));
	fields[0].ndim++;
	EXPECT_ERROR(-E2BIG, "STAGE_MAX_DIMS", create(self->ctx, "b", fields, 1));

	tensor.shape = ones;
	tensor.ndim = STAGE_MAX_DIMS;
	EXPECT_EQ(0, stage_put(map, 1, &tensor, 1, NULL));
	tensor.ndim++;
	EXPECT_ERROR(-E2BIG, "STAGE_MAX_DIMS", stage_put(map, 2, &tensor, 1, NULL));
}

TEST_F(limit, names_and_messages)
{
	struct stage_ctx *ctx = self->ctx;
	struct stage_map *map = NUMBERS(ctx, "m");

	EXPECT_EQ(0, create(ctx, letters(STAGE_MAX_NAME), FIELD(), 1));
	EXPECT_EQ(0, stage_map_remove(ctx, letters(STAGE_MAX_NAME)));
	EXPECT_ERROR(-E2BIG, "STAGE_MAX_NAME",
		     create(ctx, letters(STAGE_MAX_NAME + 1), FIELD(), 1));
	EXPECT_ERROR(-E2BIG, "STAGE_MAX_NAME", stage_map_remove(ctx, letters(STAGE_MAX_NAME + 1)));
	EXPECT_EQ(0, create(ctx, "a", FIELD(.name = letters(STAGE_MAX_FIELD_NAME)), 1));
	EXPECT_ERROR(-E2BIG, "STAGE_MAX_FIELD_NAME",
		     create(ctx, "b", FIELD(.name = letters(STAGE_MAX_FIELD_NAME + 1)), 1));
	EXPECT_ERROR(-E2BIG, "STAGE_MAX_DEVICE_NAME",
		     stage_map_open(ctx, "b",
				    STAGE_OPTS(stage_map_desc, .fields = FIELD(), .nr_fields = 1,
					       .device = letters(STAGE_MAX_DEVICE_NAME + 1)),
				    NULL, &map));

	ASSERT_OK(stage_abort(map, letters(STAGE_MAX_MESSAGE + 1)));
	EXPECT_EQ(-ECONNABORTED, stage_put(map, 1, &NUMBER(1), 1, NULL));
	EXPECT_STREQ(letters(STAGE_MAX_MESSAGE), stage_last_error());
}

TEST(endpoints)
{
	char text[STAGE_MAX_ENDPOINT + 2];
	struct stage_ctx *ctx;
	struct site site;

	for (int file = 0; file < 2; file++) {
		size_t limit = file ? STAGE_MAX_ENDPOINT : 80;

		site_make(_metadata, &site, file);
		snprintf(text, limit + 2, "%s%s", site.endpoint, letters(limit));
		EXPECT_ERROR(-E2BIG, file ? "STAGE_MAX_ENDPOINT" : "80 bytes for a name",
			     stage_open(text, LISTEN(), &ctx));
		text[limit] = '\0';
		ASSERT_OK(stage_open(text, LISTEN(), &ctx));
		stage_close(ctx);
		site_remove(_metadata, &site);
	}
}

TEST_F(limit, requests_in_flight)
{
	struct stage_ring *ring = ring_new(_metadata, self->ctx, STAGE_MAX_ENTRIES);

	for (int i = 0; i < STAGE_MAX_ENTRIES; i++)
		ASSERT_OK(stage_prep_nop(stage_ring_get_sqe(ring)));
	EXPECT_NULL(stage_ring_get_sqe(ring));
	EXPECT_EQ(STAGE_MAX_ENTRIES, stage_ring_submit_and_wait(ring, STAGE_MAX_ENTRIES, 0));
	EXPECT_ERROR(-E2BIG, "STAGE_MAX_ENTRIES",
		     stage_ring_new(self->ctx, STAGE_MAX_ENTRIES + 1, &ring));
	EXPECT_ERROR(-E2BIG, "STAGE_MAX_ENTRIES", stage_ring_new(self->ctx, UINT32_MAX, &ring));
}

TEST_F(limit, rings)
{
	struct stage_ring *ring;

	if (!allow_fds(4 * STAGE_MAX_RINGS))
		SKIP(return, "ulimit -Hn is below %d", 4 * STAGE_MAX_RINGS);
	/* The context has one of its own. */
	for (int i = 1; i < STAGE_MAX_RINGS; i++)
		ring = ring_new(_metadata, self->ctx, 1);
	EXPECT_ERROR(-E2BIG, "STAGE_MAX_RINGS", stage_ring_new(self->ctx, 1, &ring));
	stage_ring_free(ring);
	EXPECT_EQ(0, stage_ring_new(self->ctx, 1, &ring));
}

TEST_F(limit, maps)
{
	char name[16];

	for (int i = 0; i < STAGE_MAX_MAPS; i++) {
		snprintf(name, sizeof(name), "%d", i);
		ASSERT_OK(create(self->ctx, name, FIELD(), 1));
	}
	EXPECT_ERROR(-E2BIG, "STAGE_MAX_MAPS", create(self->ctx, "more", FIELD(), 1));
	ASSERT_OK(stage_map_remove(self->ctx, "0"));
	EXPECT_EQ(0, create(self->ctx, "more", FIELD(), 1));
}

/* Through a raw client, which keeps no description for each. */
TEST_F(limit, handles)
{
	const struct stage_sqe open = { STAGE_OP_OPEN, .arg_len = description_size(0) };
	struct raw raw;

	ASSERT_OK(create(self->ctx, "m", FIELD(), 1));
	ASSERT_OK(raw_open(&raw, stage_endpoint(self->ctx), 4096));
	EXPECT_EQ(-ENOENT, raw_map_open(&raw, "n", 0, 0));
	raw.ring.sq_args[0] = 'm';
	for (int batch = 0; batch < STAGE_MAX_HANDLES / 2048; batch++) {
		for (int i = 0; i < 2048; i++)
			raw_push(&raw, &open);
		raw_submit(&raw);
		for (int i = 0; i < 2048; i++)
			ASSERT_EQ(0, raw_reap(&raw) ?: raw.cqe.res);
	}
	EXPECT_EQ(-E2BIG, raw_call(&raw, open, NULL, 0));
	EXPECT_TRUE(strstr(raw_cqe_args(&raw), "STAGE_MAX_HANDLES"));
	raw_close(&raw);
}

/* Each get of a full tuple gives 64 references, and the raw client releases none. */
TEST_F_TIMEOUT(limit, references, 60)
{
	struct stage_map *map = NUMBERS(self->ctx, "m", .nr_fields = STAGE_MAX_FIELDS);
	struct stage_sqe get = { STAGE_OP_GET, .fields = UINT64_MAX };
	struct stage_tensor tensors[STAGE_MAX_FIELDS];
	uint64_t granted = 0;
	struct stage_tensor zeros = ZEROS(128);
	struct raw raw;

	for (int i = 0; i < STAGE_MAX_FIELDS; i++)
		tensors[i] = zeros;
	ASSERT_OK(stage_put(map, 0, tensors, STAGE_MAX_FIELDS, NULL));
	ASSERT_OK(raw_open(&raw, stage_endpoint(self->ctx), 4096));
	get.map = raw_map_open(&raw, "m", 0, 0);
	while (!raw.cqe.res) {
		for (int i = 0; i < 512; i++)
			raw_push(&raw, &get);
		raw_submit(&raw);
		for (int i = 0; i < 512; i++) {
			ASSERT_OK(raw_reap(&raw));
			granted += raw.cqe.nr_tensors;
		}
	}
	EXPECT_EQ(align_down(STAGE_MAX_REFS, STAGE_MAX_FIELDS), granted);
	EXPECT_EQ(-E2BIG, raw.cqe.res);
	EXPECT_TRUE(strstr(raw_cqe_args(&raw), "STAGE_MAX_REFS"));
	raw_close(&raw);
}

TEST(clients)
{
	int socks[STAGE_MAX_CLIENTS - 2];
	struct stage_ctx *ctx;
	struct raw raw;
	struct rig rig;

	if (!allow_fds(2 * STAGE_MAX_CLIENTS + 64))
		SKIP(return, "ulimit -Hn is below %d", 2 * STAGE_MAX_CLIENTS + 64);
	rig_open(_metadata, &rig, true, NULL);
	for (size_t i = 0; i < ARRAY_SIZE(socks); i++) {
		/* The listener's backlog may be short. */
		WAIT_UNTIL(raw_dial(&raw, rig.endpoint) != -EAGAIN);
		ASSERT_OK(socks[i] = raw.sock);
	}
	EXPECT_ERROR(-E2BIG, "STAGE_MAX_CLIENTS", stage_open(rig.endpoint, NULL, &ctx));
	for (size_t i = 0; i < ARRAY_SIZE(socks); i++)
		socket_close(socks[i]);
	WAIT_UNTIL(server_stats(_metadata, rig.ctx).clients == 2);
	stage_close(rig_connect(_metadata, &rig));
	rig_close(_metadata, &rig);
}

TEST_F(limit, pool_bytes)
{
	static const size_t sizes[] = { STAGE_MAX_POOL + 1, SIZE_MAX / 2 + 1, SIZE_MAX - 4095,
					SIZE_MAX };
	struct stage_ctx *ctx;
	struct stage_buf *buf;

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		EXPECT_ERROR(-E2BIG, "STAGE_MAX_POOL",
			     stage_buf_alloc(self->ctx, sizes[i], NULL, &buf));
		EXPECT_ERROR(-E2BIG, "STAGE_MAX_POOL",
			     stage_open(NULL, LISTEN(.pool_limit = sizes[i]), &ctx));
	}
}

/* In 64-bit arithmetic the elements or bytes of each shape wrap to a few, or to none. */
TEST_F(limit, sizes_do_not_wrap)
{
	static const int64_t shapes[][2] = {
		{ INT64_C(1) << 32, INT64_C(1) << 32 }, { INT64_C(1) << 61, 1 },
		{ (INT64_C(1) << 61) + 1, 1 },		{ INT64_MAX, INT64_MAX },
		{ (INT64_C(1) << 62) + 1, 4 },
	};
	const struct stage_string halves[] = { { "", SIZE_MAX / 2 }, { "", SIZE_MAX / 2 } };
	struct stage_map *map = NUMBERS(self->ctx, "m");
	struct stage_tensor tensor = NUMBER(1);

	tensor.ndim = 2;
	for (size_t i = 0; i < ARRAY_SIZE(shapes); i++) {
		tensor.shape = shapes[i];
		EXPECT_ERROR(-E2BIG, "the shape", stage_put(map, 1, &tensor, 1, NULL));
	}
	EXPECT_EQ(0, stage_size(map));
	EXPECT_EQ(SIZE_MAX, stage_strings_pack(halves, 2, NULL, 0));
	EXPECT_LT(stage_deadline(0), stage_deadline(UINT64_MAX));
}

TEST_HARNESS_MAIN
