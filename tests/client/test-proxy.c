/* Contexts that make another party's requests, and the raw form in which those come. */
#include "support/rig.h"

TEST(a_proxy_outlives_its_host)
{
	struct stage_tuple *tuple;
	struct stage_ctx *proxy;
	struct stage_map *map;
	struct rig rig;

	rig_open(_metadata, &rig, false, NULL);
	EXPECT_EQ(-EINVAL, stage_open_proxy(rig.ctx, NULL));
	ASSERT_OK(stage_open_proxy(rig.ctx, &proxy));
	EXPECT_STREQ(stage_endpoint(rig.ctx), stage_endpoint(proxy));
	map = NUMBERS(proxy, "m");
	rig_zeros[999] = 7;
	ASSERT_OK(stage_put(map, 1, &ZEROS(1000), 1, NULL));
	ASSERT_OK(stage_pop(map, 1, NULL, &tuple));
	rig_close(_metadata, &rig);

	EXPECT_EQ(-ECONNRESET, stage_put(map, 2, &NUMBER(0), 1, NULL));
	stage_close(proxy);
	EXPECT_EQ(7, ((int64_t *)tuple->tensors[0].data)[999]);
	stage_tuple_release(tuple);
}

TEST(a_raw_request_is_bounded_and_allocates_nothing)
{
	const struct stage_sqe nop = { STAGE_OP_NOP };
	struct stage_ring *ring;
	struct stage_sqe *sqe;
	struct rig rig;

	rig_open(_metadata, &rig, false, NULL);
	ring = ring_new(_metadata, rig.ctx, 1);
	sqe = ring_sqe(_metadata, ring, 1);
	EXPECT_EQ(-EINVAL, stage_prep_raw(sqe, NULL, NULL, 1));
	EXPECT_EQ(-EINVAL, stage_prep_raw(sqe, &(struct stage_sqe){ .arg_len = 16 }, NULL, 1));
	EXPECT_EQ(-EINVAL,
		  stage_prep_raw(sqe, &(struct stage_sqe){ STAGE_OP_ALLOC, .value = 1 }, NULL, 1));
	EXPECT_EQ(-EINVAL, stage_prep_raw(sqe, &nop, NULL, 0));
	ASSERT_OK(stage_prep_raw(sqe, &nop, NULL, 1));
	EXPECT_CQE(ring, 1, 0);
	rig_close(_metadata, &rig);
}

TEST_HARNESS_MAIN
