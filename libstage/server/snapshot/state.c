/*
 * The state that outlasts a server: a snapshot in a folder that the server has locked.
 *
 * It is removed before any client is served, so that it is never restored twice. It is taken at the
 * instant at which the rings stop, so it holds the effects of exactly those requests that were
 * answered. By the time that it is written the maps are gone, so a write that fails is tried again.
 */
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "io/fd.h"
#include "io/new_file.h"
#include "server/batch/put.h"
#include "server/gpu/gpu.h"
#include "server/sched/lock.h"
#include "server/snapshot/capture.h"
#include "server/snapshot/snapshots.h"

#define STATE_NAME "maps.stage"
/* Between tries to save. Each may fill the disk for a moment, so they get rarer. */
#define FIRST_PAUSE_MS	 125
#define LONGEST_PAUSE_MS 8000

struct state {
	struct job job;
	int folder;
	char *folder_path, *path; /* both absolute */
	struct capture *capture;
	int (*step)(struct state *state);
};

static void run_step(struct task *task)
{
	struct state *state = container_of(task, struct state, job.task);

	job_note(&state->job, state->step(state));
}

/* On a thread that no signal reaches, and whose io_uring then interrupts nobody. */
static int run(struct state *state, int (*step)(struct state *state))
{
	const struct stage_snapshot_status *status = &state->job.status;
	struct worker *worker = NULL;

	state->step = step;
	if (worker_start(&worker, "stage-snapshot"))
		run_step(&state->job.task);
	else
		worker_add(worker, &state->job.task, run_step);
	worker_stop(worker);
	return status->res ? fail(status->res, "%s", status->message) : 0;
}

static void state_free(struct state *state)
{
	fd_close(state->folder);
	free(state->folder_path);
	free(state->path);
	free(state);
}

/* Creates the folder if need be. Returns its descriptor, which holds the lock. */
static int lock_folder(const char *path)
{
	int folder, ret;

	if (mkdir(path, 0700) && errno != EEXIST)
		return fail_errno("cannot create the state's folder \"%s\"", path);
	folder = fd_own(open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
	if (folder < 0)
		return fail_errno("cannot open the state's folder \"%s\"", path);
	if (!flock(folder, LOCK_EX | LOCK_NB))
		return folder;
	if (errno == EWOULDBLOCK)
		ret = fail(-EBUSY,
			   "another server keeps its state in \"%s\", or is still saving it", path);
	else
		ret = fail_errno("cannot lock the state's folder \"%s\"", path);
	fd_close(folder);
	return ret;
}

/* Tries a file at once, so that a folder that cannot be written is not found out too late. */
static int open_folder(struct state *state, const char *folder)
{
	struct new_file trial;
	int ret = lock_folder(folder);

	if (ret < 0)
		return ret;
	state->folder = ret;
	state->folder_path = realpath(folder, NULL);
	if (!state->folder_path || asprintf(&state->path, "%s/" STATE_NAME, state->folder_path) < 0)
		state->path = NULL;
	if (!state->path)
		return fail_errno("cannot find the state's folder \"%s\"", folder);
	ret = new_file_open(&trial, state->path);
	new_file_close(&trial);
	return ret;
}

static int restore(struct state *state)
{
	struct job *job = &state->job;
	int ret = restore_maps(job);

	if (ret)
		return ret;
	if (unlinkat(state->folder, STATE_NAME, 0))
		return fail_errno("cannot remove it");
	/* Failing here would lose the maps, which are now nowhere else. */
	fsync(state->folder);
	return 0;
}

static int restore_if_there(struct state *state)
{
	struct job *job = &state->job;
	int ret;

	job->file = fd_own(openat(state->folder, STATE_NAME, O_RDONLY | O_CLOEXEC));
	if (job->file < 0)
		return errno == ENOENT ? 0 : fail_errno("cannot read \"%s\"", state->path);
	job->status.flags = STAGE_SNAPSHOT_RESTORE;
	ret = run(state, restore);
	fd_close(job->file);
	if (ret)
		return fail(ret, "cannot restore \"%s\": %s; %smove it away to start without it",
			    state->path, stage_last_error(),
			    ret == -ENOMEM ? "raise the pool's limit, or " : "");
	job->server->snapshots->restored = true;
	job_report_end(job, 0);
	return 0;
}

int state_restore(struct server *server, const struct stage_open_opts *opts)
{
	struct state *state;
	int ret;

	if (!opts->state)
		return 0;
	state = malloc(sizeof(*state));
	if (!state)
		return fail_nomem();
	*state = (struct state){ { .server = server, .channel = -1 }, .folder = -1 };
	state->job.progress = opts->state_progress;
	state->job.progress_arg = opts->state_progress_arg;
	ret = open_folder(state, opts->state);
	if (!ret)
		ret = restore_if_there(state);
	if (ret) {
		state_free(state);
		return ret;
	}
	state->job.status = (struct stage_snapshot_status){ 0 };
	server->snapshots->state = state;
	return 0;
}

static struct state *state_of(const struct server *server)
{
	return server->snapshots ? server->snapshots->state : NULL;
}

bool state_was_restored(const struct conn *conn)
{
	return conn->server->snapshots->restored;
}

void state_expect_end(struct conn *conn)
{
	struct server *server = conn->server;
	struct named_map *named;

	if (conn != server->owner || !state_of(server))
		return;
	server_lock(server);
	server->snapshots->saves_soon = true;
	for (uint64_t id = 0; (named = id_table_next(&server->maps, &id));) {
		named->refs++;
		while (put_batches_finish_begun(named))
			job_pause(&state_of(server)->job);
		named_map_unref(named);
	}
	server_unlock(server);
}

void state_hold_maps(struct server *server)
{
	struct named_map *named;

	if (!state_of(server))
		return;
	server_lock(server);
	for (uint64_t id = 0; (named = id_table_next(&server->maps, &id));)
		named->nr_holds++;
	server_unlock(server);
}

void state_await_copies(struct server *server)
{
	while (state_of(server) && server->gpus->nr_jobs) {
		job_pause(&state_of(server)->job);
		chores_finish(server);
	}
}

void state_capture(struct server *server)
{
	struct state *state = state_of(server);

	if (state)
		job_note(&state->job, capture_maps(&state->job, "", 0, &state->capture));
}

/* The folder may have been removed or replaced, and another server may have used the new one. */
static int regain_folder(struct state *state)
{
	struct stat locked, named;
	int folder;

	if (!fstat(state->folder, &locked) && !stat(state->folder_path, &named) &&
	    locked.st_dev == named.st_dev && locked.st_ino == named.st_ino)
		return 0;
	folder = lock_folder(state->folder_path);
	if (folder < 0)
		return folder;
	if (!faccessat(folder, STATE_NAME, F_OK, 0)) {
		fd_close(folder);
		return fail(-EEXIST, "\"%s\" holds another server's state", state->path);
	}
	fd_close(state->folder);
	state->folder = folder;
	return 0;
}

static int write_once(struct state *state)
{
	struct new_file file;
	int ret = regain_folder(state);

	if (ret)
		return ret;
	ret = new_file_open(&file, state->path);
	state->job.file = file.fd;
	if (!ret)
		ret = capture_write(state->capture);
	if (!ret)
		ret = new_file_commit(&file);
	new_file_close(&file);
	return ret;
}

/* Tries until it succeeds or the owner gives up. One that cannot be asked is not kept waiting. */
static int write_capture(struct state *state)
{
	struct job *job = &state->job;
	int pause = FIRST_PAUSE_MS;

	state->capture->only_copy = true;
	while (job_note(job, write_once(state)) && job->progress &&
	       !job->progress(&job->status, job->progress_arg)) {
		poll(NULL, 0, pause);
		pause *= pause < LONGEST_PAUSE_MS ? 2 : 1;
		job->status.res = 0;
		job->status.done = 0;
	}
	capture_free(state->capture);
	return job->status.res;
}

void state_write(struct server *server)
{
	struct state *state = state_of(server);

	if (!state)
		return;
	if (state->capture)
		run(state, write_capture);
	job_report_end(&state->job, 0);
	state_free(state);
	server->snapshots->state = NULL;
}
