/*
 * The buffers that a context has in hand, and what becomes of them at a fork and at its close.
 *
 * Both events look at all the buffers, while other threads may be releasing some. So a release
 * passes a gate, which the event shuts. A release that finds it shut takes the slow way, under the
 * one lock that all contexts share.
 */
#pragma once

#include <pthread.h>

#include "core/containers/list.h"
#include "io/barrier.h"
#include "io/shm.h"

struct stage_buf;
struct stage_ctx;

#define GATE_SHUT BIT(63)

/* The table's chunks double in size, and never move. */
#define FIRST_CHUNK_BITS 6
#define NR_CHUNKS	 19

enum hand_state {
	HAND_ATTACHED, /* the buffers lie in the pool, and the server counts them */
	HAND_KEPT,     /* they lie in what is left of a pool that nobody else uses */
	HAND_COPIED,   /* they lie in private memory, at the same addresses */
};

struct hand {
	uint64_t gate;			      /* atomic: GATE_SHUT, and the releases under way */
	struct stage_buf **chunks[NR_CHUNKS]; /* atomic: the buffers, by reference */
	uint64_t unlisted;		      /* atomic: those for which a chunk was lacking */

	/* Set by the transport. A proxy sets none: its buffers are never the application's. */
	struct shm *pool; /* the mapping, which the transport ends with pool_unmap() */
	int pool_fd;
	bool pool_is_private; /* at the close: no other process has a buffer in it */

	/* Under hands_lock(). */
	struct list link;
	char *base;
	size_t size;
	enum hand_state state;
	bool closed;	      /* each buffer now counts in the context's refs */
	bool heir_unreported; /* the server will not keep what some heir holds */
	bool shared_for_good; /* a child has its pages, and no heir says for how long */
	struct list heirs;
	struct stage_buf *deferred; /* released here, but held by an heir */
	struct shm next_holders;    /* during a fork, the counts of the new heir */
	struct shm holders;	    /* in a child, the counts of the heir that it belongs to */
	struct page_run *runs;	    /* once the rest of the pool is unmapped */
	size_t nr_runs;
};

void hands_lock(void);
void hands_unlock(void);
/* The contexts that hand_open() was called for, inherited ones included. */
extern __internal struct list hands;

/* In table.c. The first is for a chunk that is lacking. */
void hand_add_slowly(struct hand *hand, struct stage_buf *buf, uint32_t ref);
/* Returns once no release is under way. The table then loses no buffer without the lock. */
void hand_shut_gate(struct hand *hand);
void hand_open_gate(struct hand *hand);
/* The first buffer whose reference is above *@ref, which becomes that one. NULL past the last. */
struct stage_buf *hand_next(struct hand *hand, uint32_t *ref);
void hand_free_table(struct hand *hand);

#define for_each_in_hand(buf, hand) for (uint32_t ref_ = 0; ((buf) = hand_next(hand, &ref_));)

static inline unsigned int chunk_of(uint32_t ref)
{
	return log2_u64(ref + BIT(FIRST_CHUNK_BITS)) - FIRST_CHUNK_BITS;
}

static inline uint32_t chunk_size(unsigned int chunk)
{
	return BIT(FIRST_CHUNK_BITS + chunk);
}

/* NULL if its chunk is lacking. */
static inline struct stage_buf **hand_slot(struct hand *hand, uint32_t ref)
{
	unsigned int chunk = chunk_of(ref);
	struct stage_buf **slots = load_acquire(&hand->chunks[chunk]);

	return likely(slots) ? &slots[ref + chunk_size(0) - chunk_size(chunk)] : NULL;
}

/* In fork.c. Once the context has a transport. */
void hand_open(struct stage_ctx *ctx);
/* Before its transport is freed. */
void hand_destroy(struct stage_ctx *ctx);
/* Whether this process is an heir, and ceasing to be one by copying what it holds. */
bool hands_have_inherited(void);
void hands_copy_inherited(void);
/* These two need the lock. The first forgets the heirs that have ended, or all. */
void hand_prune_heirs(struct hand *hand, bool all);
bool hand_heir_holds(struct hand *hand, uint32_t ref);

/* In close.c. After the transport's close, lets it go if the buffers can do without it. */
void hand_close(struct stage_ctx *ctx);

/* In pages.c, under the lock. Finds the pages that the buffers lie in. False without memory. */
bool pages_find(struct hand *hand);
/* Puts private copies in their place. False if that failed for some. */
bool pages_copy(struct hand *hand);
/* Returns where the last of the pages that stay ends. */
char *pages_unmap_others(struct hand *hand);
/* Gives back the pages that only @buf still had. */
void pages_release(struct hand *hand, const struct stage_buf *buf);
void pages_unmap(struct hand *hand);
/* Under ulimit -v, unmaps all of the inherited pools that no buffer lies in. Takes the lock. */
void pages_shrink_inherited(void);
