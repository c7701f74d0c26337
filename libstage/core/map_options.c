#include "core/map_options.h"

#include <inttypes.h>

#include "core/error.h"

#define MEMBER(tag, name) offsetof(struct tag, name), sizeof(((struct tag *)0)->name)

/* An option of 0.1.0, which has a member in the map's record. */
#define IN_RECORD(name) \
	.in_desc = { MEMBER(stage_map_desc, name) }, .in_record = { MEMBER(stage_map_record, name) }
/* Any later one, which has a record in the trailer. */
#define IN_TRAILER(name, number, bit) \
	.in_desc = { MEMBER(stage_map_desc, name) }, .type = (number), .feature = (bit)

const struct map_option map_options[] = {
	{
		{ "ordered", "popitem takes the smallest key, not the oldest", STAGE_OPTION_FLAG },
		IN_RECORD(flags),
		.flag = STAGE_MAP_ORDERED,
		.fastpath = true,
		.if_unset = "unordered",
	},
	{
		{ "capacity", "most complete keys (no bound)", STAGE_OPTION_COUNT },
		IN_RECORD(capacity),
		.fastpath = true,
	},
	{
		{ "memory_limit", "most bytes of payload (no bound)", STAGE_OPTION_SIZE },
		IN_RECORD(memory_limit),
		.fastpath = true,
	},
	{
		{ "writers", "how many finishes end the stream (1)", STAGE_OPTION_COUNT },
		IN_RECORD(writers),
		.fastpath = true,
	},
	{
		{ "soft_placement", "settle for another device", STAGE_OPTION_FLAG },
		IN_RECORD(flags),
		.flag = STAGE_MAP_SOFT_PLACEMENT,
		.fastpath = true,
	},
#ifdef TEST_MAP_OPTIONS
	TEST_MAP_OPTIONS,
#endif
	{},
};

static uint64_t load(const void *base, struct member member, uint32_t flag)
{
	const void *at = (const char *)base + member.offset;
	uint64_t value = member.size == 8 ? *(const uint64_t *)at : *(const uint32_t *)at;

	return flag ? !!(value & flag) : value;
}

static void store(void *base, struct member member, uint32_t flag, uint64_t value)
{
	void *at = (char *)base + member.offset;

	if (flag)
		*(uint32_t *)at = (*(uint32_t *)at & ~flag) | (value ? flag : 0);
	else if (member.size == 8)
		*(uint64_t *)at = value;
	else
		*(uint32_t *)at = value;
}

static uint64_t config_value(const struct stage_map_desc *config, const struct map_option *option)
{
	return load(config, option->in_desc, option->flag);
}

static int check_range(const struct map_option *option, uint64_t value)
{
	if (value > low_bits(option->info.kind == STAGE_OPTION_FLAG ? 1 : option->in_desc.size * 8))
		return fail(-EINVAL, "%s is out of range: %" PRIu64, option->info.name, value);
	return 0;
}

const struct stage_map_option *stage_map_option_at(unsigned int index)
{
	return index < ARRAY_SIZE(map_options) - 1 ? &map_options[index].info : NULL;
}

/* NULL unless @desc has the option: its program may have been built before that was added. */
static const struct map_option *option_in(const struct stage_map_desc *desc, unsigned int index)
{
	const struct map_option *option =
		desc && stage_map_option_at(index) ? &map_options[index] : NULL;

	return option && option->in_desc.offset + option->in_desc.size <= desc->size ? option :
										       NULL;
}

uint64_t stage_map_option_get(const struct stage_map_desc *desc, unsigned int index)
{
	const struct map_option *option = option_in(desc, index);

	return option ? config_value(desc, option) : 0;
}

int stage_map_option_set(struct stage_map_desc *desc, unsigned int index, uint64_t value)
{
	const struct map_option *option = option_in(desc, index);
	int ret;

	if (!option)
		return value ? fail(-EINVAL, "the description has no option %u", index) : 0;
	ret = check_range(option, value);
	if (!ret)
		store(desc, option->in_desc, option->flag, value);
	return ret;
}

uint32_t map_options_features(void)
{
	uint32_t features = STAGE_FEAT_MAP_OPTIONS;

	for_each_map_option(option)
		features |= option->feature;
	return features;
}

static struct number_record *trailer_of(const struct description *desc)
{
	return (void *)&desc->fields[desc->map.nr_fields];
}

size_t options_size(const struct stage_map_desc *config)
{
	size_t size = 0;

	for_each_map_option(option)
		if (option->type && config_value(config, option))
			size += sizeof(struct number_record);
	return size;
}

void options_encode(struct description *desc, const struct stage_map_desc *config)
{
	struct number_record *record = trailer_of(desc);

	/* All of them, so that the server refuses those that are no option's. */
	desc->map.flags = config->flags;
	for_each_map_option(option) {
		uint64_t value = config_value(config, option);

		if (!option->type)
			store(&desc->map, option->in_record, option->flag, value);
		else if (value)
			*record++ =
				(struct number_record){ { option->type, sizeof(value) }, value };
	}
}

/* @left counts the bytes from @record to the end of the trailer. */
static int check_record(const struct description *desc, const struct number_record *record,
			size_t left)
{
	const struct map_option *option = map_options;

	if (left < sizeof(record->head))
		return fail(-EINVAL, "the last record of the map's options is malformed");
	while (option->info.name && (!option->type || option->type != record->head.type))
		option++;
	if (!option->info.name)
		return fail(-EINVAL, "%u is not an option of a map", record->head.type);
	if (left < sizeof(*record) || record->head.len != sizeof(record->value) || !record->value)
		return fail(-EINVAL, "the record of option %s is malformed", option->info.name);
	for (const struct number_record *other = trailer_of(desc); other < record; other++)
		if (other->head.type == option->type)
			return fail(-EINVAL, "option %s is given twice", option->info.name);
	return check_range(option, record->value);
}

int options_check(const struct description *desc, size_t len)
{
	const struct number_record *record = trailer_of(desc);
	size_t left = len - description_size(desc->map.nr_fields);
	uint32_t unknown = desc->map.flags;

	for_each_map_option(option)
		unknown &= ~option->flag;
	if (unknown)
		return fail(-EINVAL, "%#x are not flags of a map", unknown);
	for (; left; left -= sizeof(*record), record++) {
		int ret = check_record(desc, record, left);

		if (ret)
			return ret;
	}
	return 0;
}

uint64_t option_value(const struct description *desc, const struct map_option *option)
{
	if (!option->type)
		return load(&desc->map, option->in_record, option->flag);
	for (const struct number_record *record = trailer_of(desc); record->head.type; record++)
		if (record->head.type == option->type)
			return record->value;
	return 0;
}

size_t description_len(const struct description *desc)
{
	const struct number_record *record = trailer_of(desc);

	while (record->head.type)
		record++;
	return (const char *)record - (const char *)desc;
}

struct stage_map_desc options_decode(const struct description *desc)
{
	struct stage_map_desc config = { sizeof(config), .nr_fields = desc->map.nr_fields };

	for_each_map_option(option) {
		uint64_t value = option_value(desc, option);

		if (value)
			store(&config, option->in_desc, option->flag, value);
	}
	return config;
}

bool description_allows_fastpath(const struct description *desc)
{
	for_each_map_option(option)
		if (!option->fastpath && option_value(desc, option))
			return false;
	return true;
}

int options_check_peer(const struct stage_map_desc *config, const char *map_name, uint32_t features,
		       const char *peer)
{
	for_each_map_option(option)
		if (option->feature & ~features && config_value(config, option))
			return fail(-EOPNOTSUPP,
				    "map \"%s\" has the option %s, which the %s is too old to know",
				    map_name, option->info.name, peer);
	return 0;
}
