#include "trace.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_FILL     250
#define MAX_ELEMENTS (1 << 27)

/* After the first mistake, nothing more is taken. */
struct parser {
	const char *at;
	const char *expected; /* what should have been at @at */
};

static void require(struct parser *p, bool holds, const char *expected)
{
	if (!holds && !p->expected)
		p->expected = expected;
}

static bool take(struct parser *p, const char *text)
{
	if (p->expected || strncmp(p->at, text, strlen(text)) != 0)
		return false;
	p->at += strlen(text);
	return true;
}

static void expect(struct parser *p, const char *text)
{
	require(p, take(p, text), text);
}

/* Returns @min after a mistake. */
static int64_t number(struct parser *p, const char *prefix, int64_t min, int64_t max)
{
	int64_t value;
	char *end;

	expect(p, prefix);
	require(p, isdigit((unsigned char)p->at[p->at[0] == '-']), "a number");
	errno = 0;
	value = strtoll(p->at, &end, 10);
	require(p, !errno && value >= min && value <= max, "a number in range");
	if (p->expected)
		return min;
	p->at = end;
	return value;
}

/* Returns the position in @words of the one that comes next. */
static int one_of(struct parser *p, const char *const *words, int nr, const char *expected)
{
	for (int i = 0; i < nr; i++)
		if (strlen(words[i]) == strcspn(p->at, " ,") && take(p, words[i]))
			return i;
	require(p, false, expected);
	return 0;
}

static void parse_map(struct parser *p, struct record *r)
{
	static const char *const names[] = { "u8", "i32", "i64", "f32", "f64" };
	static const uint32_t dtypes[] = { STAGE_UINT8, STAGE_INT32, STAGE_INT64, STAGE_FLOAT32,
					   STAGE_FLOAT64 };

	r->ordered = number(p, " ordered=", 0, 1);
	r->capacity = number(p, " capacity=", 0, INT64_MAX);
	r->memory_limit = number(p, " memory_limit=", 0, INT64_MAX);
	expect(p, " dtypes=");
	do
		r->dtypes[r->nr++] =
			dtypes[one_of(p, names, sizeof(names) / sizeof(*names), "a dtype")];
	while (r->nr < TRACE_MAX_LIST && take(p, ","));
	require(p, !*p->at, "the end of the line");
}

static void parse_shape(struct parser *p, struct filled *tensor)
{
	tensor->nr_elements = 1;
	if (take(p, "s"))
		return;
	do {
		int64_t dim = number(p, "", 0, INT64_MAX);

		tensor->shape[tensor->ndim++] = dim;
		/* This saturates, since a later dimension may be 0. */
		if (__builtin_mul_overflow(tensor->nr_elements, dim, &tensor->nr_elements))
			tensor->nr_elements = SIZE_MAX;
	} while (tensor->ndim < TRACE_MAX_DIMS && take(p, "x"));
	require(p, tensor->nr_elements <= MAX_ELEMENTS, "a smaller tensor");
}

static void parse_tensors(struct parser *p, struct record *r)
{
	for (unsigned int i = 0; i < r->nr; i++) {
		expect(p, i ? "," : " shape=");
		parse_shape(p, &r->tensors[i]);
	}
	for (unsigned int i = 0; i < r->nr; i++) {
		bool any = r->tensors[i].nr_elements;

		r->tensors[i].fill = number(p, i ? "," : " fill=", any, any ? MAX_FILL : 0);
	}
}

static void parse_request(struct parser *p, struct record *r, int64_t id)
{
	r->id = number(p, " id=", 1, INT64_MAX);
	require(p, r->id == id, "the next id of the case");
	if (r->verb != VERB_POPITEM)
		r->key = number(p, " key=", INT64_MIN, INT64_MAX);
	expect(p, " idx=");
	do
		r->indices[r->nr++] = number(p, "", INT32_MIN, INT32_MAX);
	while (r->nr < TRACE_MAX_LIST && take(p, ","));
	if (r->verb == VERB_PUT)
		parse_tensors(p, r);
}

static void parse_record(struct parser *p, struct record *r, int64_t *last_id)
{
	static const char *const verbs[NR_VERBS] = { "map",  "put",	   "pop",
						     "peek", "popitem",	   "done",
						     "size", "incomplete", "clear" };

	r->verb = one_of(p, verbs, NR_VERBS, "an operation");
	switch (r->verb) {
	case VERB_MAP:
		*last_id = 0;
		parse_map(p, r);
		return;
	case VERB_PUT:
	case VERB_POP:
	case VERB_PEEK:
	case VERB_POPITEM:
		parse_request(p, r, ++*last_id);
		break;
	case VERB_DONE:
		r->id = number(p, " id=", 1, INT64_MAX);
		break;
	default:
		break;
	}
	expect(p, " => ");
	require(p, *p->at, "an answer");
	snprintf(r->answer, sizeof(r->answer), "%s", p->at);
}

/* @text is @len bytes without their newline. */
static bool add_line(struct trace *trace, size_t line, const char *text, size_t len,
		     int64_t *last_id)
{
	struct record record = { .line = line }, *records = trace->records;
	size_t nr = trace->nr_records;
	struct parser p = { text };

	require(&p, len <= TRACE_MAX_LINE && strlen(text) == len, "at most 200 bytes of text");
	parse_record(&p, &record, last_id);
	require(&p, nr || record.verb == VERB_MAP, "a map first");
	if (p.expected) {
		fprintf(stderr, "%s:%zu: malformed at column %td: expected \"%s\"\n", trace->path,
			line, p.at - text + 1, p.expected);
		return false;
	}
	if (!(nr & (nr - 1)))
		records = reallocarray(records, nr ? 2 * nr : 1, sizeof(record));
	if (!records) {
		perror(trace->path);
		return false;
	}
	trace->records = records;
	trace->records[trace->nr_records++] = record;
	trace->nr_cases += record.verb == VERB_MAP;
	return true;
}

bool trace_load(struct trace *trace, const char *path)
{
	FILE *file = fopen(path, "re");
	size_t size = 0, line = 0;
	int64_t last_id = 0;
	char *text = NULL;
	bool good = true;
	ssize_t len;

	*trace = (struct trace){ .path = path };
	if (!file) {
		perror(path);
		return false;
	}
	while (good && (len = getline(&text, &size, file)) > 0) {
		line++;
		if (text[len - 1] == '\n')
			text[--len] = '\0';
		good = text[0] == '#' || add_line(trace, line, text, len, &last_id);
	}
	if (good && !feof(file)) {
		perror(path);
		good = false;
	} else if (good && !trace->nr_cases) {
		fprintf(stderr, "%s:%zu: the file ends with no case\n", path, line);
		good = false;
	}
	free(text);
	fclose(file);
	return good;
}
