/*
 * Holding a remote producer back.
 *
 * A put has to lie in the pool before the map can judge it, so a deep ring could fill the server
 * with parked puts. Once a handle has a WINDOW of them, its next puts are held here instead, and
 * their payloads stay with the sender. A held put acts as a parked one: other requests pass it, a
 * cancel or its deadline ends it, and a finish or a reader that needs it lets it in.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "net/gateway/relay.h"

/* Nothing announces a new reader or free memory, so the gateway looks, less and less often. */
#define FIRST_PAUSE   (1 * STAGE_MSEC)
#define LONGEST_PAUSE (50 * STAGE_MSEC)

int lane_open(struct relay *relay, uint32_t handle, const struct stage_map_record *map)
{
	struct lane *lane = calloc(1, sizeof(*lane));

	if (!lane)
		return fail_nomem();
	list_init(&lane->holding);
	list_init(&lane->held);
	lane->refs = 1;
	lane->on_gpu = !all_zero(map->uuid, sizeof(map->uuid));
	memcpy(lane->map, map->name, STAGE_MAX_NAME);
	hash_add(&relay->lanes, &lane->by_handle, handle);
	return 0;
}

struct lane *lane_find(const struct relay *relay, uint32_t handle)
{
	struct hash_node *node = hash_find(&relay->lanes, handle);

	return node ? container_of(node, struct lane, by_handle) : NULL;
}

void lane_put(struct lane *lane)
{
	if (--lane->refs)
		return;
	list_del(&lane->holding);
	free(lane);
}

void lane_close(struct relay *relay, uint32_t handle)
{
	struct lane *lane = lane_find(relay, handle);

	if (!lane)
		return;
	hash_del(&relay->lanes, &lane->by_handle);
	lane_put(lane);
}

void lanes_destroy(struct relay *relay)
{
	struct lane *lane;

	while ((lane = list_first(&relay->holding, struct lane, holding))) {
		struct job *job = list_first(&lane->held, struct job, link);

		if (job)
			job_free(job);
		else
			list_del(&lane->holding);
	}
	for (size_t i = 0; i < BIT(relay->lanes.bits); i++)
		while (relay->lanes.buckets[i])
			lane_close(relay, relay->lanes.buckets[i]->key);
	hash_destroy(&relay->lanes);
}

static void hold(struct relay *relay, struct job *job)
{
	list_del(&job->link);
	list_add_tail(&job->lane->held, &job->link);
	if (list_empty(&job->lane->holding))
		list_add_tail(&relay->holding, &job->lane->holding);
	relay->review_pause = FIRST_PAUSE;
	relay->next_review = earlier_deadline(relay->next_review, stage_deadline(FIRST_PAUSE));
}

/* False if the pool has no room for it yet. */
static bool release(struct relay *relay, struct job *job)
{
	job->lane->starved = !job_land(relay, job);
	return !job->lane->starved;
}

static bool ends(const struct job *job, const struct job *held)
{
	const struct stage_sqe *sqe = job_sqe(job);

	if (sqe->opcode == STAGE_OP_CLOSE)
		return sqe->map == job_sqe(held)->map;
	return sqe->opcode == STAGE_OP_CANCEL && held->ring == job->ring &&
	       (sqe->flags & STAGE_SQE_ALL || sqe->value == job_sqe(held)->user_data);
}

/* Does to the held puts what @job is about to do to the parked ones. */
static void apply_to_held(struct relay *relay, struct job *job)
{
	const struct stage_sqe *sqe = job_sqe(job);
	const struct lane *own = lane_find(relay, sqe->map);
	struct job *held, *next;
	struct lane *lane;

	list_for_each(lane, &relay->holding, holding) {
		bool same_map = own && strcmp(own->map, lane->map) == 0;

		list_for_each_safe(held, next, &lane->held, link) {
			if (ends(job, held)) {
				job_refuse(relay, held, -ECANCELED);
				job->nr_cancelled++;
			} else if (same_map && sqe->opcode == STAGE_OP_FINISH &&
				   !release(relay, held)) {
				break;
			}
		}
	}
}

static bool held_puts_are_moving(const struct relay *relay)
{
	const struct lane *lane;

	list_for_each(lane, &relay->holding, holding)
		if (lane->nr_landing)
			return true;
	return false;
}

bool lanes_admit(struct relay *relay, struct job *job)
{
	const struct stage_sqe *sqe = job_sqe(job);
	struct lane *lane = sqe->opcode == STAGE_OP_PUT ? lane_find(relay, sqe->map) : NULL;
	bool heavy = job->message->bytes_apart, behind = false;

	if (lane && !(sqe->flags & STAGE_SQE_NOWAIT))
		behind = !list_empty(&lane->held) || (heavy && lane->bytes >= WINDOW);
	/* Nothing may pass a put that is only slow. Once all have landed, those left are parked. */
	if ((behind && lane->nr_landing) || held_puts_are_moving(relay) ||
	    (heavy && relay->landing_bytes >= WINDOW))
		return false;
	if (sqe->opcode == STAGE_OP_CANCEL || sqe->opcode == STAGE_OP_CLOSE ||
	    sqe->opcode == STAGE_OP_FINISH)
		apply_to_held(relay, job);
	if (!lane)
		return job_land(relay, job);
	/* Puts that let the map pick their keys never pass each other. */
	if (!behind && sqe->flags & STAGE_SQE_ANY_KEY && !list_empty(&lane->held)) {
		job_refuse(relay, job, fail(-EAGAIN, "the request would have to wait"));
		return true;
	}
	job->lane = lane;
	lane->refs++;
	if (behind || !release(relay, job))
		hold(relay, job);
	return true;
}

bool lanes_refill(struct relay *relay)
{
	struct lane *lane, *next;
	bool any = false;

	list_for_each_safe(lane, next, &relay->holding, holding) {
		struct job *job;

		while ((job = list_first(&lane->held, struct job, link)) && !lane->starved &&
		       lane->bytes < WINDOW && release(relay, job))
			any = true;
		if (!job) {
			lane->starved = false;
			list_del(&lane->holding);
		}
	}
	return any;
}

/* Returns the earliest deadline that is left. */
static uint64_t expire(struct relay *relay, struct lane *lane)
{
	uint64_t now = clock_now(), earliest = 0;
	struct job *job, *next;

	list_for_each_safe(job, next, &lane->held, link) {
		uint64_t deadline = job_sqe(job)->deadline;

		if (!deadline || deadline > now)
			earliest = earlier_deadline(earliest, deadline);
		else
			job_refuse(relay, job,
				   fail(-ETIMEDOUT, "put in map \"%s\": timed out: %s", lane->map,
					lane->starved ? "the server's pool is full" :
							"earlier puts still wait for room"));
	}
	return earliest;
}

/* For a reader of any key that is the oldest, unless one that may do is on its way already. */
static struct job *held_for(const struct lane *lane, const struct stage_wait_stats *wait)
{
	struct job *job;

	if (wait->flags & STAGE_SQE_ANY_KEY)
		return lane->nr_landing ? NULL : list_first(&lane->held, struct job, link);
	list_for_each(job, &lane->held, link) {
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

/* Demand beats the bounds, and the engine cannot see what is held. True if there was any. */
static bool meet_demand(struct relay *relay, struct lane *lane)
{
	struct stage_map_stats map = { sizeof(map) };
	struct stage_wait_stats wait = { sizeof(wait) };
	uint64_t cursor = 0;
	bool any = false;

	if (library->handle_stat(relay->ctx, lane->by_handle.key, &map) || !map.parked_reads)
		return false;
	while (library->next_wait(relay->ctx, &cursor, &wait) > 0) {
		struct job *job = creates_demand(&wait) && !strcmp(wait.map, lane->map) ?
					  held_for(lane, &wait) :
					  NULL;

		if (job)
			any |= release(relay, job);
	}
	return any;
}

void lanes_review(struct relay *relay)
{
	uint64_t deadline = 0;
	bool wanted = false;
	struct lane *lane;

	if (list_empty(&relay->holding))
		relay->next_review = 0;
	if (!deadline_passed(relay->next_review))
		return;
	list_for_each(lane, &relay->holding, holding) {
		deadline = earlier_deadline(deadline, expire(relay, lane));
		lane->starved = false;
		wanted |= meet_demand(relay, lane);
	}
	relay->review_pause =
		wanted ? FIRST_PAUSE : min_u64(2 * relay->review_pause, LONGEST_PAUSE);
	relay->next_review = earlier_deadline(deadline, stage_deadline(relay->review_pause));
}
