/* The one connection that a run of stagectl makes, and the options that shape it. */
#pragma once

#include "command.h"

extern const struct option_def endpoint_options[]; /* -e alone */
extern const struct option_def client_options[];   /* with --timeout and --wait */
extern const struct option_def parking_options[];  /* --no-wait */
extern const struct option_def dead_options[];	   /* --dead */
extern const struct option_def reader_options[];   /* that, and --group */

const char *client_endpoint(void);
/* Whether an endpoint is an address or a task, and so on another host. */
bool is_remote(const char *text);
/* Sets the members of @opts that concern other hosts. */
void client_add_host_opts(struct stage_open_opts *opts);

/* These return an enum status. What they open lasts until client_close(). */
int client_connect(struct stage_ctx **ctxp);
int client_open_map(const char *name, const struct stage_map_desc *desc, struct stage_map **mapp);
/* Gives the handle that reader_options choose. */
int client_open_reader(const char *name, struct stage_map **mapp);
struct stage_ctx *client_ctx(void);
void client_close(void);

/* The fields that a read through the handle from client_open_reader() gives. */
uint64_t client_readable_fields(const struct stage_map *map);
bool client_reads_as_group(void);

/* The deadline or the flag that the options give to a put or a read. */
struct stage_opts client_request_opts(void);
