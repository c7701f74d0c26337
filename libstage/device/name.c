/* Printing, comparing and merging device names. */
#include "device/name.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "device/scan.h"

static_assert(sizeof("/job:/replica:2147483647/task:2147483647/device::2147483647") +
			      STAGE_MAX_JOB_NAME + STAGE_MAX_DEVICE_TYPE <=
		      sizeof(stage_device_text),
	      "every name can be printed");

static bool is_set(int number)
{
	return number != STAGE_DEVICE_ANY;
}

static bool has_task(const struct stage_device_name *name)
{
	return name->job[0] && is_set(name->replica) && is_set(name->task);
}

static bool has_device(const struct stage_device_name *name)
{
	return name->type[0] && is_set(name->id);
}

static bool device_name_is_full(const struct stage_device_name *name)
{
	return has_task(name) && has_device(name);
}

static int check_number(const char *field, int number)
{
	return number < 0 ? fail(-EINVAL, "the %s is %d: expected 0 or more", field, number) : 0;
}

/* Checks every member, since the struct is public and may hold anything. */
static int check_name(const struct stage_device_name *name)
{
	if ((name->job[0] && check_device_word("job", name->job, sizeof(name->job))) ||
	    (is_set(name->replica) && check_number("replica", name->replica)) ||
	    (is_set(name->task) && check_number("task", name->task)) ||
	    (name->type[0] && check_device_word("type", name->type, sizeof(name->type))) ||
	    (is_set(name->id) && check_number("id", name->id)))
		return -EINVAL;
	return 0;
}

static __printf(2, 3) void append(stage_device_text text, const char *fmt, ...)
{
	size_t len = strlen(text);
	va_list args;

	va_start(args, fmt);
	vsnprintf(text + len, sizeof(stage_device_text) - len, fmt, args);
	va_end(args);
}

static void print_task(const struct stage_device_name *name, stage_device_text text)
{
	text[0] = '\0';
	if (name->job[0])
		append(text, "/job:%s", name->job);
	if (is_set(name->replica))
		append(text, "/replica:%d", name->replica);
	if (is_set(name->task))
		append(text, "/task:%d", name->task);
}

static void append_device(const struct stage_device_name *name, stage_device_text text)
{
	if (is_set(name->id))
		append(text, "/device:%s:%d", name->type[0] ? name->type : "*", name->id);
	else if (name->type[0])
		append(text, "/device:%s:*", name->type);
}

int stage_device_name_print(const struct stage_device_name *name, stage_device_text text)
{
	if (check_name(name))
		return -EINVAL;
	print_task(name, text);
	append_device(name, text);
	return 0;
}

int device_name_of_task(const char *job, int replica, int task, struct stage_device_name *name)
{
	if (check_device_word("job", job, sizeof(name->job)) || check_number("replica", replica) ||
	    check_number("task", task))
		return -EINVAL;
	*name = (struct stage_device_name){ .replica = replica, .task = task };
	name->id = STAGE_DEVICE_ANY;
	memcpy(name->job, job, strlen(job) + 1);
	return 0;
}

int stage_device_name_full(const char *job, int replica, int task, const char *type, int id,
			   stage_device_text text)
{
	struct stage_device_name name;

	if (device_name_of_task(job, replica, task, &name) ||
	    check_device_word("type", type, sizeof(name.type)) || check_number("id", id))
		return -EINVAL;
	memcpy(name.type, type, strlen(type) + 1);
	name.id = id;
	return stage_device_name_print(&name, text);
}

static int check_has_device(const struct stage_device_name *name)
{
	stage_device_text text;

	if (stage_device_name_print(name, text))
		return -EINVAL;
	if (!has_device(name))
		return fail(-EINVAL, "the device name \"%s\" needs both a type and an id", text);
	return 0;
}

int stage_device_name_local(const struct stage_device_name *name, stage_device_text text)
{
	if (check_has_device(name))
		return -EINVAL;
	text[0] = '\0';
	append_device(name, text);
	return 0;
}

int stage_device_name_split(const struct stage_device_name *name, stage_device_text task,
			    stage_device_text device)
{
	if (check_has_device(name))
		return -EINVAL;
	print_task(name, task);
	snprintf(device, sizeof(stage_device_text), "%s:%d", name->type, name->id);
	return 0;
}

int stage_device_name_aliases(const struct stage_device_name *name,
			      stage_device_text aliases[STAGE_MAX_DEVICE_ALIASES])
{
	char lower[sizeof(name->type)];

	if (!device_name_is_full(name))
		return check_name(name);
	if (stage_device_name_print(name, aliases[0]))
		return -EINVAL;
	memcpy(lower, name->type, sizeof(lower));
	for (char *c = lower; *c; c++)
		if (*c >= 'A' && *c <= 'Z')
			*c += 'a' - 'A';
	print_task(name, aliases[1]);
	append(aliases[1], "/%s:%d", lower, name->id);
	return 2;
}

static bool word_fits(const char *wanted, const char *word, size_t size)
{
	return !wanted[0] || strncmp(wanted, word, size) == 0;
}

static bool number_fits(int wanted, int number)
{
	return !is_set(wanted) || wanted == number;
}

static bool task_fits(const struct stage_device_name *pattern, const struct stage_device_name *name)
{
	return word_fits(pattern->job, name->job, sizeof(name->job)) &&
	       number_fits(pattern->replica, name->replica) &&
	       number_fits(pattern->task, name->task);
}

bool stage_device_name_is_specification(const struct stage_device_name *pattern,
					const struct stage_device_name *name)
{
	return task_fits(pattern, name) &&
	       word_fits(pattern->type, name->type, sizeof(name->type)) &&
	       number_fits(pattern->id, name->id);
}

bool stage_device_name_is_complete_specification(const struct stage_device_name *pattern,
						 const struct stage_device_name *name)
{
	return device_name_is_full(name) && stage_device_name_is_specification(pattern, name);
}

bool stage_device_name_same_address_space(const struct stage_device_name *a,
					  const struct stage_device_name *b)
{
	return has_task(a) && task_fits(a, b);
}

/* Both return false on a conflict. */
static bool merge_word(char *word, const char *other, size_t size)
{
	if (!word[0])
		memcpy(word, other, size);
	return word_fits(other, word, size);
}

static bool merge_number(int *number, int other)
{
	if (!is_set(*number))
		*number = other;
	return number_fits(other, *number);
}

/* Returns the fields that conflict, or NULL. */
static const char *merge_fields(struct stage_device_name *name,
				const struct stage_device_name *other, bool soft)
{
	if (!merge_word(name->job, other->job, sizeof(name->job)))
		return "jobs";
	if (!merge_number(&name->replica, other->replica))
		return "replicas";
	if (!merge_number(&name->task, other->task))
		return "tasks";
	if (!merge_word(name->type, other->type, sizeof(name->type))) {
		memset(name->type, 0, sizeof(name->type));
		name->id = STAGE_DEVICE_ANY;
		return soft ? NULL : "types";
	}
	if (!merge_number(&name->id, other->id)) {
		name->id = STAGE_DEVICE_ANY;
		return soft ? NULL : "ids";
	}
	return NULL;
}

int stage_device_name_merge(struct stage_device_name *target, const struct stage_device_name *other,
			    unsigned int flags)
{
	struct stage_device_name merged = *target;
	stage_device_text ours, theirs;
	const char *conflict;

	if (flags & ~STAGE_DEVICE_SOFT)
		return fail(-EINVAL, "unknown merge flags %#x", flags & ~STAGE_DEVICE_SOFT);
	if (stage_device_name_print(target, ours) || stage_device_name_print(other, theirs))
		return -EINVAL;
	conflict = merge_fields(&merged, other, flags & STAGE_DEVICE_SOFT);
	if (conflict)
		return fail(-EINVAL, "the %s differ between \"%s\" and \"%s\"", conflict, ours,
			    theirs);
	*target = merged;
	return 0;
}
