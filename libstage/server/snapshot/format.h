/*
 * The snapshot file, as docs/snapshots.md specifies it: a header, an index and the blobs.
 *
 * Files of every version must open for ever. So nothing here may change, and neither may the
 * records of the uapi that the index holds. A new layout gets the next version.
 */
#pragma once

#include <stage/uapi.h>

#include "core/util.h"

#define SNAPSHOT_MAGIC	 "\x89STAGE\r\n"
#define SNAPSHOT_VERSION 1

/* Each part of the index starts at a multiple of this. */
#define INDEX_ALIGN 16
/* A blob keeps its address modulo this, and so its tensors their alignment. */
#define BLOB_ALIGN 64

struct file_header {
	char magic[8];
	uint32_t version;
	uint32_t crc; /* of the header, with zero here */
	uint64_t index_size, blobs_size;
	uint32_t index_crc, blobs_crc;
	uint32_t nr_maps, nr_blobs;
	uint64_t resv[2];
};

#define FILE_MAP_ABORTED (1U << 0)

/* Followed by the description, the abort's message and the keys. */
struct file_map {
	uint64_t nr_keys;
	uint64_t next_rank[2]; /* of each pair, the second is for the keys that were set aside */
	int64_t floor[2];
	int64_t auto_key;
	uint32_t finished_writers;
	uint32_t flags;
	uint32_t desc_size, message_size;
};

#define FILE_KEY_DEAD	   (1U << 0)
#define FILE_KEY_DISPLACED (1U << 1)

/* Followed by the places, and by a tensor's record for each of @fields. */
struct file_key {
	int64_t key;
	uint64_t age;
	uint64_t fields, missing;
	uint32_t flags;
	uint32_t group;
	uint32_t nr_places;
	uint32_t resv;
};

enum place_state {
	PLACE_WAITING = 1,
	PLACE_READY = 2,
	PLACE_TAKEN = 3,
};

struct file_place {
	int64_t rank;
	uint32_t deliveries;
	uint32_t state;
};

/* Bytes that lay side by side in one buffer. The table of these ends the index. */
struct file_blob {
	uint64_t size;
	uint32_t lead; /* its buffer has this many bytes before it, which are not in the file */
	uint32_t map;  /* 0 for the host's memory, or the number of a map on its GPU */
};

_Static_assert(sizeof(struct file_header) == 64 && sizeof(struct file_map) == 64 &&
		       sizeof(struct file_key) == 48 && sizeof(struct file_place) == 16 &&
		       sizeof(struct file_blob) == 16,
	       "these are stored");

static inline struct file_place *key_places(const struct file_key *key)
{
	return (struct file_place *)(key + 1);
}

static inline struct stage_tensor_record *key_tensors(const struct file_key *key)
{
	return (struct stage_tensor_record *)(key_places(key) + key->nr_places);
}

/* CRC-32C. @crc is that of the bytes before these, and 0 at first. */
uint32_t crc32c(uint32_t crc, const void *bytes, size_t len);
/* The same without the processor's help. */
uint32_t crc32c_portable(uint32_t crc, const void *bytes, size_t len);

static inline uint32_t header_crc(struct file_header header)
{
	header.crc = 0;
	return crc32c(0, &header, sizeof(header));
}
