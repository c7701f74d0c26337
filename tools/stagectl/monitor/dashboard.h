/* The page that top draws and stat --interval prints. */
#pragma once

#include <stdio.h>

#include "culprit.h"

#define DASHBOARD_PARTS CULPRIT_PARTS

/* Leaves out the columns that @width has no room for; 0 is any width. */
void dashboard_print(FILE *out, const struct sample *before, const struct sample *after,
		     size_t width);

/* Returns an enum status. */
int dashboard_check_interval(uint64_t interval);
