/*
 * Posted puts: a handle queues them on a ring of its own, and reads their completions later.
 *
 * The server starts and parks them like any others. So a later call only has to start after them,
 * which it asks for on its own ring, and it never waits for the thread that holds the window.
 */
#pragma once

#include "client/posted.h"
#include "client/prep/prep.h"
#include "io/wait/mutex.h"

/* A copy of the keys of a batch in flight, for its late error. */
struct batch_keys {
	struct list link;
	uint32_t nr;
	int64_t keys[];
};

struct posted {
	struct stage_map *map;
	struct stage_ring *ring; /* NULL if the server is too old */
	uint64_t window_bytes, most_unstarted;
	struct list link; /* in @all */

	_Alignas(64) struct mutex lock; /* guards the ring and all that follows */
	bool stalled;			/* atomic: the lock's holder sleeps */
	bool paused;			/* atomic: puts wait for their answers */
	bool overdrawn;			/* the pool was past its limit at a put */
	uint32_t window;		/* the most puts in flight */
	uint64_t batch_fields;		/* those of the last put, if that was a batch */
	struct list errors, batches;
	/* Payload bytes in buffers: of all puts so far, and of those before each in the window. */
	uint64_t bytes, bytes_before[STAGE_MAX_POSTED];
};

/* The user_data of an append. A put's is its key, and a batch's its first. */
#define APPENDED ((uint64_t)INT64_MIN)

/* late.c. All are called with the lock. */
/* Sees the completions that have come, and returns the oldest late error. */
int window_reap(struct posted *posted);
/* If @res says that the server is gone, adds the unanswered puts to the message. */
__cold int window_blame_unanswered(struct posted *posted, int res);
int window_copy_keys(struct posted *posted, const struct batch_put *put, struct batch_keys **copyp);
/* @batch may be NULL. */
void window_forget_batch(struct batch_keys *batch);
void window_forget_all(struct posted *posted);

/* wait.c */
/* Fails as a call with @opts does when it may wait no longer. */
int window_would_wait(const struct posted *posted, const struct stage_opts *opts);
/* With the lock, waits until no more than @nr puts are in flight, and @bytes more fit. */
int window_wait_for_room(struct posted *posted, unsigned int nr, uint64_t bytes,
			 const struct stage_opts *opts);
/* Has the server admit the puts past the bounds. It needs no lock. */
int window_admit_all(struct posted *posted, const struct stage_opts *opts);
/* Notes that the server has let the peer timeout pass. */
void window_note_silence(struct posted *posted);

/* Work under the lock, which has done nothing if it gives -ETIMEDOUT or -EINTR. */
typedef int window_step_fn(struct posted *posted, const struct stage_opts *opts, const void *arg);
/*
 * Takes the lock for @step. It goes in slices, since the thread's interrupt check may need the lock
 * too.
 */
int window_in_slices(struct posted *posted, const struct stage_opts *opts, window_step_fn *step,
		     const void *arg);

static inline int window_read_arguments(const struct stage_map *map, struct stage_opts *opts,
					const struct stage_opts *given, uint32_t flags)
{
	int ret = map ? ctx_check_owner(map->ctx) : fail(-EINVAL, "the map is NULL");

	return ret ?: opts_read(opts, given, flags, false);
}
