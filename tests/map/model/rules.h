/* What the model's files share. */
#pragma once

#include <errno.h>
#include <string.h>

#include "map/model/model.h"

#define SEE(m, sight, how_often) ((m)->model->sights[sight] += (how_often))

static inline bool is_complete(const struct model_key *k)
{
	return k->offers[0].rank;
}

static inline bool is_ready(const struct offer *offer)
{
	return offer->rank && !offer->taken && !offer->lease && !offer->held_back;
}

/* keys.c */
struct model_key *find_key(struct model_map *m, int64_t key);
bool is_leased(const struct model_key *k);
uint64_t key_bytes(const struct model_key *k);
void drop_key(struct model_map *m, struct model_key *k);
void offer_key(struct model_map *m, struct model_key *k);
void join_short(struct model_map *m, struct model_key *k);
void take_key(struct model_map *m, struct model_key *k, uint32_t group, uint32_t fields);
bool has_expired(const struct model_map *m, const struct model_key *k);
void end_lease_unacked(struct model_map *m, struct model_key *k, struct offer *offer,
		       uint64_t delay);
void send_back(struct model_map *m, const struct reading *reading);
bool bring_back(struct model_map *m, int64_t key);
bool stream_ended(const struct model_map *m);

/* reads.c */
uint32_t count_ready(struct model_map *m, const struct op *read);
bool can_serve(struct model_map *m, const struct op *read);
bool serve_one(struct model_map *m);
bool serve_one_batch(struct model_map *m, const struct op *before);
void end_hopeless_reads(struct model_map *m);
bool demands_key(struct model_map *m, const struct op *read, int64_t key);
bool demands_more(struct model_map *m, const struct op *read);
bool demands_new_key(struct model_map *m, const struct op *read);

/* puts.c */
int put_error(struct model_map *m, const struct op *put);
bool fits(struct model_map *m, const struct op *put);
void add_fields(struct model_map *m, struct model_key *k, const struct op *put);
void start_put(struct model_map *m, const struct op *op);
bool poll_with_demand(struct model_map *m, const struct op *read);
/* What follows from a change to one key, and then from any change. */
void run_key(struct model_map *m, int64_t key);
void run_map(struct model_map *m);

/* timers.c */
void run_timers(struct model *model);

/* apply.c */
struct outcome *answer(struct model_map *m, const struct op *op, int res);
struct op *park(struct model_map *m, const struct op *op);
struct outcome *unpark(struct model_map *m, struct op *op, int res);
struct op *find_parked(struct model_map *m, uint32_t id);
void run_both(struct model *model);
