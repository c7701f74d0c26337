/* Files that hold several named arrays, which a put takes whole: .npz and .safetensors. */
#pragma once

#include "load.h"

struct archive {
	const struct archive_format *format;
	const char *path;
	void *reader;		       /* the format's own */
	size_t nr;		       /* of arrays */
	char *names[STAGE_MAX_FIELDS]; /* of the first of them */
};

/* All that return an int return an enum status. */
struct archive_format {
	const char *suffix;
	/* Sets archive->reader, and calls archive_add() for each array. */
	int (*open)(struct archive *archive);
	/* @name stands for the array in messages. */
	int (*load)(struct archive *archive, const struct binding *binding, const char *name,
		    struct loaded *loaded);
	void (*close)(void *reader);
};

extern const struct archive_format npz_format, safetensors_format;

/* Goes by the file's name. NULL if that is no archive's. */
const struct archive_format *archive_format_of(const char *path);

/* Call archive_close() even if this fails. */
int archive_open(struct archive *archive, const char *path);
void archive_close(struct archive *archive);
void archive_add(struct archive *archive, const char *name, size_t len);

/* Whether any of its arrays has the name of a field. */
bool archive_names_a_field(const struct archive *archive, const struct stage_map *map);
/* Binds each array to the field of its name. */
int archive_bind(struct archive *archive, struct bindings *bindings, const struct stage_map *map);
int archive_load(const struct binding *binding, struct loaded *loaded);
