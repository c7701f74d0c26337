/* The table of a map's options, and their form on the wire. */
#pragma once

#include <stage/map.h>

#include "core/description.h"

/* Where an integer lies in a struct. */
struct member {
	uint16_t offset, size;
};

struct map_option {
	struct stage_map_option info;
	struct member in_desc;	 /* of struct stage_map_desc */
	struct member in_record; /* of struct stage_map_record, unless it has a @type */
	uint32_t flag;		 /* its bit, if it shares its members with other flags */
	uint32_t type;		 /* of its record in the trailer */
	uint32_t feature;	 /* the STAGE_FEAT_* bit of those who know that type */
	bool fastpath;		 /* the fast path may serve a map that sets it */
	const char *if_unset;	 /* what messages say of a map without this flag */
};

/* The record of any option but the groups, whose list lies in the place of @value. */
struct number_record {
	struct stage_option_record head;
	uint64_t value;
};

/* Ends with a row that has no name. */
extern const struct map_option map_options[];

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares @option. */
#define for_each_map_option(option) \
	for (const struct map_option *option = map_options; option->info.name; option++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* STAGE_FEAT_MAP_OPTIONS, and the feature of every row. */
uint32_t map_options_features(void);

/* The bytes that options_encode() puts after the fields' records. */
size_t options_size(const struct stage_map_desc *config);
/* @desc is zeroed, but for its number of fields. */
void options_encode(struct description *desc, const struct stage_map_desc *config);

/* Checks the options of @len bytes, which hold at least the fields' records. */
int options_check(struct description *desc, size_t len);

/* These four take a private copy, whose trailer is whole records and then DESCRIPTION_END. */
uint64_t option_value(const struct description *desc, const struct map_option *option);
/* With the trailer. */
size_t description_len(const struct description *desc);
/* Gives the options and the number of fields. The groups point into @desc. */
struct stage_map_desc options_decode(const struct description *desc);
bool description_allows_fastpath(const struct description *desc);

/* The index of the group with that name, or -1. */
int group_find(const struct stage_group *groups, uint64_t nr, const char *name);

/* Refuses an option that needs more than @features, which are those of @peer, as in "server". */
int options_check_peer(const struct stage_map_desc *config, const char *map_name, uint32_t features,
		       const char *peer);
