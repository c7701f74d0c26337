/* Saving and restoring: open the file, hand it to the server, and wait for its reports. */
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/context.h"
#include "core/clock.h"
#include "core/description.h"
#include "core/opts.h"
#include "io/new_file.h"
#include "io/socket.h"
#include "server/server.h"

#define REPORT_INTERVAL (100 * STAGE_MSEC)

struct transfer {
	struct stage_ctx *ctx;
	struct stage_snapshot_opts opts;
	enum stage_msg_type type;
	int channel;
	struct stage_snapshot_status status;
};

/* Waits for a report, or until @until. Only an error that is not the server's is returned. */
static int receive_status(struct transfer *transfer, uint64_t until)
{
	struct pollfd channel = { transfer->channel, POLLIN };
	struct timespec left = time_until(until);
	struct stage_snapshot_status status;
	int ret;

	if (ppoll(&channel, 1, &left, NULL) < 0)
		return fail_errno("the wait was given up");
	ret = socket_recv(transfer->channel, &status, sizeof(status), NULL);
	if (ret == -EAGAIN)
		return 0;
	if (ret < (int)sizeof(status))
		return fail(-ECONNRESET, "the server at \"%s\" has ended",
			    transfer->ctx->endpoint.text);
	status.message[sizeof(status.message) - 1] = '\0';
	transfer->status = status;
	return 0;
}

static bool has_ended(const struct transfer *transfer)
{
	return transfer->status.flags & STAGE_SNAPSHOT_ENDED;
}

static int await_end(struct transfer *transfer)
{
	const struct stage_snapshot_opts *opts = &transfer->opts;
	bool restarts = opts->progress || transfer->ctx->flags & STAGE_OPEN_RESTART;

	for (;;) {
		int ret =
			receive_status(transfer, earlier_deadline(opts->deadline,
								  stage_deadline(REPORT_INTERVAL)));

		if (has_ended(transfer) || (ret && !(ret == -EINTR && restarts)))
			return ret;
		if (opts->progress && opts->progress(&transfer->status, opts->progress_arg))
			return fail(-EINTR, "it was interrupted");
		if (deadline_passed(opts->deadline))
			return fail(-ETIMEDOUT, "timed out");
	}
}

static int fate_unknown(void)
{
	return fail(-EINPROGRESS, "%s; the server restores all of it or nothing",
		    stage_last_error());
}

/* A restore may win the race with its cancel. Then the call succeeds. */
static int cancel_restore(struct transfer *transfer, int cause)
{
	uint64_t until = stage_deadline(transfer->ctx->grace);
	char *why = strdup(stage_last_error());
	int ret = 0;

	shutdown(transfer->channel, SHUT_WR);
	while (!has_ended(transfer) && !deadline_passed(until) && ret != -ECONNRESET)
		ret = receive_status(transfer, until);
	error_set("%s", why ?: "it was given up");
	free(why);
	if (!has_ended(transfer))
		return ret == -ECONNRESET ? cause : fate_unknown();
	return transfer->status.res ? cause : 0;
}

/* Returns the channel. */
static int begin(struct transfer *transfer, struct stage_ctx *ctx, int file)
{
	uint64_t until = stage_give_up_time(
		ctx, STAGE_OPTS(stage_opts, STAGE_NOWAIT, .deadline = transfer->opts.deadline));
	int ret;

	if (!(ctx->features & STAGE_FEAT_SNAPSHOTS))
		return fail(-EOPNOTSUPP, "the server is too old for snapshots");
	if (ctx_is_embedded(ctx))
		return server_begin_snapshot(server_of(ctx->conn), transfer->type, file);
	ret = ctx->transport->begin_snapshot(ctx, transfer->type, file, (struct patience){ until });
	return ret == -ETIMEDOUT && transfer->type == STAGE_MSG_RESTORE ? fate_unknown() : ret;
}

static int run_on(struct transfer *transfer, struct stage_ctx *ctx, int file)
{
	const struct stage_snapshot_status *status = &transfer->status;
	int ret;

	transfer->channel = begin(transfer, ctx, file);
	if (transfer->channel < 0)
		return transfer->channel;
	ret = await_end(transfer);
	if (ret && ret != -ECONNRESET && transfer->type == STAGE_MSG_RESTORE)
		ret = cancel_restore(transfer, ret);
	socket_close(transfer->channel);
	if (!ret && status->res)
		return fail(status->res < 0 ? status->res : -EPROTO, "%s", status->message);
	return ret;
}

/* A context that reconnects has no socket of its own to pass a file through. */
static int run(struct transfer *transfer, int file)
{
	struct stage_ctx *ctx = transfer->ctx;
	int ret;

	if (ctx_is_embedded(ctx) || ctx->transport->begin_snapshot)
		return run_on(transfer, ctx, file);
	ret = stage_open(ctx->endpoint.text,
			 STAGE_OPTS(stage_open_opts, .deadline = transfer->opts.deadline), &ctx);
	if (ret)
		return ret;
	ret = run_on(transfer, ctx, file);
	stage_close(ctx);
	return ret;
}

static int prepare(struct transfer *transfer, const char *path,
		   const struct stage_snapshot_opts *given)
{
	struct stage_snapshot_opts *opts = &transfer->opts;
	struct stage_ctx *ctx = transfer->ctx;
	int ret = ctx_check(ctx);

	if (!ret)
		ret = opts_copy(opts, sizeof(*opts), given);
	if (ret)
		return ret;
	if (!path)
		return fail(-EINVAL, "the path is NULL");
	if (!opts->maps != !opts->nr_maps || opts->nr_maps > STAGE_MAX_MAPS)
		return fail(-EINVAL, "name from 1 to %d maps, or leave the list out",
			    STAGE_MAX_MAPS);
	if (opts->maps && transfer->type == STAGE_MSG_RESTORE)
		return fail(-EINVAL, "a restore brings back all the maps of its file");
	if (!ctx_is_embedded(ctx) && ctx->endpoint.kind != ENDPOINT_LOCAL)
		return fail(-EOPNOTSUPP,
			    "\"%s\" is on another host: save and restore its maps on that host",
			    ctx->endpoint.text);
	transfer->status.flags = transfer->type == STAGE_MSG_RESTORE ? STAGE_SNAPSHOT_RESTORE : 0;
	return 0;
}

static int finish(const struct transfer *transfer, int ret)
{
	if (!ret && transfer->opts.progress)
		transfer->opts.progress(&transfer->status, transfer->opts.progress_arg);
	return ret;
}

static int write_all(const struct new_file *file, const char *bytes, size_t len)
{
	for (ssize_t ret; len; bytes += ret, len -= ret)
		if ((ret = write(file->fd, bytes, len)) < 0)
			return fail_errno("cannot write \"%s\"", file->path);
	return 0;
}

/* See STAGE_MSG_SAVE. */
static int write_request(const struct new_file *file, const struct stage_snapshot_opts *opts)
{
	int ret = write_all(file, STAGE_SAVE_REQUEST, sizeof(STAGE_SAVE_REQUEST));

	for (uint64_t i = 0; !ret && i < opts->nr_maps; i++) {
		const char *name = opts->maps[i] ?: "";

		if (strlen(name) > STAGE_MAX_NAME)
			return fail(-E2BIG, "a name is limited to %d bytes (STAGE_MAX_NAME)",
				    STAGE_MAX_NAME);
		ret = name_check(name, false);
		if (!ret)
			ret = write_all(file, name, strlen(name) + 1);
	}
	return ret;
}

int stage_save(struct stage_ctx *ctx, const char *path, const struct stage_snapshot_opts *opts)
{
	struct transfer transfer = { ctx, .type = STAGE_MSG_SAVE };
	struct new_file file;
	int ret = prepare(&transfer, path, opts);

	if (ret)
		return ret;
	ret = new_file_open(&file, path);
	if (!ret)
		ret = write_request(&file, &transfer.opts);
	if (!ret && (ret = run(&transfer, file.fd)))
		error_set("cannot save to \"%s\": %s", path, stage_last_error());
	if (!ret)
		ret = new_file_commit(&file);
	new_file_close(&file);
	return finish(&transfer, ret);
}

int stage_restore(struct stage_ctx *ctx, const char *path, const struct stage_snapshot_opts *opts)
{
	struct transfer transfer = { ctx, .type = STAGE_MSG_RESTORE };
	int file, ret = prepare(&transfer, path, opts);

	if (ret)
		return ret;
	/* A FIFO, which the server refuses, must not hold up the open. */
	file = fd_own(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
	if (file < 0)
		return fail_errno("cannot read \"%s\"", path);
	fcntl(file, F_SETFL, 0);
	ret = run(&transfer, file);
	if (ret)
		error_set("cannot restore \"%s\": %s", path, stage_last_error());
	fd_close(file);
	return finish(&transfer, ret);
}
