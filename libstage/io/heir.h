/*
 * An heir: a forked child and its descendants, as holders of the buffers that they inherited.
 *
 * It is a memfd with a count of holders for each reference. They map it and keep no descriptor. The
 * kernel refuses to seal a file that anyone can write through a mapping, which tells when the last
 * of them has exited or exec'd.
 */
#pragma once

#include "core/containers/list.h"
#include "io/shm.h"

struct heir {
	struct list link;
	int fd;
	const uint32_t *holders; /* a view that does not keep the file from being sealed */
	uint32_t nr_refs;
};

/* Maps the counts, all 0, in @holders. The caller unmaps them once the child has inherited that. */
int heir_create(struct heir *heir, uint32_t nr_refs, struct shm *holders);
/* Takes over @fd, which is another process's heir->fd, unless it fails. */
int heir_adopt(struct heir *heir, int fd);
void heir_destroy(struct heir *heir);
bool heir_has_ended(const struct heir *heir);
/* Means nothing once the heir has ended. */
bool heir_holds(const struct heir *heir, uint32_t ref);
