#include "device/scan.h"

#include <limits.h>
#include <string.h>

/* Quotations are cut to this, so that the reason after them fits in a message. */
#define MAX_QUOTED 80

#define QUOTED(text, len) (int)min_u64(len, MAX_QUOTED), text, (len) > MAX_QUOTED ? "..." : ""

/* These replace <ctype.h>, whose answers depend on the locale. */
static bool is_letter(char c)
{
	return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

static bool is_digit(char c)
{
	return c >= '0' && c <= '9';
}

/* Reads no more than @max bytes. */
static size_t word_length(const char *text, size_t max)
{
	size_t len = 0;

	if (!is_letter(text[0]))
		return 0;
	while (len < max && (is_letter(text[len]) || is_digit(text[len]) || text[len] == '_'))
		len++;
	return len;
}

struct scanner scan_start(const char *what, const char *text)
{
	return (struct scanner){
		.what = what,
		.text = text,
		.at = text,
		.part = text,
		.part_end = text + strlen(text),
	};
}

void scan_part(struct scanner *scan, size_t len)
{
	scan->part = scan->at;
	scan->part_end = scan->at + len;
}

void scan_locate_error(const struct scanner *scan)
{
	size_t len = strlen(scan->text), part_len = scan->part_end - scan->part;
	ptrdiff_t offset = scan->at - scan->text;

	if (part_len == len)
		error_set("bad %s \"%.*s%s\" at offset %td: %s", scan->what,
			  QUOTED(scan->text, len), offset, stage_last_error());
	else
		error_set("bad %s \"%.*s%s\" at offset %td, in \"%.*s%s\": %s", scan->what,
			  QUOTED(scan->text, len), offset, QUOTED(scan->part, part_len),
			  stage_last_error());
}

bool scan_literal(struct scanner *scan, const char *literal)
{
	size_t len = strlen(literal);

	if (strncmp(scan->at, literal, len) != 0)
		return false;
	scan->at += len;
	return true;
}

int scan_word(struct scanner *scan, const char *field, char *word, size_t size)
{
	size_t len = word_length(scan->at, size);

	if (!len)
		return scan_fail(scan, -EINVAL, "expected a %s name, which starts with a letter",
				 field);
	if (len == size)
		return scan_fail(scan, -EINVAL, "expected a %s name of at most %zu characters",
				 field, size - 1);
	memcpy(word, scan->at, len);
	memset(word + len, 0, size - len);
	scan->at += len;
	return 0;
}

int scan_number(struct scanner *scan, const char *field, int *number)
{
	const char *end = scan->at;
	int64_t value = 0;

	while (is_digit(*end) && value <= INT_MAX)
		value = value * 10 + (*end++ - '0');
	if (end == scan->at || value > INT_MAX)
		return scan_fail(scan, -EINVAL, "expected the %s, a number from 0 to %d", field,
				 INT_MAX);
	*number = (int)value;
	scan->at = end;
	return 0;
}

int scan_part_end(const struct scanner *scan)
{
	size_t left = scan->part_end - scan->at;

	if (left)
		return scan_fail(scan, -EINVAL, "expected it to end before \"%.*s%s\"",
				 QUOTED(scan->at, left));
	return 0;
}

int check_device_word(const char *field, const char *word, size_t size)
{
	size_t len;

	if (!word)
		return fail(-EINVAL, "the %s name is missing", field);
	len = word_length(word, size);
	if (len == size)
		return fail(-EINVAL, "the %s name \"%.*s%s\" is longer than %zu characters", field,
			    QUOTED(word, len), size - 1);
	if (!len || word[len])
		return fail(-EINVAL,
			    "bad %s name \"%.*s%s\": expected a letter, then letters, digits or _",
			    field, QUOTED(word, strnlen(word, size)));
	return 0;
}
