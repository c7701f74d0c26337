/* Waiting for completions: a short spin, then a flag in the ring, then sleep on the doorbell. */
#include "client/interrupt.h"
#include "client/ring/ring.h"
#include "core/per_thread.h"
#include "io/socket.h"
#include "io/wait/sleep.h"
#include "server/server.h"

static void look_for_death(struct stage_ring *ring)
{
	int pidfd = ring->ctx->server_pidfd;

	if (pidfd >= 0 && peer_gone(&(struct peer){ .pidfd = pidfd }, -1))
		ring->hung_up = true;
}

/* How many completions are ready, if that will do for a caller that wants @nr; otherwise 0. */
static uint32_t enough(struct stage_ring *ring, uint32_t nr)
{
	uint32_t ready = ring_ready(ring);

	return ready >= nr ? ready : ring_backlogged(ring) ? ring_ready(ring) : 0;
}

/* For a ring with few requests in flight, whose completions have just begun to come. */
static __hot_inline void fetch_for_next_turn(const struct stage_ring *ring, bool ready)
{
	const struct ring_mem *mem = &ring->mem;

	if (ready) {
		__builtin_prefetch(&mem->cqes[ring->cq_head & mem->mask]);
		__builtin_prefetch(&mem->cqes[(ring->cq_tail - 1) & mem->mask]);
		fetch_record_to_read(mem->cq_args + ring->next_cq_args);
	}
	fetch_to_write(&mem->sqes[ring->sq_tail & mem->mask]);
	fetch_to_write(&mem->sqes[(ring->sq_tail + 1) & mem->mask]);
	fetch_record_to_write(mem->sq_args);
}

/*
 * A server that is still awake after this thread has lost a time slice had other work meanwhile.
 * If the thread took to sleeping, that busy server would have to wake it for each of its batches.
 */
static bool was_not_missed(const struct stage_ring *ring)
{
	return !ring->server_ring && stage_ring_in_flight(ring) >= MIN_BATCH &&
	       !load_relaxed(&ring->mem.header->server_asleep);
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
		if (ring->cq_tail != tail && !ring->server_ring &&
		    stage_ring_in_flight(ring) < FEW_ENTRIES)
			fetch_for_next_turn(ring, ready);
		if (ring->cq_tail != tail)
			spin_succeeded(&ring->spin, ring->cq_tail - tail);
		if (!ready && ring->cq_tail != tail && deadline_passed(deadline))
			break;
	} while (!ready && spin_again(&ring->spin));
	if (!ready && was_not_missed(ring))
		spin_forgive(&ring->spin);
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
	if (ring->rang && doorbell_drain(ring->doorbell) < 0)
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

/*
 * Also wakes for @poller_bell, unless that is -1. A byte is left to be read before the next sleep,
 * where that delays nobody.
 */
static int sleep_once(struct stage_ring *ring, int poller_bell, uint64_t deadline)
{
	struct pollfd fds[SLEEP_FDS] = { { ring->doorbell, POLLIN },
					 { ring->ctx->server_pidfd, POLLIN },
					 { poller_bell, POLLIN } };
	int ret = sleep_on(ring->ctx->io, fds, deadline);

	ring->rang |= !!fds[0].revents;
	if (fds[1].revents)
		look_for_death(ring);
	store_relaxed(&ring->mem.header->client_asleep, 0);
	return ret == -EINTR && ring->ctx->flags & STAGE_OPEN_RESTART ? 0 : ret;
}

/* Sleeps once as the sleeping poller, if the server lets this thread be that. 0 or an error. */
static int sleep_as_poller(struct stage_ring *ring, uint32_t nr, uint64_t deadline)
{
	int poller_bell = server_poll_asleep(ring->server_ring), ret = 0;

	if (poller_bell < 0)
		return 0;
	if (!arm(ring, nr))
		ret = sleep_once(ring, poller_bell, deadline);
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
		/* Look at the sockets even when late, or a poller would miss a dead server. */
		ret = sleep_once(ring, -1, late ? LOOP_NO_SLEEP : deadline);
		if (late && !enough(ring, nr) && !ring->rang && !ring->hung_up)
			return fail(-ETIMEDOUT, "timed out while waiting for a completion");
	}
	return (int)ring_ready(ring);
}

/* Needed after a spin that ran out too: the completion may have come before any sleep. */
static int end_wait(struct stage_ring *ring, int ret)
{
	if (ring->server_ring) {
		server_stop_polling(ring->server_ring, false);
		per_thread()->has_waited = true;
	}
	return ret;
}

static int wait_for(struct stage_ring *ring, uint32_t nr, uint64_t deadline)
{
	return end_wait(ring, (int)spin_for(ring, nr, deadline) ?: sleep_for(ring, nr, deadline));
}

bool ring_submit_and_spin(struct stage_ring *ring)
{
	if (unlikely(ring_submit(ring, true) < 0))
		return false;
	return enough(ring, 1) || (spin_for(ring, 1, 0) && end_wait(ring, true));
}

static int await_slice(struct stage_ring *ring, struct patience patience,
		       const struct stage_cqe **cqep)
{
	int ret = ring_submit(ring, false);

	while (!(*cqep = stage_ring_peek_cqe(ring))) {
		if (ret == -ECONNRESET || ret == -ETIMEDOUT || (ret < 0 && patience.interruptible))
			break;
		ret = sleep_for(ring, 1, patience.until);
	}
	end_wait(ring, 0);
	if (*cqep)
		return 0;
	return ret == -ETIMEDOUT ? ctx_silent(ring->ctx) : ret;
}

int ring_await(struct stage_ring *ring, struct patience patience, const struct stage_cqe **cqep)
{
	int ret;

	do
		ret = await_slice(ring, patience_slice(patience), cqep);
	while (patience_goes_on(patience, &ret));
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
	ret = fd_group_new((int[]){ ring->doorbell, ring->ctx->server_pidfd }, 2);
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
	look_for_death(ring);
	return arm(ring, 1);
}
