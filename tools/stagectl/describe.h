/* Words for what the server reports, shared by the commands that print it. */
#pragma once

#include "table.h"

const char *io_name(uint32_t io);
const char *map_state_name(const struct stage_map_stats *map);

/* The TYPE:ID at the end of a full device name. */
const char *device_short_name(const char *name);

/* These return strings to free. A field without a name goes by its index. */
char *field_label(const struct stage_map_desc *desc, unsigned int index);
char *fields_text(const struct stage_map_desc *desc, uint64_t mask);
char *shape_text(const int64_t *shape, uint32_t ndim);
/* Such as "process 7", or with a host that is not empty "process 7 on 10.0.0.2". */
char *process_text(uint32_t pid, const char *host);
char *holder_text(const struct stage_holder_stats *holder);
/* Adds @word, which it frees, to a list that starts as NULL. */
char *join(char *list, const char *separator, char *word);

/* Cells such as 3/8 and 1.5M/2G, or only the first half where there is no bound. */
void table_add_keys(struct table *table, const struct stage_map_stats *map);
void table_add_bytes(struct table *table, uint64_t bytes, uint64_t limit);

void print_server_line(FILE *out, const struct stage_server_stats *server);
