/* A ring's life on the server. */
#include "server/ring/ring.h"

#include "io/fd.h"

static void on_doorbell(struct watch *watch)
{
	struct server_ring *ring = container_of(watch, struct server_ring, doorbell);
	int rings = doorbell_drain(watch->fd);

	if (rings < 0) {
		ring_close(ring);
		return;
	}
	server_lock(ring->server);
	ring->doorbells += rings;
	if (!ring->stopped)
		poll_ring_rang(ring);
	server_unlock(ring->server);
}

static struct server_ring *ring_new(struct conn *conn, uint32_t entries)
{
	struct server_ring *ring = aligned_alloc(_Alignof(struct server_ring), sizeof(*ring));

	if (!ring)
		return NULL;
	*ring = (struct server_ring){
		.conn = conn, .server = conn->server, .entries = entries, .refs = 1
	};
	ring->doorbell = (struct watch){ .fd = -1, .ready = on_doorbell };
	list_init(&ring->parked);
	list_init(&ring->offloaded);
	list_init(&ring->backlog);
	list_init(&ring->unpublished_link);
	list_init(&ring->polled_link);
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
	free(ring);
}

/* Returns the memory's descriptor. */
static int ring_alloc_memory(struct server_ring *ring, struct ring_grant *grant)
{
	int fd = shm_create(&ring->shm, "libstage-ring", grant->layout.size), socks[2], ret;

	if (fd < 0)
		return fd;
	ring_mem_init(&ring->mem, ring->shm.base, &grant->layout);
	ring->requests = aligned_alloc(64, grant->layout.slots * sizeof(*ring->requests));
	ret = ring->requests ? arg_fifo_init(&ring->cq_args, &ring->mem) : fail_nomem();
	ret = ret ?: doorbell_pair(socks);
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

static int ring_register(struct server_ring *ring)
{
	struct server *server = ring->server;
	struct conn *conn = ring->conn;
	int ret;

	server_lock(server);
	if (conn->closed)
		ret = fail(-ECONNRESET, "the server has closed this connection");
	else if (conn->nr_rings == STAGE_MAX_RINGS)
		ret = fail(-E2BIG, "a context is limited to %d rings (STAGE_MAX_RINGS)",
			   STAGE_MAX_RINGS);
	else
		ret = id_table_reserve(&server->rings, 1);
	if (!ret) {
		ring->id = id_table_add(&server->rings, ring);
		list_add_tail(&conn->rings, &ring->conn_link);
		conn->nr_rings++;
	}
	server_unlock(server);
	return ret;
}

int ring_open(struct conn *conn, uint32_t entries, struct server_ring **ringp,
	      struct ring_grant *grant, int *mem_fd)
{
	struct server_ring *ring;
	int fd, ret;

	if (!entries)
		return fail(-EINVAL, "a ring needs at least one entry");
	if (entries > STAGE_MAX_ENTRIES)
		return fail(-E2BIG,
			    "%u requests in flight are past the limit of %d (STAGE_MAX_ENTRIES)",
			    entries, STAGE_MAX_ENTRIES);
	ring = ring_new(conn, entries);
	if (!ring)
		return fail_nomem();
	ring_layout_init(&grant->layout, entries);
	fd = ring_alloc_memory(ring, grant);
	if (fd < 0) {
		ret = fd;
		goto err_unref;
	}
	/* The host calls in, so nobody listens to its doorbells. */
	ret = conn_is_embedded(conn) ? 0 : loop_add(conn->server->loop, &ring->doorbell);
	ret = ret ?: ring_register(ring);
	if (ret)
		goto err_close;
	grant->layout.id = ring->id;
	*mem_fd = fd;
	*ringp = ring;
	return 0;

err_close:
	loop_del(conn->server->loop, &ring->doorbell);
	fd_close(grant->doorbell);
	fd_close(fd);
err_unref:
	ring_unref(ring);
	return ret;
}

void ring_stop(struct server_ring *ring)
{
	if (!ring->id)
		return;
	ring->stopped = true;
	ring_cancel_all(ring);
	cq_discard_backlog(ring);
	poll_forget_ring(ring);
	id_table_del(&ring->server->rings, ring->id);
	ring->id = 0;
	/* What was posted before now still counts, and must be there when the client wakes. */
	cq_publish(ring);
	shutdown(ring->doorbell.fd, SHUT_RDWR);
}

void ring_close(struct server_ring *ring)
{
	struct server *server = ring->server;

	server_lock(server);
	ring_stop(ring);
	list_del(&ring->conn_link);
	ring->conn->nr_rings--;
	server_unlock(server);
	loop_del(server->loop, &ring->doorbell);
	ring_unref(ring);
}
