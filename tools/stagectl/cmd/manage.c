/* stagectl clear, finish, abort, reset and rm: one call each. */
#include "../client.h"

static bool containers;

static const struct option_def rm_options[] = {
	{ "container", OPTION_FLAG, &containers, NULL, "the names are of containers of maps" },
	{ NULL },
};

static int control(const char *name, enum stage_op opcode)
{
	struct stage_map *map;

	return client_open_map(name, NULL, &map) ?: check(stage_map_control(map, opcode));
}

static int clear(char **operands)
{
	return control(operands[0], STAGE_OP_CLEAR);
}

static int finish(char **operands)
{
	return control(operands[0], STAGE_OP_FINISH);
}

static int reset(char **operands)
{
	return control(operands[0], STAGE_OP_RESET);
}

static int abort_map(char **operands)
{
	const char *message = operands[1] ?: "the map was aborted by stagectl";
	struct stage_map *map;

	return client_open_map(operands[0], NULL, &map) ?: check(stage_abort(map, message));
}

/* Like rm(1), it carries on past a name that fails. */
static int rm(char **operands)
{
	struct stage_ctx *ctx;
	int status = client_connect(&ctx);

	if (status)
		return status;
	for (; *operands; operands++) {
		int ret = containers ? stage_container_remove(ctx, *operands) :
				       stage_map_remove(ctx, *operands);

		status = check(ret) ?: status;
	}
	return status;
}

#define ONE_MAP \
	.operands = "MAP", .options = { client_options }, .min_operands = 1, .max_operands = 1

const struct command manage_commands[] = {
	{
		.name = "clear",
		.summary = "drop all keys of a map",
		.details = "Parked puts go ahead, and readers keep waiting.\n",
		.run = clear,
		ONE_MAP,
	},
	{
		.name = "finish",
		.summary = "say that one of a map's writers is done",
		.details =
			"After the last writer's, puts exit with status 4, and so do reads that nothing\n"
			"in the map can serve.\n",
		.run = finish,
		ONE_MAP,
	},
	{
		.name = "abort",
		.operands = "MAP [MESSAGE]",
		.summary = "fail every parked and later put and read of a map",
		.details = "MESSAGE becomes their error, until the map is reset.\n",
		.options = { client_options },
		.min_operands = 1,
		.max_operands = 2,
		.run = abort_map,
	},
	{
		.name = "reset",
		.summary = "clear a map, and undo finish and abort",
		.run = reset,
		ONE_MAP,
	},
	{
		.name = "rm",
		.operands = "MAP...",
		.summary = "remove maps, with all that they hold",
		.options = { client_options, rm_options },
		.min_operands = 1,
		.max_operands = ANY_NUMBER,
		.run = rm,
	},
	{ NULL },
};
