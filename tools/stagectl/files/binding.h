/* The operands of put, get, pop and popitem: a key, and FIELD=FILE pairs. */
#pragma once

#include "../command.h"

struct binding {
	const struct stage_field *field;
	int index;
	char label[STAGE_MAX_FIELD_NAME + 1];
	const char *path;
	bool raw; /* bare bytes, not .npy */
};

struct bindings {
	struct binding items[STAGE_MAX_FIELDS]; /* in the order of the operands */
	int indices[STAGE_MAX_FIELDS];		/* rising, as requests want them */
	unsigned int nr;
	uint64_t mask;
};

extern const struct option_def binding_options[];

#define BINDING_DETAILS                                                                     \
	"FIELD is a name or an index; without \"FIELD=\", the Nth file is the Nth field.\n" \
	"FILE is a .npy file, or - for a pipe of them. On a uint8 field, a file with\n"     \
	"any other name is raw bytes.\n"

/* These return an enum status. */
int parse_key(const char *text, int64_t *key);
int bindings_parse(struct bindings *bindings, const struct stage_map *map, char **operands);

/* Narrows a request to the bound fields, if there are any. */
void bindings_select(const struct bindings *bindings, struct stage_opts *opts);
bool binding_is_pipe(const struct binding *binding);
