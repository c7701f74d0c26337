/* What time alone does. */
#include "map/model/rules.h"

enum timer_kind {
	TIMER_EXPIRY,
	TIMER_JOIN,
	TIMER_OFFER,
	TIMER_LINGER
};

struct timer {
	uint64_t due;
	uint32_t order; /* among those that are due together */
	enum timer_kind kind;
	struct model_map *map;
	struct model_key *key;
	struct offer *offer;
};

static void consider(struct timer *first, struct timer timer)
{
	if (timer.due < first->due || (timer.due == first->due && timer.order < first->order))
		*first = timer;
}

static void consider_map(struct timer *first, struct model_map *m)
{
	const struct model_options *options = &m->options;

	for_each_key(k, m) {
		if (options->ttl && !is_leased(k))
			consider(first, (struct timer){ k->born + options->ttl, k->serial,
							TIMER_EXPIRY, m, k });
		if (options->join_timeout && !is_complete(k))
			consider(first, (struct timer){ k->born + options->join_timeout, k->serial,
							TIMER_JOIN, m, k });
		for (struct offer *offer = k->offers; offer <= &k->offers[MODEL_GROUPS]; offer++)
			if (offer->due)
				consider(first, (struct timer){ offer->due, offer->lease,
								TIMER_OFFER, m, k, offer });
	}
	for_each_parked(op, m)
		if (is_batch(op->verb) && op->enough_at)
			consider(first, (struct timer){ op->enough_at + op->time, op->id,
							TIMER_LINGER, m });
}

static struct timer first_timer(struct model *model)
{
	struct timer first = { UINT64_MAX };

	consider_map(&first, &model->live);
	consider_map(&first, &model->dead);
	return first;
}

uint64_t model_next_due(const struct model *model)
{
	return first_timer((struct model *)model).due;
}

static void fire(const struct timer *timer)
{
	struct model_map *m = timer->map;
	int64_t key = timer->key->key;

	if (timer->kind == TIMER_EXPIRY) {
		drop_key(m, timer->key);
		SEE(m, SAW_EXPIRY, 1);
	} else if (timer->kind == TIMER_JOIN) {
		join_short(m, timer->key);
		SEE(m, SAW_SHORT_JOIN, 1);
	} else if (timer->offer->lease) {
		end_lease_unacked(m, timer->key, timer->offer, 0);
		SEE(m, SAW_LEASE_TIMEOUT, 1);
	} else {
		timer->offer->held_back = false;
		timer->offer->due = 0;
		SEE(m, SAW_DELAY_END, 1);
	}
	run_key(m, key);
}

void run_timers(struct model *model)
{
	for (struct timer timer; (timer = first_timer(model)).due <= model->now; run_both(model))
		if (timer.key)
			fire(&timer);
}
