/* stagectl clear, finish, abort, reset and rm: one call each. */
#include "../client.h"

static bool containers;

static const struct option_def rm_options[] = {
	{ "container", OPTION_FLAG, &containers, NULL, "the names are of containers of maps" },
	{ NULL },
};

static int call_on_map(const char *name, int (*call)(struct stage_map *map))
{
	struct stage_map *map;

	return client_open_map(name, NULL, &map) ?: check(ASK(call(map)));
}

static int clear(char **operands)
{
	return call_on_map(operands[0], stage_clear);
}

static int finish(char **operands)
{
	return call_on_map(operands[0], stage_finish);
}

static int reset(char **operands)
{
	return call_on_map(operands[0], stage_reset);
}

static int abort_map(char **operands)
{
	const char *message = operands[1] ?: "the map was aborted by stagectl";
	struct stage_map *map;

	return client_open_map(operands[0], NULL, &map) ?: check(ASK(stage_abort(map, message)));
}

/* Like rm(1), it carries on past a name that fails. */
static int rm(char **operands)
{
	struct stage_ctx *ctx;
	int status = client_connect(&ctx);

	if (status)
		return status;
	for (; *operands; operands++)
		status =
			check(ASK(containers ? stage_container_remove(ctx, *operands) : stage_map_remove(ctx, *operands))) ?:
				status;
	return status;
}

#define ONE_MAP \
	.operands = "MAP", .options = { client_options }, .min_operands = 1, .max_operands = 1

const struct command clear_command = {
	.name = "clear",
	.summary = "drop all keys of a map",
	.details = "Parked puts go ahead, and readers keep waiting.\n",
	.run = clear,
	ONE_MAP,
};

const struct command finish_command = {
	.name = "finish",
	.summary = "say that one of a map's writers is done",
	.details =
		"After the last writer's, puts exit with status 4, and so do reads that nothing\n"
		"in the map can serve.\n",
	.run = finish,
	ONE_MAP,
};

const struct command reset_command = {
	.name = "reset",
	.summary = "clear a map, and undo finish and abort",
	.run = reset,
	ONE_MAP,
};

const struct command abort_command = {
	.name = "abort",
	.operands = "MAP [MESSAGE]",
	.summary = "fail every parked and later put and read of a map",
	.details = "MESSAGE becomes their error, until the map is reset.\n",
	.options = { client_options },
	.min_operands = 1,
	.max_operands = 2,
	.run = abort_map,
};

const struct command rm_command = {
	.name = "rm",
	.operands = "MAP...",
	.summary = "remove maps, with all that they hold",
	.options = { client_options, rm_options },
	.min_operands = 1,
	.max_operands = ANY_NUMBER,
	.run = rm,
};
