/* The operands of put, get, pop and popitem: a key, and FIELD=FILE pairs. */
#pragma once

#include "../command.h"

struct binding {
	const struct stage_field *field;
	int index;
	char label[STAGE_MAX_FIELD_NAME + 1];
	const char *path;
	bool raw; /* bare bytes, not .npy */
	/* Set if the array is one of several in its file. */
	struct archive *archive;
	unsigned int member;
	/* Set for a ragged column of a batch: the file that says where its rows begin. */
	const char *offsets_path;
};

struct bindings {
	struct binding items[STAGE_MAX_FIELDS]; /* in the order of the operands */
	int indices[STAGE_MAX_FIELDS];		/* rising, as requests want them */
	unsigned int nr;
	uint64_t mask;
};

extern const struct option_def binding_options[];
extern const struct option_def ragged_options[];

#define BINDING_DETAILS                                                                     \
	"FIELD is a name or an index; without \"FIELD=\", the Nth file is the Nth field.\n" \
	"FILE is a .npy file, or - for a pipe of them. On a uint8 field, a file with\n"     \
	"any other name is raw bytes.\n"

/* These return an enum status. */
int parse_key(const char *text, int64_t *key);
/* These add to bindings that start as zeros. @binding has its index and its file. */
int bindings_add(struct bindings *bindings, const struct stage_map *map, struct binding binding);
int bindings_add_operand(struct bindings *bindings, const struct stage_map *map,
			 const char *operand);
/* Gives the bound fields the files that --ragged names. @batch says whether that is allowed. */
int bindings_add_offsets(struct bindings *bindings, const struct stage_map *map, bool batch);
/* Says that @name, which is from @path unless that is NULL, is no field's. */
int no_such_field(const struct stage_map *map, const char *path, const char *name);

/* The field with this name, or else this index. Negative if there is none. */
int field_find(const struct stage_map *map, const char *name);
/* Whether the operand starts with FIELD=. */
bool operand_names_field(const struct stage_map *map, const char *operand);
bool all_files_are_raw(void);

/* Narrows a request to the bound fields, if there are any. */
void bindings_select(const struct bindings *bindings, struct stage_opts *opts);
/* The binding of a ragged column's offsets. */
struct binding binding_of_offsets(const struct binding *column);
bool binding_is_pipe(const struct binding *binding);
