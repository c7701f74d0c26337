/* Keeps a GPU id map from being reset under the maps that rely on it. */
#ifndef CORE_GPU_IDS_H
#define CORE_GPU_IDS_H

#include <stage/device.h>

/* Looks @id up and takes a hold in one step. Returns the ordinal, or -ENOENT and no hold. */
int gpu_ids_hold(struct stage_gpu_ids *ids, int id);
void gpu_ids_unhold(struct stage_gpu_ids *ids);

#endif
