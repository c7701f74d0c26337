#include "archive.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* numpy.savez() calls the arrays that it is given without names arr_0, arr_1 and so on. */
#define UNNAMED "arr_"

const struct archive_format *archive_format_of(const char *path)
{
	static const struct archive_format *const formats[] = { &npz_format, &safetensors_format };
	const char *suffix = strrchr(path, '.');

	for (size_t i = 0; suffix && i < ARRAY_SIZE(formats); i++)
		if (strcasecmp(suffix, formats[i]->suffix) == 0)
			return formats[i];
	return NULL;
}

/* A clone of a model's or a data set's repository has these until Git LFS fetches the files. */
static bool is_lfs_pointer(const char *path)
{
	static const char start[] = "version https://git-lfs";
	char found[sizeof(start)];
	struct stat st;
	FILE *file = !stat(path, &st) && S_ISREG(st.st_mode) ? fopen(path, "re") : NULL;
	bool is_pointer = file && fgets(found, sizeof(found), file) && strcmp(found, start) == 0;

	if (file)
		fclose(file);
	return is_pointer;
}

int archive_open(struct archive *archive, const char *path)
{
	*archive = (struct archive){ archive_format_of(path), path };
	if (is_lfs_pointer(path))
		return failure(
			"%s: it is only a Git LFS pointer: \"git lfs pull\" fetches the file",
			path);
	return archive->format->open(archive);
}

void archive_close(struct archive *archive)
{
	if (archive->reader)
		archive->format->close(archive->reader);
	for (size_t i = 0; i < ARRAY_SIZE(archive->names); i++)
		free(archive->names[i]);
}

void archive_add(struct archive *archive, const char *name, size_t len)
{
	if (archive->nr < ARRAY_SIZE(archive->names))
		archive->names[archive->nr] = must(strndup(name, len));
	archive->nr++;
}

static int field_of(const char *name, const struct stage_map *map)
{
	int index = field_find(map, name);

	if (index < 0 && strncmp(name, UNNAMED, strlen(UNNAMED)) == 0)
		return field_find(map, name + strlen(UNNAMED));
	return index;
}

bool archive_names_a_field(const struct archive *archive, const struct stage_map *map)
{
	for (size_t i = 0; i < ARRAY_SIZE(archive->names) && archive->names[i]; i++)
		if (field_of(archive->names[i], map) >= 0)
			return true;
	return false;
}

int archive_bind(struct archive *archive, struct bindings *bindings, const struct stage_map *map)
{
	int status = STATUS_DONE;

	if (!archive->nr || archive->nr > STAGE_MAX_FIELDS)
		return failure("%s: it holds %zu arrays, and a key takes from 1 to %d",
			       archive->path, archive->nr, STAGE_MAX_FIELDS);
	for (unsigned int i = 0; i < archive->nr && !status; i++) {
		struct binding binding = { .index = field_of(archive->names[i], map),
					   .path = archive->path,
					   .archive = archive,
					   .member = i };

		if (binding.index < 0)
			return no_such_field(map, archive->path, archive->names[i]);
		status = bindings_add(bindings, map, binding);
	}
	return status;
}

int archive_load(const struct binding *binding, struct loaded *loaded)
{
	struct archive *archive = binding->archive;
	char *name = format("%s: array \"%s\"", archive->path, archive->names[binding->member]);
	int status = archive->format->load(archive, binding, name, loaded);

	free(name);
	return status;
}
