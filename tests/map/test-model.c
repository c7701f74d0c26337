/* Random operations through a ring, with every answer and count checked against the model. */
#include "client/context.h"
#include "map/model/run.h"
#include "server/conn/conn.h"

static void step(TH_CASE, struct run *run, enum verb verb)
{
	struct op *op = &run->history[run->step];
	struct model *m = &run->model;
	uint64_t limit = m->live.options.memory_limit;
	unsigned int nr;
	int ret;

	/* Each operation has a time of its own, and runs no timer. */
	if (model_next_due(m) - m->now >= 8 * TIME_SLACK)
		m->now += 4 * TIME_SLACK;
	else if (verb != DO_REMOVE)
		verb = DO_WAIT;
	show_time(run);
	*op = choose_op(run, verb);
	ret = submit(_metadata, run, op);
	/* The client refuses a put that can never fit before it copies anything. */
	if (ret == -E2BIG) {
		ASSERT_TRUE(limit && values_bytes(op->values, op->fields) > limit);
		return;
	}
	model_apply(m, op);
	if (op->verb == DO_WAIT)
		show_time(run);
	nr = m->nr_outcomes;
	AGREE(verb == DO_ABORT || verb == DO_REMOVE ? m->outcomes[--nr].res : 0, ret);
	check_completions(_metadata, run, nr);
	check_counts(_metadata, run);
	if (!run->plain && !m->failure && one_in(&run->dice, 200))
		check_listing(_metadata, run);
}

static void play_round(TH_CASE, struct run *run)
{
	struct model_options options = choose_round(run);

	finish_chores(run, one_in(&run->dice, 8) ? 2 : SLICE_STEPS);
	take_over_clock(run);
	model_init(&run->model, &options, run->model.now);
	open_map(_metadata, run, &options);
	memset(run->leases, 0, sizeof(run->leases));
	renew_slab(_metadata, run);
	for (run->step = 0; run->step < STEPS; run->step++)
		step(_metadata, run, run->step == STEPS - 5 ? DO_REMOVE : choose_verb(run));
	run->step--;
	for (int i = 0; i < KEPT; i++)
		release_kept(_metadata, run, &run->kept[i]);
	stage_buf_release(run->slab);
	run->slab = NULL;
	stage_map_close(run->handles[0]);
	ASSERT_EQ(0, pool_stats(_metadata, run->ctx).in_use);
	for (int i = 0; i < NR_SIGHTS; i++)
		run->sights[i] += run->model.sights[i];
}

static void check_coverage(TH_CASE, const struct run *run)
{
	static const struct {
		enum verb verb;
		int err;
	} wanted[] = {
		{ DO_PUT, 0 },
		{ DO_PUT, EEXIST },
		{ DO_PUT, E2BIG },
		{ DO_PUT, EAGAIN },
		{ DO_PUT, EPIPE },
		{ DO_PUT, ECANCELED },
		{ DO_PUT, ECONNABORTED },
		{ DO_PUT, EIDRM },
		{ DO_GET, 0 },
		{ DO_GET, ENODATA },
		{ DO_POP, 0 },
		{ DO_POP, ENODATA },
		{ DO_POP, EAGAIN },
		{ DO_POP, EPIPE },
		{ DO_POP, ECANCELED },
		{ DO_POP, ECONNABORTED },
		{ DO_POP, EIDRM },
		{ DO_ACK, 0 },
		{ DO_ACK, ESTALE },
		{ DO_NACK, 0 },
		{ DO_CANCEL, ENOENT },
		{ DO_PUT, ERANGE },
		{ DO_POP, ERANGE },
		{ DO_LATEST, 0 },
		{ DO_LATEST, EPIPE },
		{ DO_POP_MANY, 0 },
		{ DO_POP_MANY, EAGAIN },
		{ DO_LEASE_MANY, 0 },
		{ DO_LEASE_MANY, EPIPE },
		{ DO_ACK, EEXIST },
		{ DO_RENEW, 0 },
		{ DO_RENEW, ESTALE },
		{ DO_RETURN, 0 },
	};

	for (size_t i = 0; i < ARRAY_SIZE(wanted); i++)
		EXPECT_LT(0, run->results[wanted[i].verb][wanted[i].err])
	TH_LOG("no %s ended with %d", verb_names[wanted[i].verb], -wanted[i].err);
	for (int i = 0; i < NR_SIGHTS; i++)
		EXPECT_LT(0, run->sights[i]) TH_LOG("sight %d was never reached", i);
}

RIG_FIXTURE(model);

TEST_F_TIMEOUT(model, agrees_with_random_operations, 120)
{
	static struct run run;
	uint64_t rounds = dice_rounds(variant->remote ? 30 : 900);

	run.dice = dice_new();
	/* Far ahead of the real clock, which the engine also hears of. */
	run.model.now = BIT(60);
	run.ctx = self->rig.ctx;
	run.server = variant->remote ? NULL : run.ctx->conn->server;
	run.ring = ring_new(_metadata, run.ctx, MODEL_PARKED + 2);
	for (uint64_t round = 0; round < rounds; round++)
		play_round(_metadata, &run);
	/* The same engine is behind both servers, and a remote one is too slow for many rounds. */
	if (!variant->remote)
		check_coverage(_metadata, &run);
}

TEST_HARNESS_MAIN
