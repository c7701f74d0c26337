/* The checks of a snapshot, which trust nothing in it and need no server. */
#pragma once

#include "core/description.h"
#include "server/snapshot/format.h"

struct parsed_map {
	const struct file_map *head;
	struct description *desc; /* a private copy, or NULL once a map has taken it over */
	const char *message;	  /* without a NUL */
	const struct file_key **keys;
};

struct parsed_index {
	struct parsed_map *maps;
	uint32_t nr_maps, nr_blobs;
	uint64_t nr_keys;
	const struct file_blob *blobs;
};

/* @header holds the first bytes of a file of @file_size, and zeros past its end. */
int parse_header(const struct file_header *header, uint64_t file_size);
/*
 * @parsed points into @bytes, which are aligned to INDEX_ALIGN. Call parsed_free() even if this
 * fails. Only a repeated key or map is left for the restore to find.
 */
int parse_index(struct parsed_index *parsed, const struct file_header *header, const char *bytes);
void parsed_free(struct parsed_index *parsed);

#define fail_damaged(...) fail(-EBADMSG, "the file is damaged: " __VA_ARGS__)
