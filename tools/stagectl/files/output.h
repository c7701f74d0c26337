/*
 * A file that appears whole or not at all, or else a pipe or a device. Once output_flush() and
 * output_publish() have succeeded, the bytes are on the disk or with the pipe's reader.
 */
#pragma once

#include "../util.h"

struct output {
	const char *name; /* for messages */
	int fd;
	char *folder, *target; /* both NULL unless it is a regular file */
	char *temporary;       /* the name that it has until it is published, if any */
};

/* All that return an int return an enum status. The path "-" is standard output. */
int output_open(struct output *output, const char *path);
int output_write(struct output *output, const void *bytes, size_t len);
int output_flush(struct output *output);
int output_publish(struct output *output);

/* Waits until a pipe's reader has taken every byte, and fails if it leaves first. */
int output_await_reader(struct output *output);

/* Whether publishing one would undo the other. */
bool output_collides(const struct output *a, const struct output *b);
bool output_is_stdout(const struct output *output);

/* Discards what was not published. Call it after a failed open too. */
void output_close(struct output *output);
