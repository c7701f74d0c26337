/* What tests of a live server share: the server, child processes, and maps of plain numbers. */
#pragma once

#include <stage.h>
#include <sys/types.h>

#include "support/expect-error.h"

/* Every helper here takes the running case first, and ends it if anything unexpected happens. */
#define TH_CASE struct __test_metadata *_metadata

/* Asserts that @call does not fail, and shows the library's message if it does. */
#define ASSERT_OK(call)                                   \
	do {                                              \
		ASSERT_LE(0, call)                        \
		{                                         \
			TH_LOG("%s", stage_last_error()); \
		}                                         \
	} while (0)

/* Waits for something that happens by itself. If it never does, the case's timeout fails it. */
#define WAIT_UNTIL(condition) \
	while (!(condition))  \
	rig_pause()
void rig_pause(void);

/* A server, hosted by this process or by a child, and a context on it. */
struct rig {
	struct stage_ctx *ctx;
	pid_t server; /* 0 if hosted here */
	int stop_fd;
	uint32_t flags;
	char endpoint[64];
};

/* @opts, which may be NULL, are the server's. Its flags go to every context too. */
void rig_open(TH_CASE, struct rig *rig, bool remote, const struct stage_open_opts *opts);
/* Another context on that server, as for a child process. */
struct stage_ctx *rig_connect(TH_CASE, const struct rig *rig);
void rig_kill_server(TH_CASE, struct rig *rig);
void rig_close(TH_CASE, struct rig *rig);

/* A fixture whose cases see self->rig, and run against each kind of server. */
#define RIG_FIXTURE(name, ...) RIG_FIXTURE_WITH(name, rig_open, rig_close, __VA_ARGS__)
#define RIG_FIXTURE_WITH(name, open, close, ...)                \
	FIXTURE(name)                                           \
	{                                                       \
		struct rig rig;                                 \
	};                                                      \
	FIXTURE_VARIANT(name)                                   \
	{                                                       \
		bool remote;                                    \
	};                                                      \
	FIXTURE_SETUP(name)                                     \
	{                                                       \
		open(_metadata, &self->rig, variant->remote,    \
		     STAGE_OPTS(stage_open_opts, __VA_ARGS__)); \
	}                                                       \
	FIXTURE_TEARDOWN(name)                                  \
	{                                                       \
		close(_metadata, &self->rig);                   \
	}                                                       \
	FIXTURE_VARIANT_ADD(name, hosted){ .remote = false };   \
	FIXTURE_VARIANT_ADD(name, remote)                       \
	{                                                       \
		.remote = true                                  \
	}

/* Returns 0 in the child, which ends with child_exit(). */
pid_t child_fork(TH_CASE);
__attribute__((noreturn)) void child_exit(void);
void child_wait(TH_CASE, pid_t pid);
/* Sends SIGKILL and reaps it. */
void child_kill(TH_CASE, pid_t pid);

/* Opens a map whose fields are all int64. @desc gives the rest; one field by default. */
struct stage_map *numbers_open(TH_CASE, struct stage_ctx *ctx, const char *name,
			       struct stage_map_desc desc);
#define NUMBERS(ctx, name, ...) \
	numbers_open(_metadata, ctx, name, (struct stage_map_desc){ __VA_ARGS__ })

#define OPTS(...) STAGE_OPTS(stage_opts, __VA_ARGS__)
#define NOWAIT	  OPTS(.flags = STAGE_NOWAIT)

/* A scalar, and a vector of @nr zeros (at most 8192). Both last until the block ends. */
#define NUMBER(value) ((struct stage_tensor){ .data = &(int64_t){ value }, .dtype = STAGE_INT64 })
#define ZEROS(nr) \
	((struct stage_tensor){ .data = rig_zeros, STAGE_SHAPE(nr), .dtype = STAGE_INT64 })
extern int64_t rig_zeros[8192];

/* The first element of a tuple's @index-th tensor. */
int64_t number_at(const struct stage_tuple *tuple, unsigned int index);
/* Pops one field, or all if @opts says so, and returns the first number. */
int64_t number_pop(TH_CASE, struct stage_map *map, int64_t key, const struct stage_opts *opts);

struct stage_map_stats map_stats(TH_CASE, struct stage_map *map);
struct stage_pool_stats pool_stats(TH_CASE, struct stage_ctx *ctx);
struct stage_server_stats server_stats(TH_CASE, struct stage_ctx *ctx);

struct stage_ring *ring_new(TH_CASE, struct stage_ctx *ctx, unsigned int entries);
/* An SQE with its user_data set. */
struct stage_sqe *ring_sqe(TH_CASE, struct stage_ring *ring, uint64_t user_data);
/* Waits for the next completion, copies it and marks it seen. */
struct stage_cqe ring_reap(TH_CASE, struct stage_ring *ring);
/* Submits, and checks that nothing completes: all that was submitted is then parked. */
void ring_expect_parked(TH_CASE, struct stage_ring *ring);

/* The next completion has this user_data and this result. */
#define EXPECT_CQE(ring, tag, result)                               \
	do {                                                        \
		struct stage_cqe cqe_ = ring_reap(_metadata, ring); \
                                                                    \
		EXPECT_EQ(tag, cqe_.user_data);                     \
		EXPECT_EQ(result, cqe_.res);                        \
	} while (0)
