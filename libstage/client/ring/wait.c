/* Waiting for completions: a short spin, then a flag in the ring, then sleep on the doorbell. */
#include "client/ring/ring.h"
#include "io/socket.h"
#include "server/server.h"

/* Leaves the byte to be read before the next sleep, where that delays nobody. */
static void on_doorbell(struct watch *watch)
{
	container_of(watch, struct stage_ring, doorbell)->rang = true;
}

/* The server reads the byte when it next makes a thread the sleeping poller. */
static void on_poller_bell(struct watch *watch)
{
}

static void on_death(struct watch *watch)
{
	if (peer_gone(&(struct peer){ .pidfd = watch->fd }, -1))
		container_of(watch, struct stage_ring, death)->hung_up = true;
}

int ring_watch(struct stage_ring *ring)
{
	int ret = loop_new(ring->ctx->io, &ring->loop);

	ring->doorbell.ready = on_doorbell;
	ring->poller_bell.ready = on_poller_bell;
	ring->death = (struct watch){ .fd = ring->ctx->server_pidfd, .ready = on_death };
	ret = ret ?: loop_add(ring->loop, &ring->doorbell);
	return ret || ring->death.fd < 0 ? ret : loop_add(ring->loop, &ring->death);
}

void ring_unwatch(struct stage_ring *ring)
{
	loop_free(ring->loop);
	fd_close(ring->poll_fd);
}

/* How many completions are ready, if that will do for a caller that wants @nr; otherwise 0. */
static uint32_t enough(struct stage_ring *ring, uint32_t nr)
{
	uint32_t ready = ring_ready(ring);

	return ready >= nr ? ready : ring_backlogged(ring) ? ring_ready(ring) : 0;
}

static uint32_t spin_for(struct stage_ring *ring, uint32_t nr, uint64_t deadline)
{
	uint32_t ready;

	if (deadline_passed(deadline) || !spin_begin(&ring->spin))
		return 0;
	do {
		uint32_t tail = ring->cq_tail;

		if (ring->server_ring)
			server_poll_others(ring->server_ring);
		ready = enough(ring, nr);
		if (ring->cq_tail != tail)
			spin_succeeded(&ring->spin);
		if (!ready && ring->cq_tail != tail && deadline_passed(deadline))
			break;
	} while (!ready && spin_again(&ring->spin));
	return ready;
}

/* Returns as stage_ring_arm(), for a caller that wants @nr completions. */
static int arm(struct stage_ring *ring, uint32_t nr)
{
	struct stage_ring_header *header = ring->mem.header;
	uint32_t ready;

	if (ring->server_ring)
		server_stop_polling(ring->server_ring, true);
	/* Drain before setting the flag, or this could swallow the doorbell that it asks for. */
	if (ring->rang && doorbell_drain(ring->doorbell.fd) < 0)
		ring->hung_up = true;
	ring->rang = false;

	announce_sleep(&header->client_asleep);
	ready = enough(ring, nr);
	if (ready) {
		store_relaxed(&header->client_asleep, 0);
		return (int)ready;
	}
	if (ring->hung_up)
		return (int)ring_ready(ring) ?: ctx_lost(ring->ctx);
	store_relaxed(&header->sleeps, load_relaxed(&header->sleeps) + 1);
	return 0;
}

static int sleep_once(struct stage_ring *ring, uint64_t deadline)
{
	int ret = loop_wait(ring->loop, deadline);

	store_relaxed(&ring->mem.header->client_asleep, 0);
	return ret == -EINTR && ring->ctx->flags & STAGE_OPEN_RESTART ? 0 : ret;
}

/* Sleeps once as the sleeping poller, if the server lets this thread be that. 0 or an error. */
static int sleep_as_poller(struct stage_ring *ring, uint32_t nr, uint64_t deadline)
{
	int ret = 0;

	ring->poller_bell.fd = server_poll_asleep(ring->server_ring);
	if (ring->poller_bell.fd < 0)
		return 0;
	/* Without the watch this sleep is left out, and the next one is an ordinary one. */
	if ((ring->poller_bell.backend || !loop_add(ring->loop, &ring->poller_bell)) &&
	    !arm(ring, nr))
		ret = sleep_once(ring, deadline);
	server_end_poll_asleep(ring->server_ring);
	return ret;
}

static int sleep_for(struct stage_ring *ring, uint32_t nr, uint64_t deadline)
{
	int ret = 0;

	if (ring->server_ring && !deadline_passed(deadline))
		ret = sleep_as_poller(ring, nr, deadline);
	while (!enough(ring, nr)) {
		bool late = deadline_passed(deadline);

		ret = ret ?: arm(ring, nr);
		if (ret)
			return ret;
		loop_del(ring->loop, &ring->poller_bell);
		/* Look at the sockets even when late, or a poller would miss a dead server. */
		ret = sleep_once(ring, late ? LOOP_NO_SLEEP : deadline);
		if (late && !enough(ring, nr) && !ring->rang && !ring->hung_up)
			return fail(-ETIMEDOUT, "timed out while waiting for a completion");
	}
	return (int)ring_ready(ring);
}

static int wait_for(struct stage_ring *ring, uint32_t nr, uint64_t deadline)
{
	int ret = (int)spin_for(ring, nr, deadline) ?: sleep_for(ring, nr, deadline);

	/* Needed after a spin that ran out too: the completion may have come before any sleep. */
	if (ring->server_ring)
		server_stop_polling(ring->server_ring, false);
	return ret;
}

int stage_ring_submit_and_wait(struct stage_ring *ring, unsigned int nr, uint64_t deadline)
{
	int ret = ring_submit(ring, nr && !deadline_passed(deadline));

	if (unlikely(ret < 0))
		return ret == -ECONNRESET && ring_ready(ring) ? (int)ring_ready(ring) : ret;
	nr = min_u64(nr, stage_ring_in_flight(ring));
	if (!nr)
		return (int)ring_ready(ring);
	return (int)enough(ring, nr) ?: wait_for(ring, nr, deadline);
}

int stage_ring_wait_cqe(struct stage_ring *ring, uint64_t deadline, const struct stage_cqe **cqep)
{
	const struct stage_cqe *cqe = stage_ring_peek_cqe(ring);

	if (!cqe) {
		int ret = stage_ring_submit_and_wait(ring, 1, deadline);

		if (unlikely(ret <= 0))
			return ret ?: fail(-ENOENT, "no request is in flight");
		cqe = stage_ring_peek_cqe(ring);
	}
	*cqep = cqe;
	return 0;
}

int stage_ring_fd(struct stage_ring *ring)
{
	int ret = ctx_check_owner(ring->ctx);

	if (ret || ring->poll_fd >= 0)
		return ret ?: ring->poll_fd;
	ret = fd_group_new((int[]){ ring->doorbell.fd, ring->death.fd }, 2);
	if (ret >= 0)
		ring->poll_fd = ret;
	return ret;
}

int stage_ring_arm(struct stage_ring *ring)
{
	int ret = stage_ring_submit_and_wait(ring, 0, 0);

	if (ret)
		return ret;
	/* The caller's own loop did the waiting, and there is no telling what woke it. */
	ring->rang = true;
	if (ring->death.fd >= 0)
		on_death(&ring->death);
	return arm(ring, 1);
}
