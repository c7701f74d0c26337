/* The forms of stagectl stat. Each prints a sample on stdout and returns an enum status. */
#pragma once

#include "sample.h"

int stat_print_tables(const struct sample *sample);
int stat_print_prometheus(const struct sample *sample);
int stat_print_json(const struct sample *sample, bool one_line);
