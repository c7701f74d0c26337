/* The forms of stagectl stat. */
#pragma once

#include <stdio.h>

#include "sample.h"

#define STAT_PARTS \
	(SAMPLE_MAPS | SAMPLE_GROUPS | SAMPLE_RINGS | SAMPLE_POOLS | SAMPLE_QUOTAS | SAMPLE_HOLDERS)

/* These print a sample on stdout, and return an enum status. */
int stat_print_tables(const struct sample *sample);
int stat_print_json(const struct sample *sample, bool one_line);

void stat_write_prometheus(FILE *out, const struct sample *sample);
