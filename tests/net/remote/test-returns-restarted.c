/* What was popped from one server goes back to the next. */
#include <stdlib.h>

#include "net/remote/restart.h"

#define NR_KEYS 8
#define PAIR	(&(struct stage_batch_terms){ .count = 2 })

TEST_F(restart, tuple_that_was_never_taken_goes_to_the_new_server)
{
	ASSERT_OK(bytes_put(self->map, 1, MIB, NULL));
	ASSERT_OK(stage_prep_popitem(ring_sqe(_metadata, self->ring, 1), self->map, NULL));
	ASSERT_EQ(1, stage_ring_submit_and_wait(self->ring, 1, 0));
	STOP_FIRST(true);
	START_SECOND();
	ASSERT_OK(stage_ring_give_up(self->ring, 1, 2));
	bytes_pop(_metadata, self->map, 1, MIB);
}

TEST_F(restart, tuples_and_posted_puts_of_a_closed_context_go_to_the_new_server)
{
	struct stage_ring *ring;

	stage_close(CTX);
	CTX = pair_connect(_metadata, &self->pair,
			   OPEN(.flags = STAGE_OPEN_RECONNECT, .grace = 30 * STAGE_MSEC,
				.peer_timeout = scaled(STAGE_SEC)));
	self->map = BYTES(CTX, "m", .capacity = 2);
	ASSERT_OK(bytes_put(self->map, 1, MIB, NULL));
	ASSERT_OK(stage_post_puts(self->map, NULL));
	ASSERT_OK(stage_ring_new_opts(CTX, 1, NULL, &ring));
	ASSERT_OK(stage_prep_popitem(ring_sqe(_metadata, ring, 1), self->map, NULL));
	ASSERT_EQ(1, stage_ring_submit_and_wait(ring, 1, 0));
	STOP_FIRST(true);
	ASSERT_OK(bytes_put(self->map, 2, 8, NULL));
	stage_close(CTX);
	START_SECOND();
	CTX = pair_connect(_metadata, &self->pair, NULL);
	self->map = BYTES(CTX, "m", .capacity = 2);
	bytes_pop(_metadata, self->map, 1, MIB);
	bytes_pop(_metadata, self->map, 2, 8);
}

/* A pop tells of its position by a stamp in the first map, and by a receipt in the second. */
static void fill_maps(TH_CASE, FIXTURE_DATA(restart) *self, struct stage_map *maps[2])
{
	maps[0] = NUMBERS(CTX, "plain");
	maps[1] = NUMBERS(CTX, "timed", .ttl = 1000 * STAGE_SEC);
	for (int i = 0; i < 2; i++)
		for (int64_t key = 0; key < NR_KEYS; key++)
			ASSERT_OK(stage_put(maps[i], key, &NUMBER(key), 1, NULL));
}

/* Takes all that is in the map, which must be the keys from @first up to @end. */
static void expect_keys(TH_CASE, struct stage_map *map, int64_t first, int64_t end)
{
	ASSERT_EQ(end - first, stage_size(map));
	for (int64_t key = first; key < end; key++) {
		struct stage_tuple *tuple;

		ASSERT_OK(stage_popitem(map, NOWAIT, &tuple));
		EXPECT_EQ(key, tuple->key);
		EXPECT_EQ(key, number_at(tuple, 0));
		stage_tuple_release(tuple);
	}
}

/* What a consumer may have of a map's first six keys: taken, or still in its ring. */
struct reads {
	struct stage_tuple *tuple;
	struct stage_batch *batch;
	struct stage_ring *ring;
};

static void read_ahead(TH_CASE, struct stage_ring *ring, struct stage_map *map)
{
	ASSERT_OK(stage_prep_popitem(ring_sqe(_metadata, ring, 1), map, NULL));
	ASSERT_OK(stage_prep_pop_batch(ring_sqe(_metadata, ring, 2), map, PAIR, NULL));
	ASSERT_OK(stage_ring_submit_and_wait(ring, 2, 0));
}

static void read_six(TH_CASE, struct stage_ctx *ctx, struct stage_map *map, struct reads *reads)
{
	ASSERT_OK(stage_popitem(map, NULL, &reads->tuple));
	ASSERT_OK(stage_pop_batch(map, PAIR, NULL, &reads->batch));
	ASSERT_OK(stage_ring_new_opts(ctx, 2, NULL, &reads->ring));
	read_ahead(_metadata, reads->ring, map);
}

/* The last first, so that their order cannot come from that of the returns. */
static void undo_reads(TH_CASE, struct stage_map *map, struct reads *reads)
{
	stage_ring_free(reads->ring);
	ASSERT_OK(stage_return_batch(map, reads->batch));
	ASSERT_OK(stage_return(map, reads->tuple));
	stage_batch_release(reads->batch);
	stage_tuple_release(reads->tuple);
}

/* Returns once the context has reached the second server. */
static void restart(TH_CASE, FIXTURE_DATA(restart) *self)
{
	STOP_FIRST(true);
	START_SECOND();
	ASSERT_EQ(0, stage_size(self->map));
}

static void use_snapshot(TH_CASE, FIXTURE_DATA(restart) *self, const char *path, bool saves)
{
	struct stage_ctx *local;

	ASSERT_OK(stage_open(self->name, NULL, &local));
	ASSERT_OK(saves ? stage_save(local, path, NULL) : stage_restore(local, path, NULL));
	stage_close(local);
}

TEST_F(restart, reads_are_undone_in_an_empty_map)
{
	struct stage_map *maps[2];
	struct reads reads[2];

	fill_maps(_metadata, self, maps);
	for (int i = 0; i < 2; i++)
		read_six(_metadata, CTX, maps[i], &reads[i]);
	restart(_metadata, self);
	for (int i = 0; i < 2; i++) {
		undo_reads(_metadata, maps[i], &reads[i]);
		expect_keys(_metadata, maps[i], 0, 6);
	}
}

TEST_F(restart, reads_get_their_old_positions_in_a_restored_map)
{
	char path[] = "/tmp/libstage-test-XXXXXX";
	struct stage_map *maps[2];
	struct reads reads[2];

	close(mkstemp(path));
	fill_maps(_metadata, self, maps);
	for (int i = 0; i < 2; i++)
		read_six(_metadata, CTX, maps[i], &reads[i]);
	use_snapshot(_metadata, self, path, true);
	restart(_metadata, self);
	use_snapshot(_metadata, self, path, false);
	unlink(path);
	for (int i = 0; i < 2; i++) {
		undo_reads(_metadata, maps[i], &reads[i]);
		expect_keys(_metadata, maps[i], 0, NR_KEYS);
	}
}

TEST_F(restart, a_clear_of_the_new_map_drops_what_the_old_one_gave)
{
	struct stage_map *maps[2];
	struct reads reads;

	fill_maps(_metadata, self, maps);
	read_six(_metadata, CTX, maps[1], &reads);
	restart(_metadata, self);
	ASSERT_OK(stage_clear(maps[1]));
	undo_reads(_metadata, maps[1], &reads);
	EXPECT_EQ(0, stage_size(maps[1]));
}

TEST_F(restart, reads_outlast_their_handle_whether_it_closes_before_or_after)
{
	struct stage_ring *ring;
	struct stage_map *maps[2];

	fill_maps(_metadata, self, maps);
	ASSERT_OK(stage_ring_new_opts(CTX, 4, NULL, &ring));
	for (int i = 0; i < 2; i++) {
		read_ahead(_metadata, ring, maps[i]);
		ASSERT_OK(stage_ring_submit_and_wait(ring, 2 * (i + 1), 0));
	}
	stage_map_close(maps[0]);
	restart(_metadata, self);
	stage_map_close(maps[1]);
	stage_ring_free(ring);
	expect_keys(_metadata, NUMBERS(CTX, "plain"), 0, 3);
	maps[1] = NUMBERS(CTX, "timed", .ttl = 1000 * STAGE_SEC);
	expect_keys(_metadata, maps[1], 0, 3);
	EXPECT_EQ(1, map_stats(_metadata, maps[1]).handles);
}

/* A ring of stage_ring_new() drops its pops, and undoes a batch by a request of its own. */
TEST_F(restart, a_batch_goes_back_from_a_ring_that_drops_pops)
{
	struct stage_map *maps[2];

	fill_maps(_metadata, self, maps);
	read_ahead(_metadata, self->ring, maps[0]);
	restart(_metadata, self);
	stage_ring_free(self->ring);
	expect_keys(_metadata, maps[0], 1, 3);
}

TEST_F(restart, a_closed_handle_with_nothing_to_go_back_makes_no_map)
{
	struct stage_map *maps[2];

	fill_maps(_metadata, self, maps);
	read_ahead(_metadata, self->ring, maps[0]);
	stage_map_close(maps[0]);
	stage_ring_free(self->ring);
	restart(_metadata, self);
	EXPECT_EQ(-ENOENT, stage_map_open(CTX, "plain", NULL, NULL, &maps[0]));
}

TEST_HARNESS_MAIN
