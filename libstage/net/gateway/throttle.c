/*
 * Throttling a remote producer.
 *
 * A put must be in the pool before the map can admit or park it, so a deep ring could fill the
 * server with parked puts. Once a handle has WINDOW bytes parked, its next puts wait here, and
 * their payloads stay with the sender. A throttled put acts like a parked one: other requests pass
 * it, a cancel or its deadline ends it, and a finish or a reader that needs it lets it in.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "net/gateway/relay.h"

/* The gateway polls, with growing pauses: no event tells of a new reader or of free memory. */
#define FIRST_PAUSE   (1 * STAGE_MSEC)
#define LONGEST_PAUSE (50 * STAGE_MSEC)

int throttle_open(struct relay *relay, uint32_t handle, const struct stage_map_record *map)
{
	struct put_throttle *throttle = calloc(1, sizeof(*throttle));

	if (!throttle)
		return fail_nomem();
	list_init(&throttle->active);
	list_init(&throttle->throttled);
	throttle->refs = 1;
	throttle->on_gpu = !all_zero(map->uuid, sizeof(map->uuid));
	memcpy(throttle->map, map->name, STAGE_MAX_NAME);
	hash_add(&relay->throttles, &throttle->by_handle, handle);
	return 0;
}

struct put_throttle *throttle_find(const struct relay *relay, uint32_t handle)
{
	struct hash_node *node = hash_find(&relay->throttles, handle);

	return node ? container_of(node, struct put_throttle, by_handle) : NULL;
}

void throttle_unref(struct put_throttle *throttle)
{
	if (--throttle->refs)
		return;
	list_del(&throttle->active);
	free(throttle);
}

void throttle_close(struct relay *relay, uint32_t handle)
{
	struct put_throttle *throttle = throttle_find(relay, handle);

	if (!throttle)
		return;
	hash_del(&relay->throttles, &throttle->by_handle);
	throttle_unref(throttle);
}

static void close_one(struct hash_node *node, void *relay)
{
	throttle_close(relay, node->key);
}

void throttles_destroy(struct relay *relay)
{
	struct put_throttle *throttle;

	while ((throttle = list_first(&relay->active_throttles, struct put_throttle, active))) {
		struct job *job = list_first(&throttle->throttled, struct job, link);

		if (job)
			job_free(job);
		else
			list_del(&throttle->active);
	}
	hash_walk(&relay->throttles, close_one, relay);
	hash_destroy(&relay->throttles);
}

static void throttle_job(struct relay *relay, struct job *job)
{
	list_del(&job->link);
	list_add_tail(&job->throttle->throttled, &job->link);
	if (list_empty(&job->throttle->active))
		list_add_tail(&relay->active_throttles, &job->throttle->active);
	relay->poll_pause = FIRST_PAUSE;
	relay->next_poll = earlier_deadline(relay->next_poll, stage_deadline(FIRST_PAUSE));
}

/* False if the pool has no room for the put yet. */
static bool unthrottle(struct relay *relay, struct job *job)
{
	job->throttle->pool_full = !job_receive(relay, job);
	return !job->throttle->pool_full;
}

static bool cancels(const struct job *job, const struct job *put)
{
	const struct stage_sqe *sqe = job_sqe(job);

	if (sqe->opcode == STAGE_OP_CLOSE)
		return sqe->map == job_sqe(put)->map;
	return sqe->opcode == STAGE_OP_CANCEL && put->ring == job->ring &&
	       (sqe->flags & STAGE_SQE_ALL || sqe->value == job_sqe(put)->user_data);
}

/* Applies a cancel, close or finish to the throttled puts, which the server cannot see. */
static void apply_to_throttled(struct relay *relay, struct job *job)
{
	const struct stage_sqe *sqe = job_sqe(job);
	const struct put_throttle *own = throttle_find(relay, sqe->map);
	struct job *put, *next;
	struct put_throttle *throttle;

	list_for_each(throttle, &relay->active_throttles, active) {
		bool same_map = own && strcmp(own->map, throttle->map) == 0;

		list_for_each_safe(put, next, &throttle->throttled, link) {
			if (cancels(job, put)) {
				job_refuse(relay, put, -ECANCELED);
				job->nr_cancelled++;
			} else if (same_map && sqe->opcode == STAGE_OP_FINISH &&
				   !unthrottle(relay, put)) {
				break;
			}
		}
	}
}

static bool any_throttle_is_receiving(const struct relay *relay)
{
	const struct put_throttle *throttle;

	list_for_each(throttle, &relay->active_throttles, active)
		if (throttle->nr_receiving)
			return true;
	return false;
}

bool throttles_admit(struct relay *relay, struct job *job)
{
	const struct stage_sqe *sqe = job_sqe(job);
	struct put_throttle *throttle =
		sqe->opcode == STAGE_OP_PUT ? throttle_find(relay, sqe->map) : NULL;
	bool large = job->message->separate_bytes, must_queue = false;

	if (throttle && !(sqe->flags & STAGE_SQE_NOWAIT))
		must_queue =
			!list_empty(&throttle->throttled) || (large && throttle->bytes >= WINDOW);
	/* Wait for the puts being received: a request may pass a parked put, not a slow one. */
	if ((must_queue && throttle->nr_receiving) || any_throttle_is_receiving(relay) ||
	    (large && relay->receiving_bytes >= WINDOW))
		return false;
	if (sqe->opcode == STAGE_OP_CANCEL || sqe->opcode == STAGE_OP_CLOSE ||
	    sqe->opcode == STAGE_OP_FINISH)
		apply_to_throttled(relay, job);
	if (!throttle)
		return job_receive(relay, job);
	/* Puts that let the map pick their keys never pass each other. */
	if (!must_queue && sqe->flags & STAGE_SQE_ANY_KEY && !list_empty(&throttle->throttled)) {
		job_refuse(relay, job, fail(-EAGAIN, "the request would have to wait"));
		return true;
	}
	job->throttle = throttle;
	throttle->refs++;
	if (must_queue || !unthrottle(relay, job))
		throttle_job(relay, job);
	return true;
}

bool throttles_refill(struct relay *relay)
{
	struct put_throttle *throttle, *next;
	bool any = false;

	list_for_each_safe(throttle, next, &relay->active_throttles, active) {
		struct job *job;

		while ((job = list_first(&throttle->throttled, struct job, link)) &&
		       !throttle->pool_full && throttle->bytes < WINDOW && unthrottle(relay, job))
			any = true;
		if (!job) {
			throttle->pool_full = false;
			list_del(&throttle->active);
		}
	}
	return any;
}

/* Returns the earliest deadline that is left. */
static uint64_t expire(struct relay *relay, struct put_throttle *throttle)
{
	uint64_t now = clock_now(), earliest = 0;
	struct job *job, *next;

	list_for_each_safe(job, next, &throttle->throttled, link) {
		uint64_t deadline = job_sqe(job)->deadline;

		if (!deadline || deadline > now)
			earliest = earlier_deadline(earliest, deadline);
		else
			job_refuse(relay, job,
				   fail(-ETIMEDOUT, "put in map \"%s\": timed out: %s",
					throttle->map,
					throttle->pool_full ? "the server's pool is full" :
							      "earlier puts still wait for room"));
	}
	return earliest;
}

/* Finds the put that @wait needs. For any key that is the oldest, unless one is being received. */
static struct job *put_for_reader(const struct put_throttle *throttle,
				  const struct stage_wait_stats *wait)
{
	struct job *job;

	if (wait->flags & STAGE_SQE_ANY_KEY)
		return throttle->nr_receiving ? NULL :
						list_first(&throttle->throttled, struct job, link);
	list_for_each(job, &throttle->throttled, link) {
		const struct stage_sqe *sqe = job_sqe(job);

		if (!(sqe->flags & STAGE_SQE_ANY_KEY) && sqe->key == wait->key)
			break;
	}
	return job;
}

static bool creates_demand(const struct stage_wait_stats *wait)
{
	return wait->reason == STAGE_WAIT_ABSENT || wait->reason == STAGE_WAIT_INCOMPLETE ||
	       wait->reason == STAGE_WAIT_EMPTY;
}

/* Lets in the puts that parked readers need, as the engine would. True if there were any. */
static bool unthrottle_for_readers(struct relay *relay, struct put_throttle *throttle)
{
	struct stage_map_stats map = { sizeof(map) };
	struct stage_wait_stats wait = { sizeof(wait) };
	uint64_t cursor = 0;
	bool any = false;

	if (library->handle_stat(relay->ctx, throttle->by_handle.key, &map) || !map.parked_reads)
		return false;
	while (library->next_wait(relay->ctx, &cursor, &wait) > 0) {
		struct job *job = creates_demand(&wait) && !strcmp(wait.map, throttle->map) ?
					  put_for_reader(throttle, &wait) :
					  NULL;

		if (job)
			any |= unthrottle(relay, job);
	}
	return any;
}

void throttles_poll(struct relay *relay)
{
	uint64_t deadline = 0;
	bool wanted = false;
	struct put_throttle *throttle;

	if (list_empty(&relay->active_throttles))
		relay->next_poll = 0;
	if (!deadline_passed(relay->next_poll))
		return;
	list_for_each(throttle, &relay->active_throttles, active) {
		deadline = earlier_deadline(deadline, expire(relay, throttle));
		throttle->pool_full = false;
		wanted |= unthrottle_for_readers(relay, throttle);
	}
	relay->poll_pause = wanted ? FIRST_PAUSE : min_u64(2 * relay->poll_pause, LONGEST_PAUSE);
	relay->next_poll = earlier_deadline(deadline, stage_deadline(relay->poll_pause));
}
