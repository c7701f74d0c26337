/*
 * Holding back a remote producer.
 *
 * A deep ring could fill the server with the payloads of parked puts. So once a handle has WINDOW
 * bytes parked, its next puts are held: the server gets them as late puts, and their payloads stay
 * with the sender. They are fetched when the map admits them, or when the window has room again. A
 * put that has to wait for pool memory is held too.
 */
#include <stdlib.h>
#include <string.h>

#include "net/gateway/relay.h"

/*
 * What a link's held puts take beyond this counts against the pool's limit, in steps. The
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
	list_init(&throttle->admitted);
	list_init(&throttle->parked);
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

void throttle_unref(struct put_throttle *throttle)
{
	if (!--throttle->refs)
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
	hash_walk(&relay->throttles, close_one, relay);
	hash_destroy(&relay->throttles);
}

static uint64_t footprint(const struct job *job)
{
	const struct message *message = job->message;
	uint64_t bytes = sizeof(*job) + sizeof(*job->late) + sizeof(*message) +
			 entry_arg_len(&message->entry);

	for_each_payload(payload, message)
		if (payload->record->nbytes <= (message->withheld ? MAX_ATTACHMENT : MAX_EAGER))
			bytes += payload->record->nbytes;
	return bytes;
}

/* Sets what the held puts take. Only a rise can fail. */
static int set_held_bytes(struct relay *relay, uint64_t bytes)
{
	uint64_t due = align_up(bytes - min_u64(bytes, FREE_BYTES), CHARGE_STEP);
	int ret = 0;

	if (due != relay->charged)
		ret = library->charge(relay->ctx->conn, (int64_t)(due - relay->charged));
	if (ret)
		return ret;
	relay->held_bytes = bytes;
	relay->charged = due;
	return 0;
}

static void hold(struct relay *relay, struct job *job)
{
	struct put_throttle *throttle = job->throttle;
	int ret;

	job->late = calloc(1, sizeof(*job->late));
	ret = job->late ? set_held_bytes(relay, relay->held_bytes + footprint(job)) : fail_nomem();
	if (ret) {
		job_refuse(relay, job, ret, STAGE_CQE_UNDONE);
		return;
	}
	job->late->owner = job;
	job->held = true;
	if (!throttle->nr_held++)
		list_add_tail(&relay->active_throttles, &throttle->active);
	job_enter_line(relay, job);
}

void throttle_release(struct job *job)
{
	struct relay *relay = job->ring->relay;

	if (!job->held)
		return;
	job->held = false;
	set_held_bytes(relay, relay->held_bytes - footprint(job));
	if (--job->throttle->nr_held)
		return;
	list_del(&job->throttle->active);
	job->throttle->flushing = false;
}

/*
 * Whether the put is better not fetched before it is admitted. UCX cannot stop a payload, so one
 * that is given up would keep a slow link busy for long.
 */
static bool is_costly_to_give_up(const struct job *job)
{
	uint64_t bytes = job->message->separate_bytes;

	return !job->ring->relay->link->carrier->cancel &&
	       (job_sqe(job)->deadline ? bytes >= LARGE_PUT : bytes > WINDOW);
}

/* The held put whose payloads are next, or NULL if they are to stay where they are. */
static struct job *next_to_fetch(const struct put_throttle *throttle)
{
	struct job *job = list_first(&throttle->admitted, struct job, link);

	if (job || (throttle->bytes >= WINDOW && !throttle->flushing))
		return job;
	job = list_first(&throttle->parked, struct job, link);
	return job && !throttle->flushing && is_costly_to_give_up(job) ? NULL : job;
}

/*
 * Once a finish or a flush has been answered, its client may leave with the payloads. And a batch
 * must not be ready before them. So these wait for the held puts, unless those wait for memory.
 */
static bool must_flush(struct relay *relay, const struct stage_sqe *sqe)
{
	const struct put_throttle *own = throttle_find(relay, sqe->map);
	struct put_throttle *throttle;
	bool must = false;

	if (!own || !(sqe->opcode == STAGE_OP_FINISH || sqe->opcode == STAGE_OP_PUT_BATCH ||
		      (sqe->opcode == STAGE_OP_CATCH_UP && sqe->flags & STAGE_SQE_ALL)))
		return false;
	list_for_each(throttle, &relay->active_throttles, active) {
		const struct job *next;

		if (strcmp(own->map, throttle->map) != 0)
			continue;
		throttle->flushing = true;
		next = next_to_fetch(throttle);
		must |= !next || !next->wait;
	}
	return must;
}

bool throttles_admit(struct relay *relay, struct job *job)
{
	const struct stage_sqe *sqe = job_sqe(job);
	struct put_throttle *throttle =
		sqe->opcode == STAGE_OP_PUT ? throttle_find(relay, sqe->map) : NULL;
	bool large = job->message->separate_bytes, must_hold = false;

	if (throttle && !(sqe->flags & STAGE_SQE_NOWAIT))
		must_hold = throttle->nr_held || (large && throttle->bytes >= WINDOW) ||
			    (is_costly_to_give_up(job) && job_finds_map_full(relay, job));
	/* The puts that are being received may not park, and then leave room in the window. */
	if (must_hold ? !throttle->nr_held && throttle->nr_receiving :
			large && relay->receiving_bytes >= WINDOW)
		return false;
	if (!list_empty(&relay->active_throttles) && must_flush(relay, sqe))
		return false;
	if (!throttle)
		return job_receive(relay, job) || room_wait(job);
	job->throttle = throttle;
	throttle->refs++;
	if (must_hold || !job_receive(relay, job))
		hold(relay, job);
	return true;
}

static bool refill(struct relay *relay, struct put_throttle *throttle)
{
	bool any = false;
	struct job *job;

	while (relay->receiving_bytes < WINDOW && (job = next_to_fetch(throttle)) && !job->wait &&
	       (job_receive(relay, job) || room_wait(job)))
		any = true;
	return any;
}

bool throttles_refill(struct relay *relay)
{
	struct put_throttle *throttle, *next;
	const struct late_put *late;
	bool any = false;

	while (load_relaxed(&relay->waker.any_admitted) &&
	       (late = library->next_admitted(relay->ctx->conn))) {
		struct job *job = late->owner;

		if (job->receiving)
			continue;
		list_del(&job->link);
		list_add_tail(&job->throttle->admitted, &job->link);
	}
	list_for_each_safe(throttle, next, &relay->active_throttles, active)
		any |= refill(relay, throttle);
	return any;
}

struct job *throttles_any_held(const struct relay *relay)
{
	const struct put_throttle *throttle;
	struct job *job = NULL;

	list_for_each(throttle, &relay->active_throttles, active) {
		job = list_last(&throttle->parked, struct job, link);
		if (job || (job = list_last(&throttle->admitted, struct job, link)))
			break;
	}
	return job;
}
