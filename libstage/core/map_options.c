#include "core/map_options.h"

#include <inttypes.h>
#include <string.h>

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
	{
		{ "ttl", "drop a key this long after its first field (never)", STAGE_OPTION_TIME },
		IN_TRAILER(ttl, STAGE_OPT_TTL, STAGE_FEAT_PIPELINES),
		.fastpath = true,
	},
	{
		{ "join_timeout", "stop waiting for a key's other fields (never)",
		  STAGE_OPTION_TIME },
		IN_TRAILER(join_timeout, STAGE_OPT_JOIN_TIMEOUT, STAGE_FEAT_PIPELINES),
		.fastpath = true,
	},
	{
		{ "lease_timeout", "void a lease after this long (never)", STAGE_OPTION_TIME },
		IN_TRAILER(lease_timeout, STAGE_OPT_LEASE_TIMEOUT, STAGE_FEAT_PIPELINES),
		.fastpath = true,
	},
	{
		{ "max_deliveries", "set a key aside after so many leases (never)",
		  STAGE_OPTION_COUNT },
		IN_TRAILER(max_deliveries, STAGE_OPT_MAX_DELIVERIES, STAGE_FEAT_PIPELINES),
		.fastpath = true,
	},
	{
		{ "overflow", "what a put into a full map does (wait)", STAGE_OPTION_CHOICE,
		  (const char *const[]){ "wait", "drop_oldest", NULL } },
		IN_TRAILER(overflow, STAGE_OPT_OVERFLOW, STAGE_FEAT_PIPELINES),
		.fastpath = true,
	},
	{
		{ "groups", "readers that are each offered every key (none)", STAGE_OPTION_GROUPS },
		IN_TRAILER(nr_groups, STAGE_OPT_GROUPS, STAGE_FEAT_PIPELINES),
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

static uint64_t max_value(const struct map_option *option)
{
	uint64_t last = 0;

	switch (option->info.kind) {
	case STAGE_OPTION_FLAG:
		return 1;
	case STAGE_OPTION_CHOICE:
		while (option->info.choices[last + 1])
			last++;
		return last;
	case STAGE_OPTION_GROUPS:
		return STAGE_MAX_GROUPS;
	default:
		return low_bits(option->in_desc.size * 8);
	}
}

static int check_range(const struct map_option *option, uint64_t value)
{
	if (value > max_value(option))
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
	if (option->info.kind == STAGE_OPTION_GROUPS)
		return value ? fail(-EINVAL, "groups are not a number: list them") : 0;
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

static struct number_record *next_record(const struct number_record *record)
{
	return (void *)((char *)record + sizeof(record->head) + record->head.len);
}

/* Type 0 finds the end of the trailer. */
static struct number_record *find_record(const struct description *desc, uint32_t type)
{
	struct number_record *record = trailer_of(desc);

	while (record->head.type && record->head.type != type)
		record = next_record(record);
	return record->head.type == type ? record : NULL;
}

static struct stage_group *groups_in(const struct number_record *record)
{
	return (void *)((char *)record + sizeof(record->head));
}

static uint64_t record_value(const struct number_record *record)
{
	if (record->head.type == STAGE_OPT_GROUPS)
		return record->head.len / sizeof(struct stage_group);
	return record->value;
}

static uint32_t value_len(const struct map_option *option, uint64_t value)
{
	return option->type == STAGE_OPT_GROUPS ? value * sizeof(struct stage_group) :
						  sizeof(value);
}

size_t options_size(const struct stage_map_desc *config)
{
	size_t size = 0;

	for_each_map_option(option) {
		uint64_t value = config_value(config, option);

		if (option->type && value)
			size += sizeof(struct stage_option_record) + value_len(option, value);
	}
	return size;
}

static void encode_groups(struct stage_group *groups, const struct stage_map_desc *config)
{
	for (uint64_t i = 0; i < config->nr_groups; i++) {
		const struct stage_group *given = &config->groups[i];

		groups[i] = (struct stage_group){ .fields = given->fields };
		memcpy(groups[i].name, given->name, strnlen(given->name, sizeof(given->name)));
	}
}

void options_encode(struct description *desc, const struct stage_map_desc *config)
{
	struct number_record *record = trailer_of(desc);

	/* All of them, so that the server refuses those that are no option's. */
	desc->map.flags = config->flags;
	for_each_map_option(option) {
		uint64_t value = config_value(config, option);

		if (!option->type) {
			store(&desc->map, option->in_record, option->flag, value);
		} else if (value) {
			*record =
				(struct number_record){ { option->type, value_len(option, value) },
							value };
			if (option->type == STAGE_OPT_GROUPS)
				encode_groups(groups_in(record), config);
			record = next_record(record);
		}
	}
}

/* Also fills in the fields of those that need all. */
static int check_groups(struct stage_group *groups, uint64_t nr, uint32_t nr_fields)
{
	for (struct stage_group *group = groups; group < groups + nr; group++) {
		if (!group->name[0] || !text_is_padded(group->name, sizeof(group->name)))
			return fail(-EINVAL, "a group needs a name of 1 to %d bytes",
				    STAGE_MAX_GROUP_NAME);
		if (group->fields & ~low_bits(nr_fields))
			return fail(-EINVAL,
				    "group \"%s\" needs field %d, but the map has %u fields",
				    group->name, 63 - __builtin_clzll(group->fields), nr_fields);
		if (group_find(groups, group - groups, group->name) >= 0)
			return fail(-EINVAL, "two groups are named \"%s\"", group->name);
		group->fields = group->fields ?: low_bits(nr_fields);
	}
	return 0;
}

/* @left counts the bytes from @record to the end of the trailer. */
static int check_record(struct description *desc, const struct number_record *record, size_t left)
{
	const struct map_option *option = map_options;
	uint64_t value;
	int ret;

	if (left < sizeof(record->head))
		return fail(-EINVAL, "the last record of the map's options is malformed");
	while (option->info.name && (!option->type || option->type != record->head.type))
		option++;
	if (!option->info.name)
		return fail(-EINVAL, "%u is not an option of a map", record->head.type);
	value = left < sizeof(*record) ? 0 : record_value(record);
	if (!value || record->head.len != value_len(option, value) ||
	    record->head.len > left - sizeof(record->head))
		return fail(-EINVAL, "the record of option %s is malformed", option->info.name);
	if (find_record(desc, option->type) != record)
		return fail(-EINVAL, "option %s is given twice", option->info.name);
	ret = check_range(option, value);
	if (ret || option->type != STAGE_OPT_GROUPS)
		return ret;
	return check_groups(groups_in(record), value, desc->map.nr_fields);
}

static int check_combination(const struct stage_map_desc *config)
{
	if (config->overflow && !config->capacity && !config->memory_limit)
		return fail(
			-EINVAL,
			"overflow needs a capacity or a memory_limit: without one the map is never full");
	if (config->join_timeout && config->nr_fields == 1)
		return fail(-EINVAL,
			    "join_timeout needs several fields: a key of one is never incomplete");
	if (config->ttl && config->join_timeout >= config->ttl)
		return fail(
			-EINVAL,
			"join_timeout must be shorter than ttl, which would drop the key first");
	return 0;
}

int options_check(struct description *desc, size_t len)
{
	const char *end = (const char *)desc + len;
	uint32_t unknown = desc->map.flags;
	struct stage_map_desc config;

	for_each_map_option(option)
		unknown &= ~option->flag;
	if (unknown)
		return fail(-EINVAL, "%#x are not flags of a map", unknown);
	for (const struct number_record *record = trailer_of(desc); (const char *)record < end;
	     record = next_record(record)) {
		int ret = check_record(desc, record, end - (const char *)record);

		if (ret)
			return ret;
	}
	config = options_decode(desc);
	return check_combination(&config);
}

uint64_t option_value(const struct description *desc, const struct map_option *option)
{
	const struct number_record *record;

	if (!option->type)
		return load(&desc->map, option->in_record, option->flag);
	record = find_record(desc, option->type);
	return record ? record_value(record) : 0;
}

size_t description_len(const struct description *desc)
{
	return (const char *)find_record(desc, 0) - (const char *)desc;
}

int group_find(const struct stage_group *groups, uint64_t nr, const char *name)
{
	for (uint64_t i = 0; i < nr; i++)
		if (strcmp(groups[i].name, name) == 0)
			return (int)i;
	return -1;
}

struct stage_map_desc options_decode(const struct description *desc)
{
	struct stage_map_desc config = { sizeof(config), .nr_fields = desc->map.nr_fields };

	for_each_map_option(option) {
		uint64_t value = option_value(desc, option);

		if (value)
			store(&config, option->in_desc, option->flag, value);
	}
	if (config.nr_groups)
		config.groups = groups_in(find_record(desc, STAGE_OPT_GROUPS));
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
