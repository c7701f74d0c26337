#include "units.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "util.h"

/* Tables of units are in rising order, and end with a NULL name. */
struct unit {
	const char *name;
	uint64_t scale;
};

static const struct unit sizes[] = {
	{ "B", 1 },	     { "K", 1ULL << 10 }, { "M", 1ULL << 20 }, { "G", 1ULL << 30 },
	{ "T", 1ULL << 40 }, { "P", 1ULL << 50 }, { "E", 1ULL << 60 }, { NULL },
};

static const struct unit times[] = {
	{ "ns", 1 },
	{ "us", 1000 },
	{ "ms", STAGE_MSEC },
	{ "s", STAGE_SEC },
	{ "m", 60 * STAGE_SEC },
	{ "h", 3600 * STAGE_SEC },
	{ "d", 86400 * STAGE_SEC },
	{ NULL },
};

static const struct unit counts[] = {
	{ "", 1 }, { "k", 1000 }, { "M", 1000000 }, { "G", 1000000000 }, { NULL },
};

bool parse_int(const char *text, int base, int64_t min, int64_t max, int64_t *value)
{
	char *end;

	if (!isdigit((unsigned char)text[*text == '-']))
		return false;
	errno = 0;
	*value = strtoll(text, &end, base);
	return !errno && !*end && *value >= min && *value <= max;
}

static const char *skip_number(const char *text)
{
	return text + strspn(text, "0123456789.");
}

/* Multiplies the decimal number that starts @text by @scale, and drops any fraction left over. */
static bool parse_scaled(const char *text, uint64_t scale, uint64_t *value)
{
	const char *end = skip_number(text), *point = memchr(text, '.', end - text) ?: end;
	uint64_t whole = 0, fraction = 0;

	if (end - text == (point != end))
		return false;
	for (; text < point; text++)
		if (__builtin_mul_overflow(whole, 10, &whole) ||
		    __builtin_add_overflow(whole, *text - '0', &whole))
			return false;
	while (--end > point) {
		if (*end == '.')
			return false;
		fraction = (fraction + (*end - '0') * scale) / 10;
	}
	return !__builtin_mul_overflow(whole, scale, value) &&
	       !__builtin_add_overflow(*value, fraction, value);
}

static bool names_size(const char *suffix, const struct unit *unit)
{
	if (toupper((unsigned char)*suffix) != *unit->name)
		return false;
	return !suffix[1] || (unit->scale > 1 && (strcasecmp(suffix + 1, "B") == 0 ||
						  strcasecmp(suffix + 1, "iB") == 0));
}

bool parse_size(const char *text, uint64_t *bytes)
{
	const char *suffix = skip_number(text);

	for (const struct unit *unit = sizes; unit->name; unit++)
		if (names_size(*suffix ? suffix : "B", unit))
			return (unit->scale > 1 || !strchr(text, '.')) &&
			       parse_scaled(text, unit->scale, bytes);
	return false;
}

bool parse_time(const char *text, uint64_t *nanoseconds)
{
	const char *suffix = skip_number(text);

	for (const struct unit *unit = times; unit->name; unit++)
		if (strcmp(*suffix ? suffix : "s", unit->name) == 0)
			return parse_scaled(text, unit->scale, nanoseconds) &&
			       *nanoseconds <= INT64_MAX;
	return false;
}

static struct quantity in_units(double value, const struct unit *unit)
{
	struct quantity quantity;
	bool whole;

	while (unit[1].name && value >= (double)unit[1].scale)
		unit++;
	value /= (double)unit->scale;
	whole = value >= 99.95 || value == (double)(int)value;
	snprintf(quantity.text, sizeof(quantity.text), "%.*f%s", whole ? 0 : 1, value,
		 value > 0 ? unit->name : "");
	return quantity;
}

struct quantity size_text(uint64_t bytes)
{
	return in_units((double)bytes, sizes);
}

struct quantity time_text(uint64_t nanoseconds)
{
	return in_units((double)nanoseconds, times);
}

struct quantity count_text(double count)
{
	return in_units(count, counts);
}
