/* Commands, and the tables of options from which both parsing and help are made. */
#pragma once

#include <limits.h>

#include "util.h"

/* What an option's value is, and so what its target points to. */
enum option_kind {
	OPTION_FLAG,  /* bool */
	OPTION_TEXT,  /* const char * */
	OPTION_LIST,  /* struct text_list; may be repeated */
	OPTION_COUNT, /* uint64_t, as are the rest */
	OPTION_INDEX, /* at most INT32_MAX */
	OPTION_MODE,
	OPTION_SIZE,
	OPTION_TIME,
};

/* The default of an option whose absence matters. No count or time parses to this value. */
#define NOT_GIVEN UINT64_MAX

struct text_list {
	const char *items[STAGE_MAX_FIELDS];
	unsigned int nr;
};

/* Tables of these end with a NULL name. */
struct option_def {
	const char *name;
	enum option_kind kind;
	void *target;
	const char *value; /* its name in the help */
	const char *help;
	char letter;
};

#define ANY_NUMBER INT_MAX

struct command {
	const char *name;
	const char *operands;
	const char *summary;
	const char *details; /* may be NULL */
	const struct option_def *options[7];
	int min_operands, max_operands;
	/* @operands ends with a NULL. Returns an enum status. */
	int (*run)(char **operands);
};

/* Parses what follows argv[0], then runs the command or prints its help. */
int command_run(const struct command *command, int argc, char **argv);
void command_help(const struct command *command);

extern const struct command serve_command, servers_command, create_command, put_command,
	get_command, pop_command, popitem_command, latest_command, lease_command, keys_command,
	drop_command, ls_command, stat_command, top_command, waits_command, devices_command,
	resolve_command, doctor_command, save_command, restore_command;
/* Ends with a NULL name. */
extern const struct command manage_commands[];
