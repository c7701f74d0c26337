/* stagectl save and restore. */
#include <stdlib.h>
#include <string.h>

#include "../client.h"
#include "../progress.h"
#include "../table.h"

static int report(const struct stage_snapshot_status *status, void *last)
{
	progress_show(status);
	*(struct stage_snapshot_status *)last = *status;
	return 0;
}

static int run(char **operands, __typeof__(stage_save) *call)
{
	struct stage_snapshot_status last = { 0 };
	struct stage_snapshot_opts opts = { sizeof(opts), .progress = report,
					    .progress_arg = &last };
	struct stage_ctx *ctx;
	int ret, status;
	char *summary;

	if (strcmp(operands[0], "-") == 0)
		return misuse("a snapshot cannot go through standard input or output: name a file");
	status = client_connect(&ctx);
	if (status)
		return status;
	while (operands[1 + opts.nr_maps])
		opts.nr_maps++;
	opts.maps = opts.nr_maps ? (const char *const *)operands + 1 : NULL;
	opts.deadline = client_request_opts().deadline;
	ret = call(ctx, operands[0], &opts);
	progress_clear();
	if (ret)
		return check(ret);
	summary = progress_summary(&last);
	print_line(stdout, "%s", summary);
	free(summary);
	return STATUS_DONE;
}

static int save(char **operands)
{
	return run(operands, stage_save);
}

static int restore(char **operands)
{
	return run(operands, stage_restore);
}

const struct command save_command = {
	.name = "save",
	.operands = "FILE [MAP...]",
	.summary = "write maps, or all of them, to a snapshot",
	.details = "The maps stay as they are, and the server carries on.\n"
		   "FILE is replaced only once the whole snapshot is on the disk.\n",
	.options = { client_options },
	.min_operands = 1,
	.max_operands = ANY_NUMBER,
	.run = save,
};

const struct command restore_command = {
	.name = "restore",
	.operands = "FILE",
	.summary = "bring back all the maps of a snapshot, or none",
	.details = "A map that exists must have the same description, and be as reset leaves it.\n"
		   "Keys that were leased come back ready.\n",
	.options = { client_options },
	.min_operands = 1,
	.max_operands = 1,
	.run = restore,
};
