/* A map's description as it travels: the map's record, its fields', and a trailer of options. */
#pragma once

#include <stage/uapi.h>

#include "core/util.h"

struct description {
	struct stage_map_record map;
	struct stage_field_record fields[];
};

/* A private copy is followed by this many zero bytes, which mark the end of its trailer. */
#define DESCRIPTION_END sizeof(struct stage_option_record)
#define MAX_DESCRIPTION (description_size(STAGE_MAX_FIELDS) + STAGE_MAX_TRAILER)

/* Without the trailer. */
static inline size_t description_size(uint32_t nr_fields)
{
	return sizeof(struct description) + nr_fields * sizeof(struct stage_field_record);
}

/* With nothing after the text's end, equal descriptions are equal byte for byte. */
bool text_is_padded(const char *text, size_t size);
int name_check(const char *name, bool container);
/* Checks a private copy of @len bytes, and fills in its defaults. */
int description_check(struct description *desc, size_t len);
int description_compare(const struct description *live, const struct description *given);

/* Whether a field takes a tensor whose dtype is valid. 0 or -EINVAL. */
int field_check_tensor(const struct stage_field_record *field, uint32_t dtype, const int64_t *shape,
		       uint32_t ndim);
/* Puts the field and the map in front of this thread's message, and returns @err. */
__cold int field_blame(const struct description *desc, unsigned int field, int err);

/* Room for a field's index and name. */
#define FIELD_TEXT_SIZE (STAGE_MAX_FIELD_NAME + 32)
const char *field_format(char text[FIELD_TEXT_SIZE], const struct description *desc,
			 unsigned int field);
