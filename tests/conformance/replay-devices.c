/*
 * Replays recorded answers about device names and sets through the public interface. The format is
 * described at the top of device-names.tsv.
 */
#include <errno.h>
#include <limits.h>
#include <stage.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_INPUTS 5

/* One line's inputs, converted as its operation asks. */
struct input {
	const char *text;
	struct stage_device_name name;
	int number;
};

struct replay {
	struct stage_device_set *set;
	struct input in[MAX_INPUTS];
	FILE *answer; /* each column is written with a tab before it */
};

static void say(struct replay *r, const char *text)
{
	fprintf(r->answer, "\t%s", *text ? text : "<empty>");
}

static void say_number(struct replay *r, int number)
{
	fprintf(r->answer, "\t%d", number);
}

/* Says @text if @ret is a success, and otherwise why it is not. */
static void say_result(struct replay *r, int ret, const char *text)
{
	say(r, ret < 0 ? stage_last_error() : text);
}

static bool say_ok(struct replay *r, int ret, const char *failure)
{
	say(r, ret ? failure : "ok");
	return !ret;
}

static void say_field(struct replay *r, int number)
{
	if (number == STAGE_DEVICE_ANY)
		say(r, "*");
	else
		say_number(r, number);
}

static void say_fields(struct replay *r, const struct stage_device_name *name)
{
	say(r, name->job[0] ? name->job : "*");
	say_field(r, name->replica);
	say_field(r, name->task);
	say(r, name->type[0] ? name->type : "*");
	say_field(r, name->id);
}

static void do_parse(struct replay *r)
{
	struct stage_device_name name;

	if (say_ok(r, stage_device_name_parse(r->in[0].text, &name), "fail"))
		say_fields(r, &name);
}

static void do_to_string(struct replay *r)
{
	stage_device_text text;

	say_result(r, stage_device_name_print(&r->in[0].name, text), text);
}

static void do_is_specification(struct replay *r)
{
	say_number(r, stage_device_name_is_specification(&r->in[0].name, &r->in[1].name));
}

static void do_is_complete_specification(struct replay *r)
{
	say_number(r, stage_device_name_is_complete_specification(&r->in[0].name, &r->in[1].name));
}

static void do_merge(struct replay *r)
{
	struct stage_device_name *target = &r->in[1].name;

	if (say_ok(r, stage_device_name_merge(target, &r->in[2].name, r->in[0].number), "error"))
		say_fields(r, target);
}

static void do_same_address_space(struct replay *r)
{
	struct stage_device_name a, b;

	say_number(r, !stage_device_name_parse(r->in[0].text, &a) &&
			      !stage_device_name_parse(r->in[1].text, &b) &&
			      stage_device_name_same_address_space(&a, &b));
}

static void do_local_name(struct replay *r)
{
	stage_device_text text;

	say_result(r, stage_device_name_local(&r->in[0].name, text), text);
}

static void do_parse_local_name(struct replay *r)
{
	struct stage_device_name name;

	if (say_ok(r, stage_device_name_parse_local(r->in[0].text, &name), "fail")) {
		say(r, name.type);
		say_number(r, name.id);
	}
}

static void do_split_device_name(struct replay *r)
{
	struct stage_device_name name;
	stage_device_text task, device;
	int ret = stage_device_name_parse(r->in[0].text, &name);

	if (say_ok(r, ret ?: stage_device_name_split(&name, task, device), "fail")) {
		say(r, task);
		say(r, device);
	}
}

static void do_full_name(struct replay *r)
{
	const struct input *in = r->in;
	stage_device_text text;
	int ret = stage_device_name_full(in[0].text, in[1].number, in[2].number, in[3].text,
					 in[4].number, text);

	say_result(r, ret, text);
}

static void do_aliases(struct replay *r)
{
	stage_device_text aliases[STAGE_MAX_DEVICE_ALIASES];
	int count = stage_device_name_aliases(&r->in[0].name, aliases);

	say_number(r, count);
	for (int i = 0; i < count; i++)
		say(r, aliases[i]);
}

static void do_set_new(struct replay *r)
{
	struct stage_device_set *set;

	if (say_ok(r, stage_device_set_new(&set), "out of memory")) {
		stage_device_set_free(r->set);
		r->set = set;
	}
}

static void do_set_add(struct replay *r)
{
	const struct input *in = r->in;
	const struct stage_device_attrs *attrs =
		STAGE_OPTS(stage_device_attrs, .name = in[0].text, .local = in[2].number);
	int ret = stage_device_set_prioritize_type(r->set, in[0].name.type, in[1].number);

	if (!ret)
		ret = stage_device_set_add(r->set, attrs);
	if (ret < 0)
		say(r, stage_last_error());
	else
		say_number(r, ret);
}

static void do_set_find(struct replay *r)
{
	int position = stage_device_set_find(r->set, r->in[0].text);

	if (position == -ENOENT)
		say(r, "none");
	else
		say_number(r, position);
}

static void *room_for_devices(const struct replay *r, size_t item_size)
{
	void *items = calloc(stage_device_set_count(r->set) + 1, item_size);

	if (!items)
		abort();
	return items;
}

/* The devices that fit @pattern or, without one, all of them in order. */
static void say_devices(struct replay *r, const struct stage_device_name *pattern)
{
	int *positions = room_for_devices(r, sizeof(*positions));
	int max = stage_device_set_count(r->set);
	int count = pattern ? stage_device_set_match(r->set, pattern, positions, max) :
			      stage_device_set_order(r->set, positions, max);

	say_number(r, count);
	for (int i = 0; i < count; i++)
		say_number(r, positions[i]);
	free(positions);
}

static void do_set_match(struct replay *r)
{
	say_devices(r, &r->in[0].name);
}

static void do_set_order(struct replay *r)
{
	say_devices(r, NULL);
}

static void say_types(struct replay *r, typeof(stage_device_set_types) *list)
{
	const char **types = room_for_devices(r, sizeof(*types));
	int count = list(r->set, types, stage_device_set_count(r->set));

	say_number(r, count);
	for (int i = 0; i < count; i++)
		say(r, types[i]);
	free(types);
}

static void do_set_types(struct replay *r)
{
	say_types(r, stage_device_set_types);
}

static void do_set_order_types(struct replay *r)
{
	say_types(r, stage_device_set_order_types);
}

static const struct operation {
	const char *name;
	const char *inputs; /* t: any text, n: a name, i: an integer, m: hard or soft */
	void (*run)(struct replay *r);
} operations[] = {
	{ "parse", "t", do_parse },
	{ "to_string", "n", do_to_string },
	{ "is_specification", "nn", do_is_specification },
	{ "is_complete_specification", "nn", do_is_complete_specification },
	{ "merge", "mnn", do_merge },
	{ "same_address_space", "tt", do_same_address_space },
	{ "local_name", "n", do_local_name },
	{ "parse_local_name", "t", do_parse_local_name },
	{ "split_device_name", "t", do_split_device_name },
	{ "full_name", "tiiti", do_full_name },
	{ "aliases", "n", do_aliases },
	{ "set_new", "", do_set_new },
	{ "set_add", "nii", do_set_add },
	{ "set_find", "t", do_set_find },
	{ "set_match", "n", do_set_match },
	{ "set_order", "", do_set_order },
	{ "set_types", "", do_set_types },
	{ "set_order_types", "", do_set_order_types },
	{ NULL },
};

/* These two return what is wrong, or NULL. */
static const char *read_input(struct input *in, char kind, const char *column)
{
	long long number;
	char *end;

	if (!column || !*column)
		return "an input is missing";
	in->text = strcmp(column, "<empty>") == 0 ? "" : column;
	switch (kind) {
	case 'n':
		return stage_device_name_parse(in->text, &in->name) ? stage_last_error() : NULL;
	case 'i':
		number = strtoll(column, &end, 10);
		in->number = (int)number;
		return *end || number < INT_MIN || number > INT_MAX ? "expected an integer" : NULL;
	case 'm':
		in->number = strcmp(column, "soft") == 0 ? STAGE_DEVICE_SOFT : 0;
		return in->number || strcmp(column, "hard") == 0 ? NULL : "expected hard or soft";
	default:
		return NULL;
	}
}

/* Leaves @rest at the expected answer. */
static const char *read_inputs(struct replay *r, const char *kinds, char **rest)
{
	for (int i = 0; kinds[i]; i++) {
		const char *problem = read_input(&r->in[i], kinds[i], strsep(rest, "\t"));

		if (problem)
			return problem;
	}
	if (!*rest || strcmp(strsep(rest, "\t"), "=>") != 0 || !*rest)
		return "expected => and an answer after the inputs";
	return NULL;
}

/* Returns text to free. */
static char *compute_answer(struct replay *r, const struct operation *op)
{
	char *answer;
	size_t len;

	r->answer = open_memstream(&answer, &len);
	if (!r->answer)
		abort();
	op->run(r);
	if (fclose(r->answer))
		abort();
	return answer;
}

static bool replay_line(struct replay *r, char *rest, const char *path, long number)
{
	const struct operation *op = operations;
	const char *name = strsep(&rest, "\t"), *problem;
	char *answer;
	bool right;

	while (op->name && strcmp(op->name, name) != 0)
		op++;
	if (!op->name) {
		fprintf(stderr, "%s:%ld: unknown operation \"%s\"\n", path, number, name);
		return false;
	}
	problem = read_inputs(r, op->inputs, &rest);
	if (problem) {
		fprintf(stderr, "%s:%ld: malformed %s: %s\n", path, number, name, problem);
		return false;
	}
	answer = compute_answer(r, op);
	right = strcmp(answer + 1, rest) == 0;
	if (!right)
		fprintf(stderr, "%s:%ld: %s: expected \"%s\", got \"%s\"\n", path, number, name,
			rest, answer + 1);
	free(answer);
	return right;
}

static bool replay_file(struct replay *r, FILE *file, const char *path)
{
	long number = 0, vectors = 0, passed = 0;
	char *line = NULL;
	size_t size = 0;
	ssize_t len;

	while ((len = getline(&line, &size, file)) > 0) {
		number++;
		if (line[len - 1] == '\n')
			line[--len] = '\0';
		if (!len || line[0] == '#')
			continue;
		vectors++;
		if (strlen(line) != (size_t)len)
			fprintf(stderr, "%s:%ld: malformed line: a NUL byte\n", path, number);
		else
			passed += replay_line(r, line, path, number);
	}
	free(line);
	if (!feof(file)) {
		perror(path);
		return false;
	}
	if (!vectors) {
		fprintf(stderr, "%s: no vectors\n", path);
		return false;
	}
	printf("%ld of %ld vectors passed\n", passed, vectors);
	return passed == vectors;
}

int main(int argc, char **argv)
{
	struct replay replay = { 0 };
	bool passed;
	FILE *file;

	if (argc != 2) {
		fprintf(stderr, "usage: replay-devices FILE\n");
		return 2;
	}
	file = fopen(argv[1], "re");
	if (!file) {
		perror(argv[1]);
		return 1;
	}
	if (stage_device_set_new(&replay.set))
		abort();
	passed = replay_file(&replay, file, argv[1]);
	stage_device_set_free(replay.set);
	fclose(file);
	return passed ? 0 : 1;
}
