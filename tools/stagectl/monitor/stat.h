/* The forms of stagectl stat. Each prints a snapshot on stdout and returns an enum status. */
#ifndef STAGECTL_MONITOR_STAT_H
#define STAGECTL_MONITOR_STAT_H

#include "snapshot.h"

int stat_print_tables(const struct snapshot *snapshot);
int stat_print_prometheus(const struct snapshot *snapshot);
int stat_print_json(const struct snapshot *snapshot, bool one_line);

#endif
