#include "support/crew.h"

#include <sys/mman.h>

#define NR_PRODUCERS 4
#define NR_WORKERS   8
#define MAX_KEYS     (1 << 26)

/* What is known of a key. */
#define ACKNOWLEDGED 1
#define DELIVERED    2
#define CONSUMED     4

struct ledger {
	atomic_bool stop_producing, stop_hosting;
	atomic_ullong next_key, redelivered, bytes;
	atomic_ullong progress[NR_WORKERS + 1]; /* the last is the host's */
	atomic_uchar keys[MAX_KEYS];
};

static void produce(TH_CASE, struct stage_ctx *ctx, struct ledger *ledger, int slot)
{
	struct stage_map *map = parcels_open(_metadata, ctx);

	while (!ledger->stop_producing) {
		int64_t key = ledger->next_key++;

		ASSERT_GT(MAX_KEYS, key);
		ASSERT_OK(parcel_put(ctx, map, key));
		ledger->keys[key] |= ACKNOWLEDGED;
		ledger->progress[slot]++;
	}
}

static void consume(TH_CASE, struct stage_ctx *ctx, struct ledger *ledger, int slot)
{
	struct stage_map *map = parcels_open(_metadata, ctx);
	struct stage_tuple *tuple;
	int ret;

	while (!(ret = stage_leaseitem(map, NULL, &tuple))) {
		parcel_check(_metadata, tuple);
		ASSERT_FALSE(atomic_fetch_or(&ledger->keys[tuple->key], DELIVERED) & CONSUMED);
		ledger->redelivered += tuple->deliveries > 1;
		ledger->bytes += tuple->tensors[1].nbytes;
		ASSERT_OK(stage_ack(map, tuple->token));
		ledger->keys[tuple->key] |= CONSUMED;
		stage_tuple_release(tuple);
		ledger->progress[slot]++;
	}
	ASSERT_EQ(-EPIPE, ret);
}

static pid_t start_worker(TH_CASE, const struct rig *rig, struct ledger *ledger, int slot)
{
	pid_t pid = child_fork(_metadata);
	struct stage_ctx *ctx;

	if (pid)
		return pid;
	ctx = rig_connect(_metadata, rig);
	(slot < NR_PRODUCERS ? produce : consume)(_metadata, ctx, ledger, slot);
	stage_close(ctx);
	child_exit();
}

static pid_t start_host(TH_CASE, const struct rig *rig, struct ledger *ledger)
{
	pid_t pid = child_fork(_metadata);
	struct stage_ctx *ctx;

	if (pid)
		return pid;
	ASSERT_OK(stage_open(rig->endpoint, STAGE_OPTS(stage_open_opts, .flags = STAGE_OPEN_LISTEN),
			     &ctx));
	consume(_metadata, ctx, ledger, NR_WORKERS);
	WAIT_UNTIL(ledger->stop_hosting);
	stage_close(ctx);
	child_exit();
}

static void await_everyone(TH_CASE, struct ledger *ledger)
{
	uint64_t before[NR_WORKERS];

	for (int slot = 0; slot < NR_WORKERS; slot++)
		before[slot] = ledger->progress[slot];
	for (int slot = 0; slot < NR_WORKERS; slot++)
		WAIT_UNTIL(ledger->progress[slot] != before[slot] || th_failed(_metadata));
	ASSERT_FALSE(th_failed(_metadata));
}

static void drain(TH_CASE, const struct rig *rig, struct ledger *ledger, const pid_t *workers)
{
	struct stage_ctx *ctx = rig_connect(_metadata, rig);
	struct stage_map *map = parcels_open(_metadata, ctx);

	ledger->stop_producing = true;
	for (int slot = 0; slot < NR_WORKERS; slot++) {
		if (slot == NR_PRODUCERS)
			ASSERT_OK(stage_finish(map));
		child_wait(_metadata, workers[slot]);
	}
	EXPECT_EQ(0, stage_size(map));
	EXPECT_EQ(0, stage_incomplete_size(map));
	WAIT_UNTIL(!pool_stats(_metadata, ctx).in_use);
	EXPECT_EQ(0, pool_stats(_metadata, ctx).buffers);
	if (rig->server)
		ASSERT_OK(stage_reset(map));
	stage_close(ctx);
}

static void audit(TH_CASE, const struct ledger *ledger, struct crew_totals *totals)
{
	for (uint64_t key = 0; key < ledger->next_key; key++) {
		unsigned int known = ledger->keys[key];

		ASSERT_NE(ACKNOWLEDGED, known)
		{
			TH_LOG("key %llu was lost", (unsigned long long)key);
		}
		totals->acknowledged += !!(known & ACKNOWLEDGED);
		totals->delivered += !!(known & DELIVERED);
	}
	totals->redelivered += ledger->redelivered;
	totals->bytes += ledger->bytes;
}

void crew_run(TH_CASE, const struct rig *rig, bool busy_host, unsigned int kills, uint64_t *seed,
	      struct crew_totals *totals)
{
	struct ledger *ledger = SHARED(struct ledger);
	pid_t host = busy_host ? start_host(_metadata, rig, ledger) : 0, workers[NR_WORKERS];

	for (int slot = 0; slot < NR_WORKERS; slot++)
		workers[slot] = start_worker(_metadata, rig, ledger, slot);
	for (unsigned int i = 0; i < kills; i++) {
		int slot = next_random(seed) % NR_WORKERS;

		/* Between these checks, some victims are still connecting. */
		if (i % 4 == 0)
			await_everyone(_metadata, ledger);
		usleep(next_random(seed) % 2000);
		child_kill(_metadata, workers[slot]);
		workers[slot] = start_worker(_metadata, rig, ledger, slot);
		totals->kills++;
	}
	await_everyone(_metadata, ledger);
	drain(_metadata, rig, ledger, workers);
	ledger->stop_hosting = true;
	if (host)
		child_wait(_metadata, host);
	audit(_metadata, ledger, totals);
	munmap(ledger, sizeof(*ledger));
}
