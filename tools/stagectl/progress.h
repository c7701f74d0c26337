/* What a person sees of a save or a restore. */
#pragma once

#include "util.h"

/* On a terminal, keeps one line up to date once it has taken a while. It is gone at the end. */
void progress_show(const struct stage_snapshot_status *status);
void progress_clear(void);

/* Such as "saved 2 maps with 100 keys (4.0M)". The caller frees it. */
char *progress_summary(const struct stage_snapshot_status *status);
/* Such as "2 maps with 100 keys (4.0M)". Likewise. */
char *contents_text(uint64_t maps, uint64_t keys, uint64_t bytes);
