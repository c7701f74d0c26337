/* Opening, naming and removing maps, and the tensors that their fields accept. */
#include <pthread.h>

#include "map/staging.h"

RIG_FIXTURE(maps);

#define CTX	  self->rig.ctx
#define DESC(...) STAGE_OPTS(stage_map_desc, .nr_fields = 1, __VA_ARGS__)
#define OF(...)                         \
	.fields = &(struct stage_field) \
	{                               \
		__VA_ARGS__             \
	}
#define PLAIN OF(.dtype = STAGE_INT64)

TEST_F(maps, each_difference_is_refused_with_both_shown)
{
	const struct stage_field two[] = { { .dtype = STAGE_INT64 }, { .dtype = STAGE_BOOL } };
	const struct {
		const struct stage_map_desc *desc;
		const char *live, *given;
	} cases[] = {
		{ DESC(OF(.dtype = STAGE_INT32)), "{int64}", "{int32}" },
		{ DESC(OF("label", .dtype = STAGE_INT64)), "{int64}", "{label: int64}" },
		{ DESC(OF(STAGE_SHAPE(2, 3), .dtype = STAGE_INT64)), "{int64}", "{int64[2, 3]}" },
		{ DESC(OF(STAGE_SCALAR, .dtype = STAGE_INT64)), "{int64}", "{int64[]}" },
		{ STAGE_OPTS(stage_map_desc, two, 2), "{int64}", "{int64, bool}" },
		{ DESC(PLAIN, .flags = STAGE_MAP_ORDERED), " unordered", " ordered" },
		{ DESC(PLAIN, .capacity = 5), "capacity 0", "capacity 5" },
		{ DESC(PLAIN, .memory_limit = 6), "memory limit 0", "memory limit 6" },
		{ DESC(PLAIN, .writers = 7), "writers 1", "writers 7" },
	};
	struct stage_map *map = MAP(), *other;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		const char *live, *given;

		ASSERT_EQ(-EINVAL, stage_map_open(CTX, "m", cases[i].desc, NULL, &other));
		live = strstr(stage_last_error(), cases[i].live);
		given = live ? strstr(live, "asked for") : NULL;
		EXPECT_TRUE(given && strstr(given, cases[i].given))
		TH_LOG("%s", stage_last_error());
	}
	EXPECT_EQ(1, STATS().handles);
}

TEST_F(maps, same_description_in_other_words_finds_the_map)
{
	struct stage_map *map = MAP(), *other;
	const struct stage_map_desc *same[] = { NULL,
						stage_map_describe(map),
						DESC(PLAIN, .writers = 1),
						DESC(PLAIN, .device = "cpu"),
						DESC(PLAIN, .device = "/device:CPU:0"),
						DESC(PLAIN, .flags = STAGE_MAP_SOFT_PLACEMENT) };

	for (size_t i = 0; i < ARRAY_SIZE(same); i++) {
		ASSERT_OK(stage_map_open(CTX, "m", same[i], NULL, &other));
		PUT(1, NUMBER(i));
		EXPECT_EQ(i, number_pop(_metadata, other, 1, NOWAIT));
	}
}

TEST_F(maps, soft_placement_lands_on_the_cpu_and_says_so)
{
	struct stage_map *map;

	EXPECT_ERROR(-ENODEV, "device:CPU:0",
		     stage_map_open(CTX, "m", DESC(PLAIN, .device = "/device:TPU:3"), NULL, &map));
	EXPECT_EQ(-EINVAL, stage_map_open(CTX, "m", DESC(PLAIN, .device = "/cpu:x"), NULL, &map));
	map = MAP(.device = "/device:TPU:3", .flags = STAGE_MAP_SOFT_PLACEMENT);
	EXPECT_STREQ("/job:localhost/replica:0/task:0/device:CPU:0",
		     stage_map_describe(map)->device);
}

TEST_F(maps, bad_names_and_descriptions_create_nothing)
{
	static const char *const names[] = { "", "/", "/a", "a/", "a/b/c" };
	struct stage_field many[STAGE_MAX_FIELDS + 1] = { { "x", .dtype = STAGE_BOOL },
							  { "x", .dtype = STAGE_BOOL } };
	char name[STAGE_MAX_NAME + 2] = "";
	struct stage_map *map;

	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		EXPECT_EQ(-EINVAL, stage_map_open(CTX, names[i], DESC(PLAIN), NULL, &map));
	memset(name, 'n', STAGE_MAX_NAME + 1);
	EXPECT_ERROR(-E2BIG, "STAGE_MAX_NAME", stage_map_open(CTX, name, DESC(PLAIN), NULL, &map));
	EXPECT_ERROR(-EINVAL, "at least one field",
		     stage_map_open(CTX, "m", STAGE_OPTS(stage_map_desc, many, 0), NULL, &map));
	EXPECT_ERROR(-EINVAL, "both named \"x\"",
		     stage_map_open(CTX, "m", STAGE_OPTS(stage_map_desc, many, 2), NULL, &map));
	EXPECT_ERROR(-E2BIG, "STAGE_MAX_FIELDS",
		     stage_map_open(CTX, "m", STAGE_OPTS(stage_map_desc, many, 65), NULL, &map));
	EXPECT_ERROR(-EINVAL, "not a dtype",
		     stage_map_open(CTX, "m", DESC(OF(.dtype = 99)), NULL, &map));
	EXPECT_ERROR(-EINVAL, "negative",
		     stage_map_open(CTX, "m", DESC(OF(STAGE_SHAPE(-2), .dtype = STAGE_BOOL)), NULL,
				    &map));
	EXPECT_EQ(0, server_stats(_metadata, CTX).maps);
	ASSERT_OK(stage_map_open(CTX, name + 1, DESC(PLAIN), NULL, &map));
}

TEST_F(maps, container_takes_only_its_own_maps)
{
	static const char *const names[] = { "a/x", "a/y", "a", "ab/x", "x" };
	struct stage_map *maps[ARRAY_SIZE(names)];

	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		maps[i] = NUMBERS(CTX, names[i]);
	EXPECT_EQ(2, stage_container_remove(CTX, "a"));
	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		EXPECT_EQ(i < 2 ? -EIDRM : 0, stage_size(maps[i]));
	EXPECT_EQ(-ENOENT, stage_container_remove(CTX, "a"));
	EXPECT_EQ(-EINVAL, stage_container_remove(CTX, "ab/x"));
}

TEST_F(maps, map_outlives_its_handles_until_it_is_removed)
{
	struct stage_map *map = MAP(), *reborn;
	struct stage_ring *ring = RING();

	PUT(1, NUMBER(10));
	stage_map_close(map);
	map = MAP();
	EXPECT_EQ(1, stage_size(map));
	ASSERT_OK(stage_prep_pop(SQE(1), map, 2, NULL));
	PARKED();
	ASSERT_OK(stage_map_remove(CTX, "m"));
	EXPECT_CQE(ring, 1, -EIDRM);
	EXPECT_ERROR(-ENOENT, "there is no map \"m\"", stage_map_remove(CTX, "m"));
	EXPECT_EQ(-ENOENT, stage_map_open(CTX, "m", NULL, NULL, &reborn));
	reborn = MAP(.capacity = 3);
	EXPECT_ERROR(-EIDRM, "map \"m\" was removed", stage_put(map, 1, &NUMBER(0), 1, NULL));
	EXPECT_EQ(0, stage_size(reborn));
}

static void *wait_for_map(void *ctx)
{
	struct stage_map *map = NULL;

	stage_map_open(ctx, "m", NULL, OPTS(.flags = STAGE_WAIT), &map);
	return map;
}

static bool something_is_parked(struct stage_ctx *ctx)
{
	struct stage_ring_stats stats = { sizeof(stats) };

	for (uint64_t cursor = 0; stage_next_ring(ctx, &cursor, &stats) == 1;)
		if (stats.parked)
			return true;
	return false;
}

TEST_F(maps, open_can_wait_for_the_map)
{
	struct stage_map *map;
	pthread_t thread;
	void *found;

	EXPECT_ERROR(
		-ETIMEDOUT, "no map \"m\"",
		stage_map_open(CTX, "m", NULL,
			       OPTS(.flags = STAGE_WAIT, .deadline = stage_deadline(STAGE_MSEC)),
			       &map));
	ASSERT_EQ(0, pthread_create(&thread, NULL, wait_for_map, CTX));
	WAIT_UNTIL(something_is_parked(CTX));
	NUMBERS(CTX, "other");
	MAP(.capacity = 7);
	ASSERT_EQ(0, pthread_join(thread, &found));
	ASSERT_TRUE(found);
	EXPECT_EQ(7, stage_map_describe(found)->capacity);
}

/* Puts @tensor in a map of its own, and checks that it comes back the same. */
static struct stage_tuple *round_trip(TH_CASE, struct stage_ctx *ctx, struct stage_tensor tensor,
				      size_t nbytes)
{
	const struct stage_tensor *back;
	struct stage_tuple *tuple;
	struct stage_map *map;

	ASSERT_OK(stage_map_open(ctx, stage_dtype_name(tensor.dtype),
				 DESC(OF(.dtype = tensor.dtype)), NULL, &map));
	PUT(1, tensor);
	EXPECT_EQ(nbytes, STATS().bytes);
	ASSERT_OK(stage_pop(map, 1, NULL, &tuple));
	back = tuple->tensors;
	EXPECT_EQ(tensor.dtype, back->dtype);
	ASSERT_EQ(tensor.ndim, back->ndim);
	for (uint32_t dim = 0; dim < tensor.ndim; dim++)
		EXPECT_EQ(tensor.shape[dim], back->shape[dim]);
	ASSERT_EQ(nbytes, back->nbytes);
	if (tensor.data)
		EXPECT_EQ(0, memcmp(tensor.data, back->data, nbytes));
	return tuple;
}

#define ROUND_TRIP(nbytes, ...) \
	stage_tuple_release(    \
		round_trip(_metadata, CTX, (struct stage_tensor){ __VA_ARGS__ }, nbytes))

TEST_F(maps, every_dtype_comes_back_the_same)
{
	static const size_t sizes[STAGE_STRING] = { 0, 1, 1, 2,	 4, 8, 1, 2, 4, 8, 2, 2, 4,
						    8, 4, 8, 16, 1, 1, 1, 1, 1, 1, 1, 1 };
	_Alignas(16) uint8_t bytes[16 * 600];

	for (size_t i = 0; i < sizeof(bytes); i++)
		bytes[i] = i % 251;
	for (uint32_t dtype = STAGE_BOOL; dtype < STAGE_STRING; dtype++) {
		EXPECT_EQ(dtype, stage_dtype_parse(stage_dtype_name(dtype)));
		ROUND_TRIP(sizes[dtype], bytes, .dtype = dtype);
		ROUND_TRIP(sizes[dtype] * 600, bytes, STAGE_SHAPE(20, 30), .dtype = dtype);
		ROUND_TRIP(0, NULL, STAGE_SHAPE(3, 0, 1LL << 40), .dtype = dtype);
	}
}

TEST_F(maps, strings_keep_their_lengths_and_nuls)
{
	static const char long_one[2000] = "long";
	const struct stage_string strings[] = { { "a\0b", 3 },
						{ "", 0 },
						{ long_one, sizeof(long_one) } };
	uint64_t payload[300];

	for (int nr = 0; nr <= 3; nr++) {
		size_t size = stage_strings_pack(strings, nr, payload, sizeof(payload));
		struct stage_tensor tensor = { payload, STAGE_SHAPE(nr), .nbytes = size,
					       .dtype = STAGE_STRING };
		struct stage_tuple *tuple = round_trip(_metadata, CTX, tensor, size);
		struct stage_string string;

		for (int i = 0; i < nr; i++) {
			ASSERT_OK(stage_string_at(tuple->tensors, i, &string));
			ASSERT_EQ(strings[i].len, string.len);
			EXPECT_EQ(0, memcmp(strings[i].data, string.data, string.len));
		}
		EXPECT_EQ(-EINVAL, stage_string_at(tuple->tensors, nr, &string));
		stage_tuple_release(tuple);
	}
}

TEST_F(maps, damaged_strings_are_refused)
{
	uint64_t payload[] = { 0, 9, 8, 0 };
	struct stage_tensor tensor = { payload, STAGE_SHAPE(2), .nbytes = sizeof(payload),
				       .dtype = STAGE_STRING };
	struct stage_map *map;

	ASSERT_OK(stage_map_open(CTX, "m", DESC(OF(.dtype = STAGE_STRING)), NULL, &map));
	EXPECT_ERROR(-EINVAL, "ends before it starts", stage_put(map, 1, &tensor, 1, NULL));
	payload[2] = 9;
	EXPECT_ERROR(-EINVAL, "payload's end", stage_put(map, 1, &tensor, 1, NULL));
}

TEST_F(maps, shapes_match_with_wildcards)
{
	struct stage_map *map;

#define SHAPED(...) \
	&(struct stage_tensor){ rig_zeros, STAGE_SHAPE(__VA_ARGS__), .dtype = STAGE_INT64 }
	ASSERT_OK(stage_map_open(
		CTX, "m", DESC(OF("rows", STAGE_SHAPE(STAGE_ANY_DIM, 3), .dtype = STAGE_INT64)),
		NULL, &map));
	EXPECT_EQ(0, stage_map_field(map, "rows"));
	EXPECT_ERROR(-EINVAL, "no field \"row\"", stage_map_field(map, "row"));
	EXPECT_EQ(0, stage_put(map, 1, SHAPED(0, 3), 1, NULL));
	EXPECT_EQ(0, stage_put(map, 2, SHAPED(100, 3), 1, NULL));
	EXPECT_ERROR(-EINVAL, "field 0 (rows) of map \"m\": its shape is",
		     stage_put(map, 3, SHAPED(3, 4), 1, NULL));
	EXPECT_ERROR(-EINVAL, "not [300, 4]", stage_put(map, 3, SHAPED(300, 4), 1, NULL));
	EXPECT_EQ(-EINVAL, stage_put(map, 3, SHAPED(3), 1, NULL));
	EXPECT_EQ(-EINVAL, stage_put(map, 3, SHAPED(1, 3, 1), 1, NULL));
	EXPECT_EQ(-EINVAL, stage_put(map, 3, SHAPED(STAGE_ANY_DIM, 3), 1, NULL));
	EXPECT_EQ(-E2BIG, stage_put(map, 3, SHAPED(INT64_MAX, 3), 1, NULL));
	EXPECT_EQ(2, stage_size(map));
}

TEST_F(maps, a_tensor_must_not_set_what_is_reserved)
{
	struct stage_tensor tensor = { rig_zeros, STAGE_SHAPE(1), .dtype = STAGE_INT64, .resv = 1 };
	struct stage_map *map = MAP(.nr_fields = 1);

	EXPECT_ERROR(-EINVAL, "reserved", stage_put(map, 1, &tensor, 1, NULL));
	tensor.resv = 0;
	EXPECT_EQ(0, stage_put(map, 1, &tensor, 1, NULL));
}

TEST_F(maps, largest_tuple_has_64_fields_of_32_dimensions)
{
	struct stage_map *map = MAP(.nr_fields = STAGE_MAX_FIELDS);
	int64_t shape[STAGE_MAX_DIMS + 1], numbers[STAGE_MAX_FIELDS][64] = { 0 };
	struct stage_tensor tensors[STAGE_MAX_FIELDS];
	struct stage_tuple *tuple;

	for (int dim = 0; dim <= STAGE_MAX_DIMS; dim++)
		shape[dim] = dim == STAGE_MAX_DIMS - 1 ? 64 : 1;
	for (int i = 0; i < STAGE_MAX_FIELDS; i++) {
		numbers[i][0] = i;
		tensors[i] = (struct stage_tensor){ numbers[i], .shape = shape,
						    .ndim = STAGE_MAX_DIMS, .dtype = STAGE_INT64 };
	}
	ASSERT_OK(stage_put(map, 1, tensors, STAGE_MAX_FIELDS, NULL));
	ASSERT_OK(stage_get(map, 1, NULL, &tuple));
	ASSERT_EQ(STAGE_MAX_FIELDS, tuple->nr_tensors);
	for (int i = 0; i < STAGE_MAX_FIELDS; i++) {
		EXPECT_EQ(i, number_at(tuple, i));
		EXPECT_EQ(64, tuple->tensors[i].shape[STAGE_MAX_DIMS - 1]);
		EXPECT_EQ(63 - i, number_pop(_metadata, map, 1, FIELD_NOW(63 - i)));
	}
	stage_tuple_release(tuple);
	EXPECT_EQ(0, stage_size(map));
	tensors[0].ndim++;
	EXPECT_ERROR(-E2BIG, "STAGE_MAX_DIMS", stage_put(map, 1, tensors, 1, FIELD(0)));
	EXPECT_ERROR(-EINVAL, "1 tensors were given for 64",
		     stage_put(map, 1, tensors + 1, 1, NULL));
	EXPECT_ERROR(-EINVAL, "empty", stage_pop(map, 1, OPTS(.fields = (int[]){ 0 }), &tuple));
}

TEST_HARNESS_MAIN
