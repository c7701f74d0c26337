/* The map handles of one open file, each with the leases that were taken through it. */
#ifndef CHARDEV_HANDLES_H
#define CHARDEV_HANDLES_H

#include <stage.h>
#include <sys/queue.h>

#define MAX_HANDLES 1024

struct lease {
	TAILQ_ENTRY(lease) link;
	uint64_t token;
};

struct handle {
	uint32_t id;
	struct stage_map *map; /* NULL until the open completes */
	bool closing;
	TAILQ_HEAD(, lease) leases;
};

struct handles {
	struct handle *slots[MAX_HANDLES];
	uint32_t serial; /* sets an id apart from the earlier ones of its slot */
};

/* Returns 0, -E2BIG or -ENOMEM. */
int handle_new(struct handles *handles, struct handle **handlep);
/* NULL unless @id is open. */
struct handle *handle_by_id(const struct handles *handles, uint32_t id);
/* Offers its leased keys again. None of its requests may be in flight. */
void handle_release(struct handles *handles, struct handle *handle);
void handles_release_all(struct handles *handles);

/* NULL unless the lease was taken through @handle and not ended through it. */
struct lease *lease_find(const struct handle *handle, uint64_t token);
void lease_forget(struct handle *handle, struct lease *lease);

#endif
