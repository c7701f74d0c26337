/* A file that appears whole or not at all, and is on the disk once it has appeared. */
#pragma once

#include <limits.h>

#include "core/util.h"

struct new_file {
	int fd, folder;
	const char *path; /* the caller's, for messages */
	char name[NAME_MAX + 1];
	char draft[32]; /* its name meanwhile, if it has one */
};

/* Opens an empty file for reading and writing. Call new_file_close() even if this fails. */
int new_file_open(struct new_file *file, const char *path);
/* Replaces what the path names, which is a symbolic link's target. */
int new_file_commit(struct new_file *file);
void new_file_close(struct new_file *file);
