/* Maps as they were at one instant: a snapshot's index, and references to its payloads. */
#pragma once

#include "server/snapshot/format.h"
#include "server/snapshot/job.h"

struct growing {
	char *bytes;
	size_t len, size;
};

/* The payload of a tensor that lies in a buffer. */
struct payload {
	_Alignas(INDEX_ALIGN) struct buffer *buffer; /* with a reference */
	struct gpu *gpu;			     /* NULL in the host's pool */
	uint64_t offset, size;
	size_t record_at;  /* in the index */
	uint32_t map;	   /* counted from 1 */
	uint64_t file_end; /* once the blobs are laid out: where its own ends, among them */
};

struct capture {
	struct job *job;
	struct growing index, payloads;
	uint32_t nr_maps;
	bool only_copy;	    /* the maps are gone, so a write that fails must release nothing */
	size_t nr_released; /* of the payloads, which are then in the order of the file */
};

/* Adds @len zeros, padded to INDEX_ALIGN. NULL without memory. */
void *growing_add(struct growing *growing, size_t len);
/* Drops the references of the payloads before the one with index @end. */
void capture_release(struct capture *capture, size_t end);

static inline struct payload *capture_payloads(const struct capture *capture)
{
	return (struct payload *)(void *)capture->payloads.bytes;
}

static inline size_t capture_nr_payloads(const struct capture *capture)
{
	return capture->payloads.len / sizeof(struct payload);
}
