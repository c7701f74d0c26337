#include "command.h"

#include <ctype.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "units.h"

#define MAX_OPTIONS 48
#define FIRST_LONG  256 /* getopt_long() returns this plus the index, unless there is a letter */
#define OPERAND	    1

/* A command's tables, joined and in getopt_long()'s form. */
struct parser {
	const struct command *command;
	const struct option_def *defs[MAX_OPTIONS];
	struct option longs[MAX_OPTIONS + 1];
	char letters[2 * MAX_OPTIONS + 3];
	int nr;
};

static bool wants_help;
static const struct option_def help_option = {
	"help", OPTION_FLAG, &wants_help, NULL, "show this help", 'h',
};

static void parser_add(struct parser *parser, const struct option_def *def)
{
	bool has_value = def->kind != OPTION_FLAG;

	parser->longs[parser->nr] = (struct option){ def->name, has_value, NULL,
						     def->letter ?: FIRST_LONG + parser->nr };
	parser->defs[parser->nr++] = def;
	if (def->letter)
		sprintf(strchr(parser->letters, '\0'), "%c%s", def->letter, has_value ? ":" : "");
}

static void parser_init(struct parser *parser, const struct command *command)
{
	*parser = (struct parser){ .command = command, .letters = "-:" };
	for (size_t i = 0; i < ARRAY_SIZE(command->options); i++)
		for (const struct option_def *def = command->options[i]; def && def->name; def++)
			parser_add(parser, def);
	parser_add(parser, &help_option);
}

static const struct option_def *parser_find(const struct parser *parser, int code)
{
	for (int i = 0; i < parser->nr; i++)
		if (parser->longs[i].val == code)
			return parser->defs[i];
	return NULL;
}

void command_help(const struct command *command)
{
	struct parser parser;

	parser_init(&parser, command);
	printf("usage: stagectl %s [OPTION]...%s%s\n\n%c%s.\n", command->name,
	       command->operands ? " " : "", command->operands ?: "", toupper(*command->summary),
	       command->summary + 1);
	if (command->details)
		printf("\n%s", command->details);
	puts("\nOptions:");
	for (int i = 0; i < parser.nr; i++) {
		const struct option_def *def = parser.defs[i];
		char *name = format("%s %s", def->name, def->value ?: "");

		if (def->letter)
			printf("  -%c, --%-21s %s\n", def->letter, name, def->help);
		else
			printf("      --%-21s %s\n", name, def->help);
		free(name);
	}
}

static bool parse_unsigned(const char *text, int base, int64_t max, uint64_t *target)
{
	return parse_int(text, base, 0, max, (int64_t *)target);
}

/* Returns NULL, or what the value should have been. */
static const char *option_store(const struct option_def *def, const char *value)
{
	struct text_list *list = def->target;

	switch (def->kind) {
	case OPTION_FLAG:
		*(bool *)def->target = true;
		break;
	case OPTION_TEXT:
		*(const char **)def->target = value;
		break;
	case OPTION_LIST:
		if (list->nr == ARRAY_SIZE(list->items))
			return "among the first 64, which are all that fit";
		list->items[list->nr++] = value;
		break;
	case OPTION_COUNT:
		return parse_unsigned(value, 10, INT64_MAX, def->target) ? NULL : "a count";
	case OPTION_INDEX:
		return parse_unsigned(value, 10, INT32_MAX, def->target) ?
			       NULL :
			       "a number from 0 to 2147483647";
	case OPTION_MODE:
		return parse_unsigned(value, 8, 0777, def->target) ? NULL : "a mode such as 660";
	case OPTION_SIZE:
		return parse_size(value, def->target) ? NULL : "a size such as 4096, 512M or 2G";
	case OPTION_TIME:
		return parse_time(value, def->target) ? NULL : "a time such as 500ms, 2s or 5m";
	}
	return NULL;
}

/* @word is the argument that getopt_long() was looking at when it returned @code. */
static int take_option(const struct parser *parser, int code, const char *word)
{
	const struct option_def *def = parser_find(parser, code);
	const char *name = parser->command->name, *expected;

	if (code == ':')
		return misuse("%s needs a value", word);
	if (!def)
		return misuse("%s is not an option of %s; see 'stagectl %s --help'", word, name,
			      name);
	expected = option_store(def, optarg);
	return expected ? misuse("--%s: \"%s\" is not %s", def->name, optarg, expected) : 0;
}

static int parse(const struct parser *parser, int argc, char **argv, char **operands, int *nr)
{
	while (optind < argc) {
		char *word = argv[optind];
		int code, status;

		/* Take a negative key for an operand, not for an option. */
		if (word[0] == '-' && isdigit((unsigned char)word[1])) {
			operands[(*nr)++] = argv[optind++];
			continue;
		}
		code = getopt_long(argc, argv, parser->letters, parser->longs, NULL);
		if (code < 0)
			break;
		if (code == OPERAND) {
			operands[(*nr)++] = word;
			continue;
		}
		status = take_option(parser, code, word);
		if (status)
			return status;
	}
	while (optind < argc)
		operands[(*nr)++] = argv[optind++];
	return STATUS_DONE;
}

static int dispatch(const struct command *command, char **operands, int nr)
{
	if (wants_help) {
		command_help(command);
		return STATUS_DONE;
	}
	if (nr < command->min_operands)
		return misuse("usage: stagectl %s [OPTION]... %s", command->name,
			      command->operands);
	if (nr > command->max_operands)
		return misuse("\"%s\" is one operand too many; see 'stagectl %s --help'",
			      operands[command->max_operands], command->name);
	return command->run(operands);
}

int command_run(const struct command *command, int argc, char **argv)
{
	char **operands = must(calloc(argc, sizeof(*operands)));
	struct parser parser;
	int nr = 0, status;

	parser_init(&parser, command);
	status = parse(&parser, argc, argv, operands, &nr);
	if (!status)
		status = dispatch(command, operands, nr);
	free(operands);
	return status;
}
