#include "support/raw.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>

#include "core/description.h"
#include "io/barrier.h"
#include "io/endpoint.h"
#include "io/fd.h"
#include "io/socket.h"

static void await_input(int fd)
{
	while (poll(&(struct pollfd){ fd, POLLIN }, 1, -1) < 0 && errno == EINTR)
		;
}

int raw_dial(struct raw *raw, const char *endpoint)
{
	struct endpoint parsed;
	int sock = endpoint_parse(&parsed, endpoint) ?: endpoint_connect(&parsed);

	*raw = (struct raw){ .sock = sock, .doorbell = -1 };
	return sock < 0 ? sock : 0;
}

static int take_memory(struct raw *raw, const int *fds)
{
	int ret = shm_map(&raw->pool, fds[0], raw->reply.pool_size) ?:
			  shm_map(&raw->ctx_shm, fds[1], sizeof(*raw->ctx));

	raw->ctx = (void *)raw->ctx_shm.base;
	fd_close(fds[1]);
	return ret;
}

static int take_ring(struct raw *raw, const int *fds)
{
	int ret;

	shm_unmap(&raw->ring_shm);
	socket_close(raw->doorbell);
	raw->doorbell = fds[1];
	raw->sq_tail = 0;
	raw->cq_head = 0;
	ret = shm_map(&raw->ring_shm, fds[0], raw->reply.ring.size);
	if (!ret)
		ring_mem_init(&raw->ring, raw->ring_shm.base, &raw->reply.ring);
	return ret;
}

int raw_await_reply(struct raw *raw)
{
	int fds[SOCKET_NR_FDS], ret;

	await_input(raw->sock);
	ret = socket_recv(raw->sock, &raw->reply, sizeof(raw->reply), fds);
	/* The kernel reports a hang-up ahead of the message that explains it. */
	if (ret == -ECONNRESET)
		ret = socket_recv(raw->sock, &raw->reply, sizeof(raw->reply), fds);
	if (ret < 0 || fds[0] < 0)
		return ret < 0 ? ret : raw->reply.res;
	ret = raw->reply.pool_size ? take_memory(raw, fds) : take_ring(raw, fds);
	fd_close(fds[0]);
	fd_close(fds[2]);
	return ret;
}

int raw_ask(struct raw *raw, const void *msg, size_t len)
{
	int ret = socket_send(raw->sock, msg, len, NULL);

	return ret && ret != -ECONNRESET ? ret : raw_await_reply(raw);
}

int raw_open(struct raw *raw, const char *endpoint, uint32_t entries)
{
	int ret = raw_dial(raw, endpoint);

	ret = ret ?: raw_ask(raw, &RAW_MSG(STAGE_MSG_HELLO, 0), sizeof(struct stage_msg));
	return ret ?: raw_ask(raw, &RAW_MSG(STAGE_MSG_RING, entries), sizeof(struct stage_msg));
}

void raw_close(struct raw *raw)
{
	socket_close(raw->sock);
	socket_close(raw->doorbell);
	shm_unmap(&raw->ring_shm);
	shm_unmap(&raw->ctx_shm);
	shm_unmap(&raw->pool);
	*raw = (struct raw){ .sock = -1, .doorbell = -1 };
}

void raw_push(struct raw *raw, const struct stage_sqe *sqe)
{
	raw->ring.sqes[raw->sq_tail++ & raw->ring.mask] = *sqe;
}

void raw_submit(struct raw *raw)
{
	store_release(&raw->ring.header->sq_tail, raw->sq_tail);
	doorbell_ring(raw->doorbell, NULL);
}

int raw_reap(struct raw *raw)
{
	struct stage_ring_header *header = raw->ring.header;

	while (load_acquire(&header->cq_tail) == raw->cq_head) {
		if (doorbell_drain(raw->doorbell) < 0)
			return -ECONNRESET;
		announce_sleep(&header->client_asleep);
		if (load_relaxed(&header->cq_backlog))
			doorbell_ring(raw->doorbell, NULL);
		if (load_acquire(&header->cq_tail) == raw->cq_head)
			await_input(raw->doorbell);
	}
	raw->cqe = raw->ring.cqes[raw->cq_head & raw->ring.mask];
	store_release(&header->cq_head, ++raw->cq_head);
	return 0;
}

int raw_call(struct raw *raw, struct stage_sqe sqe, const void *args, uint32_t len)
{
	if (len)
		memcpy(raw->ring.sq_args, args, len);
	sqe.arg_len = sqe.arg_len ?: len;
	raw_push(raw, &sqe);
	raw_submit(raw);
	return raw_reap(raw) ?: raw->cqe.res;
}

const void *raw_cqe_args(const struct raw *raw)
{
	return raw->ring.cq_args + raw->cqe.arg_off;
}

int64_t raw_map_open(struct raw *raw, const char *name, uint32_t nr_fields, uint64_t capacity)
{
	struct description *desc = memset(raw->ring.sq_args, 0, description_size(nr_fields));
	struct stage_sqe sqe = { STAGE_OP_OPEN, .arg_len = description_size(nr_fields) };

	snprintf(desc->map.name, sizeof(desc->map.name), "%s", name);
	desc->map.nr_fields = nr_fields;
	desc->map.capacity = capacity;
	for (uint32_t i = 0; i < nr_fields; i++)
		desc->fields[i].dtype = STAGE_INT64;
	return raw_call(raw, sqe, NULL, 0) ?: (int64_t)raw->cqe.value;
}

int raw_alloc(struct raw *raw, uint64_t size, struct stage_buffer_record *record)
{
	int ret = raw_call(raw, (struct stage_sqe){ STAGE_OP_ALLOC, .value = size }, NULL, 0);

	if (!ret)
		memcpy(record, raw_cqe_args(raw), sizeof(*record));
	return ret;
}

void raw_release(struct raw *raw, uint32_t ref)
{
	uint32_t top = load_relaxed(&raw->ctx->header.released);

	do
		store_relaxed(&raw->ctx->links[ref & STAGE_MAX_REFS], top);
	while (!compare_exchange(&raw->ctx->header.released, &top, ref));
}
