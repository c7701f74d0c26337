/* Making and freeing a ring's memory. */
#include "server/ring/ring.h"
#include "io/fd.h"
#include "server/ring/request.h"

static struct server_ring *ring_alloc(struct conn *conn, uint32_t entries)
{
	struct server_ring *ring = aligned_alloc(_Alignof(struct server_ring), sizeof(*ring));

	if (!ring)
		return NULL;
	*ring = (struct server_ring){
		.conn = conn, .server = conn->server, .entries = entries, .refs = 1
	};
	ring->doorbell.fd = -1;
	list_init(&ring->parked);
	list_init(&ring->offloaded);
	list_init(&ring->backlog);
	list_init(&ring->unpublished_link);
	list_init(&ring->polled_link);
	chore_init(&ring->chore);
	chore_init(&ring->undoing);
	hash_init(&ring->by_user_data);
	return ring;
}

void ring_unref(struct server_ring *ring)
{
	if (add_fetch(&ring->refs, -1))
		return;
	socket_close(ring->doorbell.fd);
	shm_unmap(&ring->shm);
	hash_destroy(&ring->by_user_data);
	arg_fifo_destroy(&ring->cq_args);
	free(ring->requests);
	free(ring->receipts);
	free(ring);
}

/* Returns the memory's descriptor. */
static int ring_alloc_memory(struct server_ring *ring, struct ring_grant *grant)
{
	int fd = shm_create(&ring->shm, "libstage-ring", grant->layout.size), ret;
	int socks[2] = { -1, -1 };

	if (fd < 0)
		return fd;
	ring_mem_init(&ring->mem, ring->shm.base, &grant->layout);
	ring->requests = aligned_alloc(64, grant->layout.slots * sizeof(*ring->requests));
	ring->receipts = calloc(grant->layout.slots, sizeof(*ring->receipts));
	ret = ring->requests && ring->receipts ? arg_fifo_init(&ring->cq_args, &ring->mem) :
						 fail_nomem();
	if (!ret && !ring->conn->waker)
		ret = doorbell_pair(socks);
	if (ret) {
		fd_close(fd);
		return ret;
	}
	ring->armed = SERVER_ASLEEP;
	ring->mem.header->server_asleep = SERVER_ASLEEP;
	ring->doorbell.fd = socks[0];
	grant->doorbell = socks[1];
	grant->base = ring->shm.base;
	return fd;
}

int ring_create(struct conn *conn, uint32_t entries, struct server_ring **ringp,
		struct ring_grant *grant)
{
	int fd;

	if (!entries)
		return fail(-EINVAL, "a ring needs at least one entry");
	if (entries > STAGE_MAX_ENTRIES)
		return fail(-E2BIG,
			    "%u requests in flight are past the limit of %d (STAGE_MAX_ENTRIES)",
			    entries, STAGE_MAX_ENTRIES);
	*ringp = ring_alloc(conn, entries);
	if (!*ringp)
		return fail_nomem();
	ring_layout_init(&grant->layout, entries);
	fd = ring_alloc_memory(*ringp, grant);
	if (fd < 0)
		ring_unref(*ringp);
	return fd;
}
