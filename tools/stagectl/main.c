/* stagectl: serve maps, move arrays in and out of them, and see inside a running pipeline. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "client.h"
#include "text.h"

/* NULL past the last. */
static const struct command *command_at(size_t index)
{
	static const struct command *const commands[] = {
		&serve_command,	  &servers_command, &create_command,  &put_command,
		&get_command,	  &pop_command,	    &popitem_command, &latest_command,
		&lease_command,	  &drop_command,    &keys_command,    &ls_command,
		&stat_command,	  &top_command,	    &waits_command,   &devices_command,
		&resolve_command, &doctor_command,  &save_command,    &restore_command,
	};

	if (index < ARRAY_SIZE(commands))
		return commands[index];
	index -= ARRAY_SIZE(commands);
	return manage_commands[index].name ? &manage_commands[index] : NULL;
}

static void overview(FILE *out)
{
	fputs("usage: stagectl COMMAND [OPTION]... [OPERAND]...\n\nCommands:\n", out);
	for (size_t i = 0; command_at(i); i++)
		fprintf(out, "  %-9s %s\n", command_at(i)->name, command_at(i)->summary);
	fputs("\n-e ENDPOINT or $STAGE_ENDPOINT picks the server; without them it is \"default\".\n"
	      "Sizes are written as 4096, 512M or 2G, and times as 500ms, 2s or 5m.\n"
	      "Exit status: 0 done, 1 failed, 2 wrong usage, 3 timed out or would wait,\n"
	      "4 map finished. See 'stagectl COMMAND --help' and 'man stagectl'.\n",
	      out);
}

static const struct command *find_command(const char *name)
{
	for (size_t i = 0; command_at(i); i++)
		if (strcmp(name, command_at(i)->name) == 0)
			return command_at(i);
	notice("\"%s\" is not a command; see 'stagectl --help'", name);
	return NULL;
}

static int help(const char *topic)
{
	const struct command *command;

	if (!topic || *topic == '-') {
		overview(stdout);
		return STATUS_DONE;
	}
	command = find_command(topic);
	if (!command)
		return STATUS_USAGE;
	command_help(command);
	return STATUS_DONE;
}

/* The endpoint may come before the command, so that a shell alias can fix it. */
static int command_position(const char *first)
{
	if (strcmp(first, "-e") == 0 || strcmp(first, "--endpoint") == 0)
		return 3;
	return strncmp(first, "-e", 2) == 0 || strncmp(first, "--endpoint=", 11) == 0 ? 2 : 1;
}

static int run(int argc, char **argv)
{
	int position = argc > 1 ? command_position(argv[1]) : 1;
	const struct command *command;
	const char *name;

	if (position >= argc) {
		overview(stderr);
		return STATUS_USAGE;
	}
	name = argv[position];
	if (strcmp(name, "help") == 0 || strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0)
		return help(argv[position + 1]);
	if (strcmp(name, "--version") == 0) {
		printf("stagectl %s (protocol %d)\n", PACKAGE_VERSION, STAGE_PROTOCOL_VERSION);
		return STATUS_DONE;
	}
	command = find_command(name);
	if (!command)
		return STATUS_USAGE;
	memmove(argv + 2, argv + 1, (position - 1) * sizeof(*argv));
	return command_run(command, argc - 1, argv + 1);
}

/* Fills closed standard descriptors, so that no socket takes one. Using them still fails. */
static int occupy_standard_fds(void)
{
	for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
		if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", fd ? O_RDONLY : O_WRONLY) != fd)
			return STATUS_FAILED;
	return STATUS_DONE;
}

int main(int argc, char **argv)
{
	int status;

	text_init();
	status = occupy_standard_fds() ?: run(argc, argv);
	client_close();
	return status ?: flush_stdout();
}
