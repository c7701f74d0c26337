/* A file or a pipe that a put reads. Nothing is read ahead, so a pipe can hold several arrays. */
#pragma once

#include "npy_header.h"

struct input {
	const char *name; /* for messages */
	int fd;
	int64_t left; /* bytes, in a regular file; otherwise negative */
	char peeked[NPY_MAGIC_LEN];
	size_t nr_peeked;
	/* Reads from @fd, or from an archive's @source. *@got is 0 only at the end. */
	int (*read_some)(struct input *input, void *dst, size_t len, size_t *got);
	void *source;
};

/* All that return an int return an enum status. The path "-" is standard input. */
int input_open(struct input *input, const char *path);
void input_close(struct input *input);

/* Looks for the magic of .npy at the start, and leaves it to be read. */
int input_sniff(struct input *input, bool *is_npy);

/* Reads @len bytes, or fewer at the end. */
int input_read(struct input *input, void *dst, size_t len, size_t *got);
/* Reads @len bytes, or fails. */
int input_read_exactly(struct input *input, void *dst, size_t len);
/* Reads to the end, into memory with a byte to spare, which the caller frees even on failure. */
int input_slurp(struct input *input, char **bytes, size_t *len);
