/*
 * Throttling a remote producer.
 *
 * A put must be in the pool before the map can admit or park it, so a deep ring could fill the
 * server with parked puts. Once a handle has WINDOW bytes parked, its next puts wait here, and
 * their payloads stay with the sender. A throttled put acts like a parked one: other requests pass
 * it, a cancel or its deadline ends it, and a finish or a reader that needs it lets it in.
 * The server wakes the relay when a reader parks or memory is freed.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "net/gateway/relay.h"

/*
 * What a link's throttled puts take beyond this counts against the pool's limit, in steps. The
 * first part is free, or no put could wait for a full pool.
 */
#define FREE_BYTES  (4 << 20)
#define CHARGE_STEP (256 << 10)
/* UCX has already brought a payload of up to this size, unless it was withheld. */
#define MAX_EAGER (32 << 10)

int throttle_open(struct relay *relay, uint32_t handle, const struct stage_map_record *map)
{
	struct put_throttle *throttle = calloc(1, sizeof(*throttle));

	if (!throttle)
		return fail_nomem();
	list_init(&throttle->active);
	list_init(&throttle->throttled);
	hash_init(&throttle->by_key);
	throttle->refs = 1;
	throttle->on_gpu = !all_zero(map->uuid, sizeof(map->uuid));
	memcpy(throttle->map, map->name, STAGE_MAX_NAME);
	throttle->line = hash_string(throttle->map) % NR_LINES;
	hash_add(&relay->throttles, &throttle->by_handle, handle);
	return 0;
}

struct put_throttle *throttle_find(const struct relay *relay, uint32_t handle)
{
	struct hash_node *node = hash_find(&relay->throttles, handle);

	return node ? container_of(node, struct put_throttle, by_handle) : NULL;
}

static void deactivate(struct put_throttle *throttle)
{
	library->unwatch_demand(&throttle->watch);
	throttle->pool_full = false;
	list_del(&throttle->active);
}

void throttle_unref(struct put_throttle *throttle)
{
	if (--throttle->refs)
		return;
	deactivate(throttle);
	hash_destroy(&throttle->by_key);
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

static bool names_key(const struct job *job)
{
	return !(job_sqe(job)->flags & STAGE_SQE_ANY_KEY);
}

static uint64_t footprint(const struct job *job)
{
	const struct message *message = job->message;
	uint64_t bytes = sizeof(*job) + sizeof(*message) + entry_arg_len(&message->entry);

	for_each_payload(payload, message)
		if (payload->record->nbytes <= (message->withheld ? MAX_ATTACHMENT : MAX_EAGER))
			bytes += payload->record->nbytes;
	return bytes;
}

/* Sets what the throttled puts take. Only a rise can fail. */
static int set_throttled_bytes(struct relay *relay, uint64_t bytes)
{
	uint64_t due = align_up(bytes - min_u64(bytes, FREE_BYTES), CHARGE_STEP);
	int ret = 0;

	if (due != relay->charged)
		ret = library->charge(relay->ctx->conn, (int64_t)(due - relay->charged));
	if (ret)
		return ret;
	relay->throttled_bytes = bytes;
	relay->charged = due;
	return 0;
}

/* Undoes throttle_job(), but leaves the job on its list. */
static void forget(struct relay *relay, struct job *job)
{
	set_throttled_bytes(relay, relay->throttled_bytes - footprint(job));
	if (names_key(job))
		hash_del(&job->throttle->by_key, &job->by_key);
	if (job_sqe(job)->deadline)
		rank_queue_del(&relay->deadlines, &job->by_deadline);
	job->throttled = false;
}

/* Its answer need not wait for anybody's payloads. */
static void refuse_throttled(struct relay *relay, struct job *job, int err)
{
	job->passing = true;
	job->throttle->pool_full = false;
	job_refuse(relay, job, err);
	forget(relay, job);
}

/* False if the pool has no room for the put yet. */
static bool unthrottle(struct relay *relay, struct job *job)
{
	bool received = job_receive(relay, job);

	job->throttle->pool_full = !received;
	job->throttle->lacked_memory |= !received;
	if (received && job->throttled)
		forget(relay, job);
	return received;
}

static void throttle_job(struct relay *relay, struct job *job)
{
	struct put_throttle *throttle = job->throttle;
	const struct stage_sqe *sqe = job_sqe(job);
	const int64_t key = sqe->key;
	int ret = set_throttled_bytes(relay, relay->throttled_bytes + footprint(job));

	if (ret) {
		job_refuse(relay, job, ret);
		if (job->answer)
			job->answer->entry.cqe.flags = STAGE_CQE_UNDONE;
		return;
	}
	line_leave(job);
	job->passing = false;
	job->throttled = true;
	job->number = throttle->nr_ever_throttled++;
	list_del(&job->link);
	list_add_tail(&throttle->throttled, &job->link);
	if (names_key(job))
		hash_add(&throttle->by_key, &job->by_key, key);
	if (sqe->deadline)
		rank_queue_add(&relay->deadlines, &job->by_deadline,
			       (int64_t)min_u64(sqe->deadline, INT64_MAX));
	if (list_empty(&throttle->active)) {
		list_add_tail(&relay->active_throttles, &throttle->active);
		library->watch_demand(relay->ctx->conn, sqe->map, &throttle->watch);
	}
	throttle->may_be_demanded = true;
	if (names_key(job) && library->is_demanded(&throttle->watch, &key))
		unthrottle(relay, job);
}

static void close_one(struct hash_node *node, void *relay)
{
	throttle_close(relay, node->key);
}

void throttles_drop_jobs(struct relay *relay)
{
	struct put_throttle *throttle;

	while ((throttle = list_first(&relay->active_throttles, struct put_throttle, active))) {
		struct job *job = list_first(&throttle->throttled, struct job, link);

		if (job) {
			forget(relay, job);
			job_free(job);
		} else {
			deactivate(throttle);
		}
	}
}

void throttles_destroy(struct relay *relay)
{
	hash_walk(&relay->throttles, close_one, relay);
	hash_destroy(&relay->throttles);
}

static bool cancels(const struct job *job, const struct job *put)
{
	const struct stage_sqe *sqe = job_sqe(job);

	if (sqe->opcode == STAGE_OP_CLOSE)
		return sqe->map == job_sqe(put)->map;
	return sqe->opcode == STAGE_OP_CANCEL && put->ring == job->ring;
}

static bool admits(const struct job *job, const struct job *put, bool same_map)
{
	const struct stage_sqe *sqe = job_sqe(job);

	if (sqe->opcode == STAGE_OP_CATCH_UP)
		return sqe->map == job_sqe(put)->map;
	return sqe->opcode == STAGE_OP_FINISH && same_map;
}

static void cancel_by_user_data(struct relay *relay, struct job *cancel)
{
	struct hash_node *node = hash_find(&cancel->ring->unstarted_puts, job_sqe(cancel)->value);

	while (node) {
		struct job *put = container_of(node, struct job, by_user_data);

		node = hash_match(node->next, node->key);
		if (put->throttled) {
			refuse_throttled(relay, put, -ECANCELED);
			cancel->nr_cancelled++;
		}
	}
}

/* Applies a request that ends or admits parked puts to those that the server cannot see. */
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
				refuse_throttled(relay, put, -ECANCELED);
				job->nr_cancelled++;
			} else if (admits(job, put, same_map) && !unthrottle(relay, put)) {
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
	if ((must_queue && throttle->nr_receiving) ||
	    (!job->passing && any_throttle_is_receiving(relay)) ||
	    (large && relay->receiving_bytes >= WINDOW))
		return false;
	if (sqe->opcode == STAGE_OP_CANCEL && !(sqe->flags & STAGE_SQE_ALL))
		cancel_by_user_data(relay, job);
	else if (sqe->opcode == STAGE_OP_CANCEL || sqe->opcode == STAGE_OP_CLOSE ||
		 sqe->opcode == STAGE_OP_FINISH ||
		 (sqe->opcode == STAGE_OP_CATCH_UP && sqe->flags & STAGE_SQE_ALL))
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
		if (!job)
			deactivate(throttle);
	}
	return any;
}

uint64_t throttles_deadline(const struct relay *relay)
{
	const struct rank_node *first = rank_queue_first(&relay->deadlines);

	return first ? first->rank : 0;
}

static bool expire(struct relay *relay)
{
	bool any = false;

	for (; deadline_passed(throttles_deadline(relay)); any = true) {
		struct job *job =
			container_of(rank_queue_first(&relay->deadlines), struct job, by_deadline);

		refuse_throttled(
			relay, job,
			fail(-ETIMEDOUT, "put in map \"%s\": timed out: %s", job->throttle->map,
			     job->throttle->pool_full ? "the server's pool is full" :
							"earlier puts still wait for room"));
	}
	return any;
}

static bool unthrottle_if_demanded(struct relay *relay, struct job *job)
{
	const int64_t key = job_sqe(job)->key;

	return library->is_demanded(&job->throttle->watch, &key) && unthrottle(relay, job);
}

static bool unthrottle_all_demanded(struct relay *relay, struct put_throttle *throttle)
{
	struct job *job, *next;
	bool any = false;

	list_for_each_safe(job, next, &throttle->throttled, link)
		any |= names_key(job) && unthrottle_if_demanded(relay, job);
	return any;
}

/* The oldest put first, since that is the one that a repeated key lets in. */
static bool unthrottle_key(struct relay *relay, struct put_throttle *throttle, int64_t key)
{
	for (bool any = false;; any = true) {
		struct hash_node *node;
		struct job *oldest = NULL;

		hash_for_each_match(node, &throttle->by_key, key) {
			struct job *job = container_of(node, struct job, by_key);

			if (!oldest || job->number < oldest->number)
				oldest = job;
		}
		if (!oldest || !unthrottle_if_demanded(relay, oldest))
			return any;
	}
}

/* Lets in the puts that parked readers need, as the engine would. True if there were any. */
static bool unthrottle_for_readers(struct relay *relay, struct put_throttle *throttle, bool recheck)
{
	struct demand demand = { 0 };
	bool any = false;
	struct job *job;

	if (load_relaxed(&throttle->watch.demand.nr_reads))
		library->take_demand(&throttle->watch, &demand);
	if (recheck || demand.nr_reads > DEMAND_KEYS)
		any = unthrottle_all_demanded(relay, throttle);
	else
		for (uint32_t i = 0; i < demand.nr_reads; i++)
			any |= unthrottle_key(relay, throttle, demand.keys[i]);

	/* A read of any key gets the oldest put, and then the next if that did not serve it. */
	throttle->may_be_demanded |= recheck || demand.nr_reads;
	job = list_first(&throttle->throttled, struct job, link);
	if (!job || !throttle->may_be_demanded || throttle->nr_receiving)
		return any;
	throttle->may_be_demanded = false;
	if (!library->is_demanded(&throttle->watch, NULL) || !unthrottle(relay, job))
		return any;
	throttle->may_be_demanded = true;
	return true;
}

bool throttles_attend(struct relay *relay)
{
	bool freed = load_relaxed(&relay->waker.memory_freed) &&
		     exchange(&relay->waker.memory_freed, false);
	bool any = expire(relay);
	struct put_throttle *throttle;

	list_for_each(throttle, &relay->active_throttles, active) {
		bool recheck = freed && throttle->lacked_memory;

		if (recheck)
			throttle->pool_full = throttle->lacked_memory = false;
		any |= unthrottle_for_readers(relay, throttle, recheck);
	}
	return any;
}
