/* The saves and restores that clients ask for. The server opens no file on their behalf. */
#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "io/fd.h"
#include "server/sched/lock.h"
#include "server/snapshot/job.h"
#include "server/snapshot/snapshots.h"

#define MAX_REQUEST (sizeof(STAGE_SAVE_REQUEST) + STAGE_MAX_MAPS * (size_t)(STAGE_MAX_NAME + 1))

int snapshots_init(struct server *server, int io)
{
	server->snapshots = calloc(1, sizeof(*server->snapshots));
	if (!server->snapshots)
		return fail_nomem();
	server->snapshots->io = io;
	return 0;
}

void snapshots_stop(struct server *server)
{
	struct snapshots *snapshots = server->snapshots;

	if (!snapshots)
		return;
	server_lock(server);
	store_relaxed(&snapshots->stopped, true);
	server_unlock(server);
	worker_stop(snapshots->worker);
	snapshots->worker = NULL;
}

/*
 * Returns the request's length. That the client has written it shows that this is an ordinary file,
 * and none of those in which the kernel takes orders with the privileges of the writer.
 */
static int read_request(int file, char **requestp)
{
	const size_t lead = sizeof(STAGE_SAVE_REQUEST);
	struct stat info;

	if (fstat(file, &info) || !S_ISREG(info.st_mode) || info.st_mode & (S_ISUID | S_ISGID) ||
	    (size_t)info.st_size < lead || (size_t)info.st_size > MAX_REQUEST ||
	    (fcntl(file, F_GETFL) & (O_ACCMODE | O_APPEND)) != O_RDWR)
		return fail(-EINVAL, "the file holds no request to save");
	*requestp = malloc(info.st_size);
	if (!*requestp)
		return fail_nomem();
	if (pread(file, *requestp, info.st_size, 0) != info.st_size ||
	    memcmp(*requestp, STAGE_SAVE_REQUEST, lead) != 0 || (*requestp)[info.st_size - 1])
		return fail(-EINVAL, "the file holds no request to save");
	return (int)info.st_size;
}

static int save_maps(struct job *job)
{
	const size_t lead = sizeof(STAGE_SAVE_REQUEST);
	struct capture *capture = NULL;
	char *request = NULL;
	int ret = read_request(job->file, &request);

	if (ret >= 0)
		ret = capture_maps(job, request + lead, ret - lead, &capture);
	free(request);
	if (!ret)
		ret = capture_write(capture);
	capture_free(capture);
	return ret;
}

static void job_free(struct job *job)
{
	fd_close(job->file);
	fd_close(job->channel);
	free(job);
}

static void run(struct task *task)
{
	struct job *job = container_of(task, struct job, task);
	int ret = job_report(job);

	if (!ret)
		ret = job->status.flags & STAGE_SNAPSHOT_RESTORE ? restore_maps(job) :
								   save_maps(job);
	job_report_end(job, ret);
	job_free(job);
}

/* Returns the client's end. */
static int open_channel(struct job *job)
{
	int ends[2] = { -1, -1 };

	fd_lock();
	if (!socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends)) {
		ends[0] = fd_register(ends[0]);
		ends[1] = fd_register(ends[1]);
	}
	fd_unlock();
	job->channel = ends[0];
	if (ends[0] >= 0 && ends[1] >= 0)
		return ends[1];
	fd_close(ends[1]);
	return fail_errno("cannot create a socket");
}

static int enqueue(struct job *job)
{
	struct snapshots *snapshots = job->server->snapshots;
	struct server *server = job->server;
	int ret;

	server_lock(server);
	ret = snapshots->stopped ? fail(-ECONNRESET, "the server is ending") :
				   worker_start(&snapshots->worker, "stage-snapshot");
	if (!ret)
		worker_add(snapshots->worker, &job->task, run);
	server_unlock(server);
	return ret;
}

int server_begin_snapshot(struct server *server, enum stage_msg_type type, int file)
{
	struct job *job = calloc(1, sizeof(*job));
	int channel, ret;

	if (!job)
		return fail_nomem();
	job->server = server;
	job->channel = -1;
	job->status.flags = type == STAGE_MSG_RESTORE ? STAGE_SNAPSHOT_RESTORE : 0;
	job->file = fd_own(fcntl(file, F_DUPFD_CLOEXEC, 0));
	channel = job->file < 0 ? fail_errno("cannot take the file") : open_channel(job);
	ret = channel < 0 ? channel : enqueue(job);
	if (!ret)
		return channel;
	fd_close(channel);
	job_free(job);
	return ret;
}
