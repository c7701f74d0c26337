/* A dead consumer takes nothing with it that it had not been given while alive. */
#include <dirent.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/wait.h>

#include "support/parcel.h"

/* With a hosted server the host makes the puts, and with a remote one another process does. */
RIG_FIXTURE(reader);

#define KEY 5

enum manner {
	PARKED,		  /* asleep in a blocking call, which the server has parked */
	PARKED_AND_AWAKE, /* parked, while its owner is busy elsewhere */
	PARKED_AND_CLONED,
	JUST_SUBMITTED, /* the server may not even have seen it */
};

static void wait_for_key(TH_CASE, struct rig *rig, enum manner manner, atomic_int *submitted)
{
	struct stage_ctx *ctx = rig_connect(_metadata, rig);
	struct stage_map *map = NUMBERS(ctx, "m");
	struct stage_ring *ring = ring_new(_metadata, ctx, 1);

	if (manner == PARKED) {
		*submitted = 1;
		number_pop(_metadata, map, KEY, NULL);
	}
	if (manner == PARKED_AND_CLONED)
		clone_lingerer(_metadata);
	/* A ring that has been used is one that a host looks at. */
	ring_expect_parked(_metadata, ring);
	ASSERT_OK(stage_prep_pop(ring_sqe(_metadata, ring, 1), map, KEY, NULL));
	ASSERT_OK(stage_ring_submit(ring));
	if (manner == JUST_SUBMITTED)
		raise(SIGKILL);
	child_linger(submitted);
}

static void kill_then_put(TH_CASE, struct rig *rig, enum manner manner)
{
	struct stage_map *map = NUMBERS(rig->ctx, "m");
	atomic_int *submitted = SHARED(atomic_int);
	int rounds = number_from_env("STAGE_TEST_KILLS", 25);

	for (int round = 0; round < rounds; round++) {
		pid_t reader;

		*submitted = 0;
		reader = child_fork(_metadata);
		if (!reader)
			wait_for_key(_metadata, rig, manner, submitted);
		if (manner == JUST_SUBMITTED) {
			ASSERT_EQ(reader, waitpid(reader, NULL, 0));
		} else {
			WAIT_UNTIL(*submitted && map_stats(_metadata, map).parked_reads);
			child_kill(_metadata, reader);
		}
		ASSERT_OK(stage_put(map, KEY, &NUMBER(round), 1, NULL));
		/* Every other round, the server first gets to serve all that the reader left. */
		if (round % 2)
			WAIT_UNTIL(map_stats(_metadata, map).handles == 1);
		ASSERT_EQ(round, number_pop(_metadata, map, KEY, NOWAIT));
		WAIT_UNTIL(map_stats(_metadata, map).handles == 1);
	}
}

TEST_F(reader, put_passes_one_killed_asleep)
{
	kill_then_put(_metadata, &self->rig, PARKED);
}

TEST_F(reader, put_passes_one_killed_awake)
{
	kill_then_put(_metadata, &self->rig, PARKED_AND_AWAKE);
}

TEST_F(reader, put_passes_one_whose_clone_holds_its_descriptors)
{
	kill_then_put(_metadata, &self->rig, PARKED_AND_CLONED);
}

TEST_F(reader, put_passes_one_killed_as_it_submits)
{
	kill_then_put(_metadata, &self->rig, JUST_SUBMITTED);
}

/* All on one CPU, where the server's thread runs only when no other wants to. */
static void hold_back_server_thread(TH_CASE)
{
	DIR *tasks = opendir("/proc/self/task");
	cpu_set_t cpu;

	ASSERT_TRUE(tasks);
	CPU_ZERO(&cpu);
	CPU_SET(sched_getcpu(), &cpu);
	for (const struct dirent *task; (task = readdir(tasks));) {
		pid_t tid = strtol(task->d_name, NULL, 10);

		ASSERT_EQ(0, sched_setaffinity(tid, sizeof(cpu), &cpu));
		if (tid && tid != gettid())
			ASSERT_EQ(0,
				  sched_setscheduler(tid, SCHED_IDLE, &(struct sched_param){ 0 }));
	}
	closedir(tasks);
}

/*
 * A host that waits serves other rings, and may find a dead reader's pop before it hears of the
 * death.
 */
TEST(host_does_not_start_a_dead_reader_s_pop)
{
	struct stage_tuple *tuple;
	struct stage_map *map;
	struct rig rig;

	rig_open(_metadata, &rig, false, NULL);
	map = NUMBERS(rig.ctx, "m");
	hold_back_server_thread(_metadata);
	for (int round = 0; round < 10; round++) {
		pid_t reader = child_fork(_metadata);

		if (!reader)
			wait_for_key(_metadata, &rig, JUST_SUBMITTED, NULL);
		ASSERT_EQ(reader, waitpid(reader, NULL, 0));
		ASSERT_OK(stage_put(map, KEY, &NUMBER(round), 1, NULL));
		EXPECT_EQ(-ETIMEDOUT,
			  stage_pop(map, KEY + 1, OPTS(.deadline = stage_deadline(STAGE_MSEC)),
				    &tuple));
		ASSERT_EQ(round, number_pop(_metadata, map, KEY, NOWAIT));
		WAIT_UNTIL(map_stats(_metadata, map).handles == 1);
	}
	rig_close(_metadata, &rig);
}

TEST_F(reader, lease_returns_to_its_place_and_counts_the_delivery)
{
	struct stage_map *map = NUMBERS(self->rig.ctx, "m");
	struct stage_tuple *tuple;

	ASSERT_OK(stage_put(map, 9, &ZEROS(8192), 1, NULL));
	ASSERT_OK(stage_put(map, 1, &NUMBER(1), 1, NULL));
	for (int deaths = 0; deaths < 3; deaths++) {
		atomic_int *delivered = SHARED(atomic_int);
		pid_t reader = child_fork(_metadata);

		if (!reader) {
			map = NUMBERS(rig_connect(_metadata, &self->rig), "m");
			ASSERT_OK(stage_leaseitem(map, NULL, &tuple));
			child_linger(delivered);
		}
		/* A lease that is granted, but has not reached its caller, would not count. */
		WAIT_UNTIL(*delivered);
		child_kill(_metadata, reader);
		WAIT_UNTIL(!map_stats(_metadata, map).leased_keys);
	}
	ASSERT_OK(stage_leaseitem(map, NOWAIT, &tuple));
	EXPECT_EQ(9, tuple->key);
	EXPECT_EQ(4, tuple->deliveries);
	ASSERT_OK(stage_ack(map, tuple->token));
	stage_tuple_release(tuple);
	EXPECT_EQ(0, pool_stats(_metadata, self->rig.ctx).buffers);
}

TEST_HARNESS_MAIN
