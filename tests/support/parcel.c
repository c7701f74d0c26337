#include "support/parcel.h"

#include <stdlib.h>

#define MAX_WORDS_LOG2 17

struct stage_map *parcels_open(TH_CASE, struct stage_ctx *ctx)
{
	return NUMBERS(ctx, "parcels", .nr_fields = 2, .capacity = 16);
}

static int64_t words_of(uint64_t key)
{
	uint64_t bits = next_random(&key) % (MAX_WORDS_LOG2 + 1);

	return next_random(&key) % (UINT64_C(1) << bits);
}

static int64_t checksum(uint64_t key, const uint64_t *words, int64_t nr)
{
	for (int64_t i = 0; i < nr; i++)
		key = key * 31 + words[i];
	return key;
}

int parcel_put(struct stage_ctx *ctx, struct stage_map *map, int64_t key)
{
	int64_t nr = words_of(key), sum;
	struct stage_tensor tensors[] = { { .data = &sum, .dtype = STAGE_INT64 },
					  { STAGE_SHAPE(nr), .dtype = STAGE_INT64 } };
	struct stage_buf *buf = NULL;
	uint64_t *words, state = key;
	int ret = key % 2 ? stage_buf_alloc(ctx, nr * 8, OPTS(.flags = STAGE_WAIT), &buf) : 0;

	if (ret)
		return ret;
	words = buf ? stage_buf_data(buf) : malloc(nr * 8 + 1);
	if (!words)
		return -ENOMEM;
	for (int64_t i = 0; i < nr; i++)
		words[i] = next_random(&state);
	sum = checksum(key, words, nr);
	tensors[1].data = words;
	tensors[1].buf = buf;
	ret = stage_put(map, key, tensors, 2, OPTS(.flags = STAGE_WAIT));
	if (!buf)
		free(words);
	stage_buf_release(buf);
	return ret;
}

void parcel_check(TH_CASE, const struct stage_tuple *tuple)
{
	int64_t nr = words_of(tuple->key);

	ASSERT_EQ(2, tuple->nr_tensors);
	ASSERT_EQ(nr * 8, tuple->tensors[1].nbytes);
	ASSERT_EQ(number_at(tuple, 0), checksum(tuple->key, tuple->tensors[1].data, nr));
}

void parcels_pass(TH_CASE, struct stage_ctx *ctx, unsigned int nr)
{
	struct stage_map *map = parcels_open(_metadata, ctx);
	struct stage_tuple *tuple;

	for (int64_t key = (int64_t)gettid() << 32; nr--; key++) {
		ASSERT_OK(parcel_put(ctx, map, key));
		ASSERT_OK(stage_pop(map, key, NULL, &tuple));
		parcel_check(_metadata, tuple);
		stage_tuple_release(tuple);
	}
	stage_map_close(map);
}

struct stage_buf *painted_buf(TH_CASE, struct stage_ctx *ctx, size_t size, int byte)
{
	struct stage_buf *buf = NULL;

	ASSERT_OK(stage_buf_alloc(ctx, size, NULL, &buf));
	memset(stage_buf_data(buf), byte, size);
	return buf;
}

bool is_painted(const void *data, size_t size, int byte)
{
	const unsigned char *bytes = data;

	return bytes[0] == byte && memcmp(bytes, bytes + 1, size - 1) == 0;
}
