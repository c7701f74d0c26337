/* Puts on a ring of a remote context, which the server's own process pops. */
#include <err.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "hosts-pair.h"
#include "hosts.h"

/* Puts in flight: enough that the link has more to send while this thread is being woken. */
#define DEPTH 16

struct invitation {
	char endpoint[STAGE_MAX_ENDPOINT + 1];
	char secret_file[64];
};

static void check(int ret)
{
	if (ret < 0)
		errx(1, "%s", stage_last_error());
}

static void make_secret(struct invitation *invitation)
{
	int fd = memfd_create("secret", MFD_CLOEXEC);
	unsigned char secret[32];

	if (fd < 0 || getrandom(secret, sizeof(secret), 0) < 0 ||
	    write(fd, secret, sizeof(secret)) < 0)
		err(1, "cannot make a secret");
	snprintf(invitation->secret_file, sizeof(invitation->secret_file), "/proc/%d/fd/%d",
		 getpid(), fd);
}

static double receive_at(const char *listen, int sock)
{
	const struct stage_field field = { .dtype = STAGE_UINT8 };
	struct invitation invitation = { 0 };
	struct meter meter = { 0 };
	struct stage_tuple *tuple;
	struct stage_ctx *ctx;
	struct stage_map *map;
	int ret;

	make_secret(&invitation);
	check(stage_open(NULL,
			 STAGE_OPTS(stage_open_opts, .flags = STAGE_OPEN_RESTART, .listen = listen,
				    .secret_file = invitation.secret_file),
			 &ctx));
	check(stage_map_open(
		ctx, "stream",
		STAGE_OPTS(stage_map_desc, .fields = &field, .nr_fields = 1, .capacity = DEPTH),
		NULL, &map));
	snprintf(invitation.endpoint, sizeof(invitation.endpoint), "%s", stage_listening(ctx));
	if (write(sock, &invitation, sizeof(invitation)) < 0)
		err(1, "cannot reach the sender");
	while (!(ret = stage_popitem(map, NULL, &tuple))) {
		meter_add(&meter, tuple->tensors[0].data, tuple->tensors[0].nbytes);
		stage_tuple_release(tuple);
	}
	check(ret == -EPIPE ? 0 : ret);
	/* The sender's finish is still to be answered. */
	if (read(sock, &invitation, 1) < 0)
		err(1, "cannot hear from the sender");
	stage_close(ctx);
	return meter_rate(&meter);
}

static double receive(int sock)
{
	return receive_at("ucx://" NEAR_ADDRESS ":0", sock);
}

static double receive_tls(int sock)
{
	return receive_at("tls://" NEAR_ADDRESS ":0", sock);
}

static void reap(struct stage_ring *ring)
{
	const struct stage_cqe *cqe;

	check(stage_ring_wait_cqe(ring, 0, &cqe));
	check(stage_cqe_result(ring, cqe));
	stage_ring_cqe_seen(ring);
}

static void send_puts(int sock, uint64_t duration)
{
	struct stage_tensor tensor = { .dtype = STAGE_UINT8, STAGE_SHAPE(PAYLOAD) };
	struct invitation invitation;
	struct stage_buf *bufs[DEPTH];
	struct stage_ring *ring;
	struct stage_ctx *ctx;
	struct stage_map *map;
	uint64_t end;

	if (read(sock, &invitation, sizeof(invitation)) != sizeof(invitation))
		errx(1, "cannot hear from the receiver");
	check(stage_open(invitation.endpoint,
			 STAGE_OPTS(stage_open_opts, .secret_file = invitation.secret_file), &ctx));
	check(stage_map_open(ctx, "stream", NULL, NULL, &map));
	check(stage_ring_new(ctx, DEPTH, &ring));
	for (int i = 0; i < DEPTH; i++) {
		check(stage_buf_alloc(ctx, PAYLOAD, NULL, &bufs[i]));
		payload_fill(stage_buf_data(bufs[i]));
	}
	end = stage_deadline(duration);
	/*
	 * The map has its own copy of a remote put that has completed, so the buffer can be used
	 * again.
	 */
	for (uint64_t number = 0; stage_deadline(0) < end; number++) {
		if (number >= DEPTH)
			reap(ring);
		tensor.buf = bufs[number % DEPTH];
		tensor.data = stage_buf_data(tensor.buf);
		payload_stamp(tensor.data, number);
		check(stage_prep_append(stage_ring_get_sqe(ring), map, &tensor, 1, NULL));
		check(stage_ring_submit(ring));
	}
	while (stage_ring_in_flight(ring))
		reap(ring);
	check(stage_finish(map));
	for (int i = 0; i < DEPTH; i++)
		stage_buf_release(bufs[i]);
	stage_close(ctx);
	if (write(sock, "", 1) < 0)
		err(1, "cannot reach the receiver");
}

const struct side our_side = { "ours", receive, send_puts };
const struct side our_tls_side = { "ours-tls", receive_tls, send_puts };
