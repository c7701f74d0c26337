/* Naming what holds a pipeline up: a lease's holder, a group, a field, or who has the memory. */
#pragma once

#include <stdio.h>

#include "sample.h"
#include "verdict.h"

/* What these functions need of a sample. */
#define CULPRIT_PARTS                                                                  \
	(SAMPLE_MAPS | SAMPLE_MISSING | SAMPLE_GROUPS | SAMPLE_POOLS | SAMPLE_QUOTAS | \
	 SAMPLE_HOLDERS)

/* A paragraph of sentences, one on each line. */
struct notes {
	FILE *out;
	size_t nr;
};

/* Frees @sentence, which has no full stop yet. */
void note(struct notes *notes, char *sentence);

/* The group with the most keys that it has been offered and has not taken, or NULL. */
const struct stage_group_stats *slowest_group(const struct sample *sample,
					      const struct stage_map_stats *map);

/* These return a clause to free. @map is one of the sample's. */
char *blame_holder(const struct sample *sample, const struct stage_map_stats *map);
char *blame_group(const struct stage_group_stats *group);
char *blame_join(const struct sample *sample, const struct stage_map_stats *map);

/* In these two, @before is an earlier sample or NULL. */
enum shortage shortage_of_map(const struct sample *before, const struct sample *after,
			      const struct stage_map_stats *map);
/* Notes who holds each pool or quota that is full. */
void blame_memory(struct notes *notes, const struct sample *before, const struct sample *after);
