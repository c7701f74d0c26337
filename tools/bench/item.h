/* An item holds its key in every word. Producers write all of it, and consumers read all of it. */
#pragma once

#include "measure.h"

#define ITEM_BYTES 64
#define DEPTH	   1024 /* small items that may be on their way */
#define BATCH	   64	/* items in a batch */
#define END_KEY	   (-1) /* ends a stream whose transport has no other way */

#define LARGE_BYTES (64 * KiB)
#define LARGE_DEPTH 64

typedef int64_t word_pair __attribute__((vector_size(16), aligned(1), may_alias));

/* @bytes is a multiple of ITEM_BYTES, here and below. */
static inline void item_write(void *item, size_t bytes, int64_t key)
{
	const word_pair words = { key, key };

	for (word_pair *at = (word_pair *)item; bytes; bytes -= ITEM_BYTES, at += 4)
		at[0] = at[1] = at[2] = at[3] = words;
}

static inline void item_check(const void *item, size_t bytes, int64_t key)
{
	const word_pair words = { key, key };
	word_pair wrong = { 0, 0 };

	for (const word_pair *at = (const word_pair *)item; bytes; bytes -= ITEM_BYTES, at += 4)
		wrong |= (at[0] ^ words) | (at[1] ^ words) | (at[2] ^ words) | (at[3] ^ words);
	require(!(wrong[0] | wrong[1]), "an item arrived damaged, or under the wrong key");
}

/* These two are for a stream of @nr small items at a time, from *@key on. False at its end. */
static inline bool items_make(void *items, size_t nr, int64_t *key)
{
	bool more = meter_running();

	for (size_t i = 0; i < nr; i++)
		item_write((char *)items + i * ITEM_BYTES, ITEM_BYTES, more ? (*key)++ : END_KEY);
	return more;
}

static inline bool items_take(const void *items, size_t nr, struct meter *meter)
{
	if ((*(const word_pair *)items)[0] == END_KEY)
		return false;
	for (size_t i = 0; i < nr; i++)
		item_check((const char *)items + i * ITEM_BYTES, ITEM_BYTES,
			   meter->items + (int64_t)i);
	meter_add(meter, (int64_t)nr);
	return true;
}

/* Between two polls of a peer that never sleeps. */
static inline void relax(void)
{
#ifdef __x86_64__
	__builtin_ia32_pause();
#endif
}
