/* The records of <stage/uapi.h> as they travel through read() and write(). Nothing here has state.
 */
#ifndef CHARDEV_WIRE_H
#define CHARDEV_WIRE_H

#include <stage.h>
#include <sys/types.h>

/* An entry always fits in the 31 pages that the kernel hands over in one piece. */
#define WIRE_MAX_PAYLOAD  (64 << 10)
#define WIRE_MAX_TRANSFER (96 << 10)

/* An SQE and its arguments, which are aligned to 8 bytes at least. */
struct entry {
	struct stage_sqe sqe;
	const char *args;
};

/* A map's name and description, which point into the record that they were read from. */
struct wire_map {
	const char *name;
	struct stage_map_desc desc;
	struct stage_field fields[STAGE_MAX_FIELDS];
};

static inline size_t wire_pad(size_t len)
{
	return (len + STAGE_ARG_ALIGN - 1) & ~(size_t)(STAGE_ARG_ALIGN - 1);
}

/* Returns the size of the entry that @data begins with, -EINVAL if it is cut short, or -E2BIG. */
ssize_t wire_read_entry(const char *data, size_t len, struct entry *entry);

/*
 * These return NULL, or what is wrong with the arguments. They check what the library's structs
 * cannot express, and leave the rest to the library.
 */
const char *wire_read_map(const struct entry *entry, struct wire_map *map);
const char *wire_read_tensors(const struct entry *entry, struct stage_tensor *tensors);

/* The writers need @dst zeroed, but for the name of a map, which they leave as it is. */
size_t wire_map_size(const struct stage_map_desc *desc);
void wire_write_map(void *dst, const struct stage_map_desc *desc);
size_t wire_tuple_size(const struct stage_tuple *tuple);
void wire_write_tuple(char *dst, const struct stage_tuple *tuple);

#endif
