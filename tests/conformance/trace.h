/* A file of map traces, in the format that is described at the top of map-traces.txt. */
#pragma once

#include <stage.h>

#define TRACE_MAX_LINE 200
#define TRACE_MAX_LIST 4
#define TRACE_MAX_DIMS 3

enum verb {
	VERB_MAP,
	VERB_PUT,
	VERB_POP,
	VERB_PEEK,
	VERB_POPITEM,
	VERB_DONE,
	VERB_SIZE,
	VERB_INCOMPLETE,
	VERB_CLEAR,
	NR_VERBS,
};

/* A tensor whose elements are all the same. */
struct filled {
	int64_t shape[TRACE_MAX_DIMS];
	uint32_t ndim;
	size_t nr_elements;
	int64_t fill;
};

/* One line. It has the members that its verb takes. */
struct record {
	size_t line;
	enum verb verb;
	int64_t ordered, capacity, memory_limit;
	int64_t id, key;
	unsigned int nr; /* of a map's dtypes, or else of the indices */
	uint32_t dtypes[TRACE_MAX_LIST];
	int indices[TRACE_MAX_LIST];
	struct filled tensors[TRACE_MAX_LIST];
	char answer[TRACE_MAX_LINE + 1]; /* as written, since each has only one spelling */
};

struct trace {
	const char *path;
	struct record *records; /* the first is a map; for free() */
	size_t nr_records;
	size_t nr_cases;
};

/* Returns false, after printing why, unless the file is well formed and has a case. */
bool trace_load(struct trace *trace, const char *path);
