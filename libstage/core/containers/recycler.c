#include "core/containers/recycler.h"

#include <sys/mman.h>

/* A multiple of every page size. */
#define SLAB_SIZE	(64 << 10)
#define SLABS_PER_ARENA 64
/* A slab's memory is aligned to its size, and begins with a pointer to its struct slab. */
#define FIRST_BLOCK 64

struct slab {
	struct slab *next, **prev_next;
	char *memory;
	void *freed;	  /* a list of blocks */
	uint32_t bin;	  /* of its blocks */
	uint32_t used;	  /* blocks */
	uint32_t carved;  /* the offset of the first block that was never handed out */
	uint32_t touched; /* the highest such offset since it got its pages */
};

/* Followed by the slabs' memory. */
struct slab_arena {
	struct slab_arena *next;
	struct slab slabs[SLABS_PER_ARENA];
};

static void slab_link(struct slab **list, struct slab *slab)
{
	slab->next = *list;
	slab->prev_next = list;
	if (slab->next)
		slab->next->prev_next = &slab->next;
	*list = slab;
}

static void slab_unlink(struct slab *slab)
{
	*slab->prev_next = slab->next;
	if (slab->next)
		slab->next->prev_next = slab->prev_next;
}

static bool slab_is_full(const struct slab *slab)
{
	return !slab->freed && slab->carved + slab->bin * RECYCLER_STEP > SLAB_SIZE;
}

static void add_arena(struct recycler *cache)
{
	struct slab_arena *arena = malloc(sizeof(*arena) + (SLABS_PER_ARENA + 1UL) * SLAB_SIZE);
	char *memory;

	if (!arena)
		return;
	arena->next = cache->arenas;
	cache->arenas = arena;
	memory = (char *)(arena + 1) + -(uintptr_t)(arena + 1) % SLAB_SIZE;
	/* A huge page would make a whole run of slabs resident, those given back included. */
	madvise(memory, (size_t)SLABS_PER_ARENA * SLAB_SIZE, MADV_NOHUGEPAGE);
	for (size_t i = SLABS_PER_ARENA; i--;) {
		arena->slabs[i] = (struct slab){ .memory = memory + i * SLAB_SIZE };
		slab_link(&cache->cold, &arena->slabs[i]);
	}
}

static struct slab *open_slab(struct recycler *cache, size_t bin)
{
	struct slab *slab;

	if (!cache->empty && !cache->cold)
		add_arena(cache);
	slab = cache->empty ?: cache->cold;
	if (!slab)
		return NULL;
	slab_unlink(slab);
	slab_link(&cache->open[bin], slab);
	cache->idle -= slab->touched;
	*(struct slab **)slab->memory = slab;
	slab->freed = NULL;
	slab->bin = bin;
	slab->carved = FIRST_BLOCK;
	return slab;
}

void *slab_alloc(struct recycler *cache, size_t bin)
{
	struct slab *slab = cache->open[bin] ?: open_slab(cache, bin);
	void **block;

	if (unlikely(!slab))
		return NULL;
	block = slab->freed;
	if (block) {
		slab->freed = *block;
	} else {
		block = (void **)(slab->memory + slab->carved);
		slab->carved += bin * RECYCLER_STEP;
	}
	if (slab->carved > slab->touched) {
		cache->resident += slab->carved - slab->touched;
		slab->touched = slab->carved;
	}
	slab->used++;
	if (slab_is_full(slab))
		slab_unlink(slab);
	return block;
}

void slab_free(struct recycler *cache, void *block)
{
	struct slab *slab = *(struct slab **)((char *)block - (uintptr_t)block % SLAB_SIZE);

	if (slab_is_full(slab))
		slab_link(&cache->open[slab->bin], slab);
	*(void **)block = slab->freed;
	slab->freed = block;
	if (--slab->used)
		return;
	slab_unlink(slab);
	slab_link(&cache->empty, slab);
	cache->idle += slab->touched;
}

void recycler_flush(struct recycler *cache)
{
	for (size_t bin = 1; cache->bytes && bin < RECYCLER_BINS; bin++)
		while (cache->first[bin])
			slab_free(cache, recycler_alloc(cache, bin * RECYCLER_STEP));
}

size_t recycler_trim(struct recycler *cache, size_t bytes)
{
	size_t given = 0;

	for (struct slab *slab; given < bytes && (slab = cache->empty);) {
		madvise(slab->memory, SLAB_SIZE, MADV_DONTNEED);
		given += slab->touched;
		slab->touched = 0;
		slab_unlink(slab);
		slab_link(&cache->cold, slab);
	}
	cache->resident -= given;
	cache->idle -= given;
	return given;
}

void recycler_empty(struct recycler *cache)
{
	/* free() may keep an arena's pages. */
	recycler_flush(cache);
	recycler_trim(cache, SIZE_MAX);
	for (struct slab_arena *arena; (arena = cache->arenas); free(arena))
		cache->arenas = arena->next;
	*cache = (struct recycler){ 0 };
}
