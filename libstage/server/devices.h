#pragma once

#include "server/state.h"

struct gpu_info;

int devices_init(struct server *server, const struct server_config *config);
void devices_destroy(struct server *server);
int devices_add_gpu(struct server *server, int id, int ordinal, const struct gpu_info *info);
/* 1, 0 past the last, or -EINPROGRESS while the GPUs are being looked for. */
int devices_stat(const struct server *server, uint64_t position, struct stage_device_stats *stats);
/* A device's position is also the id of its pool. */
const char *devices_name(const struct server *server, uint32_t position);
/*
 * Replaces the record's device string by the full name of the device that it leads to, which is the
 * CPU if *@gpup is NULL. -EINPROGRESS while the GPUs are being looked for.
 */
int devices_place(const struct conn *conn, struct stage_map_record *map, struct gpu **gpup);
