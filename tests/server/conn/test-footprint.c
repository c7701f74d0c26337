/* What a server really takes of memory and address space, whatever its clients do. */
#include <sys/resource.h>

#include "core/util.h"
#include "support/parcel.h"

#define MIB   (1 << 20)
#define LIMIT (32 * MIB)
#define BATCH 64

/* The pool is filled with tensors of @size. Then all are popped, but for one in @kept. */
struct phase {
	size_t size;
	unsigned int kept;
};

FIXTURE(mix)
{
	struct rig rig;
	struct stage_ring *ring;
	uint64_t base;
};

FIXTURE_VARIANT(mix)
{
	struct phase phases[4];
};

FIXTURE_VARIANT_ADD(mix, records_then_pages){ { { 8 }, { MIB }, { 400 } } };
FIXTURE_VARIANT_ADD(mix, scattered_records){ { { 8, 50 }, { 500, 20 }, { MIB } } };
FIXTURE_VARIANT_ADD(mix, scattered_buffers){ { { 600, 7 }, { 3000, 2 }, { MIB } } };
FIXTURE_VARIANT_ADD(mix, growing_holes){ { { 4096, 4 }, { 20000, 4 }, { 4 * MIB }, { 1000 } } };

FIXTURE_SETUP(mix)
{
	rig_open(_metadata, &self->rig, true, STAGE_OPTS(stage_open_opts, .pool_limit = LIMIT));
	self->ring = ring_new(_metadata, self->rig.ctx, BATCH);
	self->base = private_rss(_metadata, self->rig.server);
}

FIXTURE_TEARDOWN(mix)
{
	rig_close(_metadata, &self->rig);
}

/* A sanitizer keeps records in a heap of its own, which says nothing of ours. */
static uint64_t resident(TH_CASE, FIXTURE_DATA(mix) *self)
{
	uint64_t heap = under_sanitizer() ? 0 : private_rss(_metadata, self->rig.server);

	return pool_stats(_metadata, self->rig.ctx).resident + heap - min_u64(heap, self->base);
}

/* True if all succeeded. */
static bool reap_all(TH_CASE, struct stage_ring *ring)
{
	bool all = true;

	ASSERT_OK(stage_ring_submit(ring));
	while (stage_ring_in_flight(ring))
		all &= !ring_reap(_metadata, ring).res;
	return all;
}

/* Returns a number above all the keys. */
static int64_t fill(TH_CASE, FIXTURE_DATA(mix) *self, struct stage_map *map, size_t size)
{
	static int64_t zeros[MIB / 2];
	const struct stage_tensor tensor = { .data = zeros,
					     STAGE_SHAPE((int64_t)size / 8),
					     .dtype = STAGE_INT64 };
	int64_t key = 0;
	int ret = 0;

	do {
		for (int i = 0; !ret && i < BATCH; i++)
			ret = stage_prep_put(ring_sqe(_metadata, self->ring, 0), map, key++,
					     &tensor, 1, NULL);
	} while (reap_all(_metadata, self->ring) && !ret);
	return key;
}

static void thin_out(TH_CASE, struct stage_ring *ring, struct stage_map *map, int64_t keys,
		     unsigned int kept)
{
	for (int64_t key = 0; key < keys; key++) {
		if (!kept || key % kept)
			ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 0), map, key, NOWAIT));
		if (key % BATCH == BATCH - 1 || key == keys - 1)
			reap_all(_metadata, ring);
	}
}

TEST_F(mix, stays_within_a_quarter_past_the_limit)
{
	static const char *const names[] = { "a", "b", "c", "d" };
	struct stage_ctx *ctx = self->rig.ctx;
	struct stage_buf *all;

	for (size_t i = 0; i < ARRAY_SIZE(names) && variant->phases[i].size; i++) {
		struct stage_map *map = NUMBERS(ctx, names[i]);
		int64_t keys = fill(_metadata, self, map, variant->phases[i].size);

		EXPECT_GE(LIMIT + LIMIT / 4, resident(_metadata, self));
		if (!i)
			EXPECT_LE(LIMIT * 9 / 10, pool_stats(_metadata, ctx).in_use);
		thin_out(_metadata, self->ring, map, keys, variant->phases[i].kept);
	}
	/* Nothing of that lasts. */
	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		ASSERT_OK(stage_clear(NUMBERS(ctx, names[i])));
	ASSERT_OK(stage_buf_alloc(ctx, LIMIT, OPTS(.flags = STAGE_WAIT), &all));
	memset(stage_buf_data(all), 1, LIMIT);
	EXPECT_GE(LIMIT + LIMIT / 4, resident(_metadata, self));
	stage_buf_release(all);
}

TEST_HARNESS_MAIN
