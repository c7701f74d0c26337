#include "server/snapshot/job.h"

#include <linux/sockios.h>
#include <poll.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "map/image/image.h"
#include "server/sched/lock.h"

#define REPORT_INTERVAL (50 * STAGE_MSEC)
#define PAUSE_USEC	200

static void send_status(struct job *job)
{
	if (job->channel >= 0)
		socket_send(job->channel, &job->status, sizeof(job->status), NULL);
	else if (job->progress)
		job->progress(&job->status, job->progress_arg);
}

static int check_wanted(const struct job *job)
{
	struct pollfd channel = { job->channel, POLLIN };

	if (job->channel < 0)
		return 0;
	if (load_relaxed(&job->server->snapshots->stopped))
		return fail(-ECONNRESET, "the server is ending");
	return poll(&channel, 1, 0) > 0 ? fail(-ECANCELED, "its client has given up") : 0;
}

int job_report(struct job *job)
{
	int unread = 0;

	if (deadline_passed(job->next_report) || !job->next_report) {
		job->next_report = stage_deadline(REPORT_INTERVAL);
		/* Reports must not pile up, or the last might find no room. */
		if (job->channel < 0 || (!ioctl(job->channel, SIOCOUTQ, &unread) && !unread))
			send_status(job);
	}
	return check_wanted(job);
}

int job_note(struct job *job, int res)
{
	if (res && !job->status.res) {
		job->status.res = res;
		snprintf(job->status.message, sizeof(job->status.message), "%s",
			 stage_last_error());
	}
	return res;
}

void job_report_end(struct job *job, int res)
{
	job_note(job, res);
	job->status.flags |= STAGE_SNAPSHOT_ENDED;
	send_status(job);
}

int job_step(struct job *job)
{
	int ret;

	if (slice_step(&job->server->slice))
		return 0;
	server_unlock(job->server);
	ret = job_report(job);
	server_lock(job->server);
	return ret;
}

int job_pause(struct job *job)
{
	int ret;

	/* The server's thread does not run while the state is restored or saved. */
	chores_run(job->server);
	server_unlock(job->server);
	usleep(PAUSE_USEC);
	ret = job_report(job);
	server_lock(job->server);
	return ret;
}

static bool is_calm(const struct named_map *named)
{
	/* A server that saves its state holds all maps itself. */
	return !named->map.busy && !named->nr_returning &&
	       (named->server->snapshots->stopped || !named_map_is_held(named));
}

int job_await_calm(struct job *job, struct named_map *named)
{
	int ret = 0;

	while (!ret && named->id && !named->map.frozen && !is_calm(named)) {
		/* Hold new requests back, or a stream of large batches would leave no gap. */
		named->nr_holds++;
		ret = job_pause(job);
		named->nr_holds--;
	}
	return ret;
}

void job_let_go(struct named_map *named)
{
	if (named->map.frozen)
		map_thaw(&named->map);
	named_map_unref(named);
}
