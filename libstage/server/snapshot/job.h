/*
 * A save or a restore. It runs on a thread of its own, one job at a time, and takes the server's
 * lock for a slice at a time.
 */
#pragma once

#include "server/maps.h"
#include "server/snapshot/snapshots.h"
#include "server/snapshot/stream.h"
#include "threads/worker.h"

struct job {
	struct task task;
	struct server *server;
	int file;
	int channel; /* to the client that asked for it, or -1 */
	/* Without a channel. */
	stage_snapshot_fn *progress;
	void *progress_arg;
	uint64_t next_report;
	struct stage_snapshot_status status;
};

/* Without the lock. Reports now and then, and fails once the job is to stop. */
int job_report(struct job *job);
/* Keeps the first error's message, which giving up the lock could replace. Returns @res. */
int job_note(struct job *job, int res);
void job_report_end(struct job *job, int res);

/* These two give up the lock for a while. The first does so only if the slice is over. */
int job_step(struct job *job);
/* For what other threads have to finish first. */
int job_pause(struct job *job);

/* Waits until no change to a map is half done, so that it may be frozen. It may be removed. */
int job_await_calm(struct job *job, struct named_map *named);
/* Thaws the map if it is frozen, and drops a reference. */
void job_let_go(struct named_map *named);

/* capture.c and save.c. @names is @len bytes of names with their NULs; none means all maps. */
struct capture;
int capture_maps(struct job *job, const char *names, size_t len, struct capture **capturep);
/* It may be repeated if the capture is the maps' only copy. */
int capture_write(struct capture *capture);
/* Takes NULL. */
void capture_free(struct capture *capture);

/* restore.c */
int restore_maps(struct job *job);
