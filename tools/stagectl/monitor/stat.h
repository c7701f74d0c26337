/* The forms of stagectl stat. Each prints a sample on stdout and returns an enum status. */
#ifndef STAGECTL_MONITOR_STAT_H
#define STAGECTL_MONITOR_STAT_H

#include "sample.h"

int stat_print_tables(const struct sample *sample);
int stat_print_prometheus(const struct sample *sample);
int stat_print_json(const struct sample *sample, bool one_line);

#endif
