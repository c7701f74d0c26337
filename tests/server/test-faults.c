/*
 * Fails each allocation and system call of a typical run in turn.
 *
 * A step that fails is made again, and must then succeed. Had it been half applied, a put would
 * find its field there, or a pop its key gone.
 */
#include "io/wait/sleep.h"
#include "support/inject.h"
#include "support/parcel.h"
#include "support/site.h"

enum victim {
	HOST,
	SERVER_THREAD,
	CLIENT,
};

FIXTURE(faults)
{
	struct site site;
};

FIXTURE_VARIANT(faults)
{
	enum victim victim;
};

FIXTURE_VARIANT_ADD(faults, host){ HOST };
FIXTURE_VARIANT_ADD(faults, server_thread){ SERVER_THREAD };
FIXTURE_VARIANT_ADD(faults, client){ CLIENT };

FIXTURE_SETUP(faults)
{
	site_make(_metadata, &self->site, true);
	/* The registry of descriptors and this thread's io_uring are made once, and for good. */
	sleep_check_uring();
	stage_close(site_host(_metadata, &self->site));
}

FIXTURE_TEARDOWN_PARENT(faults)
{
	site_remove(_metadata, &self->site);
}

struct run {
	struct fault fault;
	atomic_int serving, over;
	bool failed, cut_off;
	struct stage_ctx *ctx;
	struct stage_map *map;
	struct stage_buf *buf;
};

/* Where one of these fails, the two sides cannot stay in step, and the connection ends. */
static bool may_cut_off(const char *call)
{
	return strcmp(call, "send") == 0 || strcmp(call, "sendmsg") == 0 ||
	       strcmp(call, "recvmsg") == 0 || strcmp(call, "ppoll") == 0;
}

/* Whether to make the step again. */
static bool judge(TH_CASE, struct run *run, int ret, const char *step)
{
	const char *call = run->fault.call;

	if (ret >= 0)
		return false;
	run->cut_off = ret == -ECONNRESET && call && may_cut_off(call);
	ASSERT_TRUE(run->cut_off ||
		    (call && !run->failed && *stage_last_error() &&
		     (ret == -ENOMEM || ret == -EMFILE || ret == -EIO || ret == -EINTR)))
	{
		TH_LOG("after %s failed, %s gave %d: %s", call ?: "nothing", step, ret,
		       stage_last_error());
	}
	run->failed = true;
	return !run->cut_off;
}

#define STEP(call)                                         \
	do {                                               \
		while (judge(_metadata, run, call, #call)) \
			;                                  \
		if (run->cut_off)                          \
			return;                            \
	} while (0)

static int expecting(int err, int ret)
{
	return ret == err ? 0 : ret ?: -EPROTO;
}

static void put_and_read(TH_CASE, struct run *run)
{
	const struct stage_tensor whole[] = { NUMBER(10), ZEROS(4096) };
	struct stage_map *map = run->map;
	struct stage_tuple *tuple;
	uint64_t token;

	STEP(stage_put(map, 1, whole, 2, NULL));
	STEP(stage_buf_alloc(run->ctx, 8192, NULL, &run->buf));
	STEP(stage_put(map, 2, &BUF_TENSOR(run->buf), 1, OPTS(STAGE_FIELDS(1))));
	STEP(stage_put(map, 2, &NUMBER(20), 1, OPTS(STAGE_FIELDS(0))));
	STEP(stage_get(map, 1, NOWAIT, &tuple));
	stage_tuple_release(tuple);
	STEP(stage_pop(map, 1, NOWAIT, &tuple));
	EXPECT_EQ(10, number_at(tuple, 0));
	stage_tuple_release(tuple);
	STEP(stage_leaseitem(map, NOWAIT, &tuple));
	EXPECT_EQ(20, number_at(tuple, 0));
	EXPECT_EQ(1, tuple->deliveries);
	token = tuple->token;
	stage_tuple_release(tuple);
	STEP(stage_ack(map, token));
	STEP(expecting(-ETIMEDOUT,
		       stage_popitem(map, OPTS(.deadline = stage_deadline(STAGE_MSEC)), &tuple)));
}

static void use_a_ring(TH_CASE, struct run *run)
{
	const struct stage_tensor whole[] = { NUMBER(30), ZEROS(1024) };
	const struct stage_cqe *cqe;
	struct stage_tuple *tuple;
	struct stage_ring *ring;

	STEP(stage_ring_new(run->ctx, 4, &ring));
	STEP(stage_ring_fd(ring));
	STEP(stage_prep_pop(stage_ring_get_sqe(ring), run->map, 3, NULL));
	STEP(stage_ring_submit(ring));
	STEP(stage_put(run->map, 3, whole, 2, NULL));
	STEP(stage_ring_wait_cqe(ring, 0, &cqe));
	if (judge(_metadata, run, stage_cqe_result(ring, cqe), "the parked pop"))
		STEP(stage_pop(run->map, 3, NOWAIT, &tuple));
	else
		STEP(stage_cqe_take(ring, cqe, &tuple));
	EXPECT_EQ(30, number_at(tuple, 0));
	stage_tuple_release(tuple);
	stage_ring_free(ring);
}

static void typical_run(TH_CASE, struct run *run, const char *endpoint, uint32_t flags)
{
	const struct stage_field fields[] = { { .dtype = STAGE_INT64 }, { .dtype = STAGE_INT64 } };
	struct stage_map_stats stats = { sizeof(stats) };

	STEP(stage_open(endpoint, STAGE_OPTS(stage_open_opts, .flags = flags | STAGE_OPEN_NO_SPIN),
			&run->ctx));
	STEP(stage_map_open(run->ctx, "m",
			    STAGE_OPTS(stage_map_desc, .fields = fields, .nr_fields = 2),
			    OPTS(.flags = STAGE_WATCHED), &run->map));
	put_and_read(_metadata, run);
	if (!run->cut_off)
		use_a_ring(_metadata, run);
	if (run->cut_off)
		return;
	STEP(stage_map_stat(run->map, &stats));
	EXPECT_EQ(4, stats.puts);
	EXPECT_EQ(0, stats.keys + stats.incomplete_keys + stats.bytes + stats.parked_reads);
}

struct holdings {
	long blocks;
	unsigned int fds, mappings;
};

static struct holdings take_stock(TH_CASE)
{
	return (struct holdings){ inject_live_blocks(), count_fds(_metadata, getpid()),
				  count_mappings(_metadata, getpid(), "memfd:") +
					  count_mappings(_metadata, getpid(), "io_uring") };
}

static void expect_no_leak(TH_CASE, struct holdings before)
{
	struct holdings after = take_stock(_metadata);

	EXPECT_EQ(before.blocks, after.blocks);
	EXPECT_EQ(before.fds, after.fds);
	EXPECT_EQ(before.mappings, after.mappings);
}

static pid_t start_server(TH_CASE, struct run *run, const char *endpoint, bool victim)
{
	struct holdings before = take_stock(_metadata);
	pid_t pid = child_fork(_metadata);
	struct stage_ctx *ctx;

	if (pid) {
		WAIT_UNTIL(run->serving);
		return pid;
	}
	sleep_check_uring();
	inject_in_library_threads(victim ? &run->fault : NULL);
	ASSERT_OK(stage_open(
		endpoint,
		STAGE_OPTS(stage_open_opts, .flags = STAGE_OPEN_LISTEN | STAGE_OPEN_NO_SPIN),
		&ctx));
	run->serving = 1;
	WAIT_UNTIL(run->over && server_stats(_metadata, ctx).clients == 1);
	if (run->cut_off)
		stage_map_remove(ctx, "m");
	EXPECT_EQ(0, pool_stats(_metadata, ctx).in_use);
	stage_close(ctx);
	expect_no_leak(_metadata, before);
	child_exit();
}

static void run_once(TH_CASE, struct run *run, const struct site *site, enum victim victim)
{
	pid_t server = victim == HOST ? 0 :
					start_server(_metadata, run, site->endpoint,
						     victim == SERVER_THREAD);
	struct holdings before = take_stock(_metadata);
	struct fault *fault = victim == SERVER_THREAD ? NULL : &run->fault;

	inject_here(fault);
	typical_run(_metadata, run, site->endpoint, server ? 0 : STAGE_OPEN_LISTEN);
	stage_buf_release(run->buf);
	inject_here(NULL);
	if (!server && !run->cut_off)
		EXPECT_EQ(0, pool_stats(_metadata, run->ctx).in_use);
	inject_here(fault);
	stage_close(run->ctx);
	inject_here(NULL);

	run->over = 1;
	if (server)
		child_wait(_metadata, server);
	expect_no_leak(_metadata, before);
	EXPECT_EQ(0, count_entries(_metadata, site->folder));
}

TEST_F_TIMEOUT(faults, each_ends_cleanly, 120)
{
	struct run *run = SHARED(struct run);
	int nr = 0, errors = 0, cut_off = 0;

	do {
		*run = (struct run){ .fault.countdown = ++nr };
		run_once(_metadata, run, &self->site, variant->victim);
		ASSERT_FALSE(th_failed(_metadata))
		{
			TH_LOG("call %d was %s", nr, run->fault.call ?: "not reached");
		}
		errors += run->failed;
		cut_off += run->cut_off;
	} while (run->fault.call);
	TH_LOG("%d faults: %d gave an error, and %d of those ended the connection", nr - 1, errors,
	       cut_off);
	EXPECT_LT(10, errors);
}

TEST_HARNESS_MAIN
