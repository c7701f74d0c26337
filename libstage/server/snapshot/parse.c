#include "server/snapshot/parse.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "core/map_options.h"
#include "core/record.h"

/* More than the header, the index and the blobs of any file, and far from overflowing. */
#define MAX_PART BIT(60)

struct parser {
	struct parsed_index *parsed;
	const char *at, *end;
	/* Of the map that is being parsed. */
	const struct parsed_map *map;
	struct stage_map_desc config;
};

int parse_header(const struct file_header *header, uint64_t file_size)
{
	uint64_t size = sizeof(*header) + header->index_size + header->blobs_size;

	if (!file_size)
		return fail(-EBADMSG, "the file is empty");
	if (memcmp(header->magic, SNAPSHOT_MAGIC, min_u64(file_size, sizeof(header->magic))) != 0)
		return fail(-EBADMSG, "the file is not a libstage snapshot");
	if (file_size < sizeof(*header))
		return fail(-EBADMSG, "the file is cut off within its header");
	if (header->crc != header_crc(*header))
		return fail_damaged("its header does not match its checksum");
	if (header->version != SNAPSHOT_VERSION)
		return fail(-EPROTONOSUPPORT,
			    "the file has format version %u, and this libstage reads up to %d",
			    header->version, SNAPSHOT_VERSION);
	if (header->index_size > MAX_PART || header->blobs_size > MAX_PART ||
	    header->index_size % INDEX_ALIGN || header->nr_maps > STAGE_MAX_MAPS ||
	    header->nr_blobs > header->index_size / sizeof(struct file_blob) ||
	    !all_zero(header->resv, sizeof(header->resv)))
		return fail_damaged("its header is malformed");
	if (file_size != size)
		return fail(-EBADMSG, "the file is %s: it has %" PRIu64 " bytes, not %" PRIu64,
			    file_size < size ? "cut off" : "damaged", file_size, size);
	return 0;
}

/* NULL past the end. */
static const void *take(struct parser *parser, uint64_t size)
{
	const char *at = parser->at;

	size = align_up(size, INDEX_ALIGN);
	if (size > (uint64_t)(parser->end - at))
		return NULL;
	parser->at += size;
	return at;
}

static bool lies_in_blob(const struct parser *parser, const struct stage_tensor_record *tensor)
{
	const struct parsed_index *parsed = parser->parsed;
	const struct file_blob *blob;

	if (tensor->ref > parsed->nr_blobs)
		return false;
	blob = &parsed->blobs[tensor->ref - 1];
	if (tensor->nbytes > blob->size || tensor->offset < blob->lead ||
	    tensor->offset - blob->lead > blob->size - tensor->nbytes ||
	    tensor->offset % dtype_infos[tensor->dtype].align)
		return false;
	/* A blob's map is no later than the first that uses it. */
	return !blob->map || (tensor->dtype != STAGE_STRING && parsed->maps[blob->map - 1].desc &&
			      strcmp(parsed->maps[blob->map - 1].desc->map.device,
				     parser->map->desc->map.device) == 0);
}

static int parse_tensor(struct parser *parser, unsigned int field)
{
	const struct stage_tensor_record *tensor = (const void *)parser->at;
	size_t size = record_measure(tensor, parser->end - parser->at, STAGE_MAX_INLINE);
	int ret;

	if (!size || !record_suits_put(tensor, field))
		return fail(-EINVAL, "a tensor's record is malformed");
	parser->at += size;
	ret = record_check(tensor);
	if (!ret)
		ret = field_check_tensor(&parser->map->desc->fields[field], tensor->dtype,
					 record_shape(tensor), tensor->ndim);
	if (!ret && tensor->ref && !lies_in_blob(parser, tensor))
		ret = fail(-EINVAL, "a tensor does not lie within its blob");
	return ret;
}

static uint64_t group_fields(const struct stage_map_desc *config, unsigned int index)
{
	return config->groups[index].fields ?: low_bits(config->nr_fields);
}

/* Whether the engine could have left the key's offers like this. */
static bool offers_are_sound(const struct stage_map_desc *config, const struct file_key *key)
{
	uint64_t held = key->fields | key->missing;
	bool untaken = false;

	if (key->missing && held != low_bits(config->nr_fields))
		return false;
	for (unsigned int i = 0; i < key->nr_places; i++) {
		uint32_t state = key_places(key)[i].state;

		if (state < PLACE_WAITING || state > PLACE_TAKEN ||
		    (state != PLACE_WAITING && group_fields(config, i) & ~held))
			return false;
		untaken |= state != PLACE_TAKEN;
	}
	return untaken;
}

static bool key_is_sound(const struct parser *parser, const struct file_key *key)
{
	const struct stage_map_desc *config = &parser->config;
	bool dead = key->flags & FILE_KEY_DEAD, displaced = key->flags & FILE_KEY_DISPLACED;
	bool may_miss = config->join_timeout || config->max_deliveries || config->nr_groups;
	uint64_t held = key->fields | key->missing, all = low_bits(config->nr_fields);
	uint64_t nr_groups = dead ? 0 : config->nr_groups;
	uint32_t state;

	if (key->flags & ~(FILE_KEY_DEAD | FILE_KEY_DISPLACED) || key->resv ||
	    (dead && !config->max_deliveries) || !held || held & ~all ||
	    key->fields & key->missing || (key->missing && !may_miss) ||
	    key->nr_places != (nr_groups && !displaced ? nr_groups : 1) || key->group > nr_groups ||
	    !key->group != !(displaced && nr_groups))
		return false;
	state = key_places(key)->state;
	if (displaced)
		return state == PLACE_READY &&
		       (!key->group || held == group_fields(config, key->group - 1));
	if (key->key < parser->map->head->floor[dead])
		return false;
	if (nr_groups)
		return offers_are_sound(config, key);
	return state == PLACE_READY ||
	       (state == PLACE_WAITING && !dead && (!key->missing || held == all));
}

static int parse_key(struct parser *parser, const struct file_key **keyp)
{
	const struct file_key *key = take(parser, sizeof(*key));
	int ret = 0;

	if (!key || !take(parser, key->nr_places * sizeof(struct file_place)) ||
	    !key_is_sound(parser, key))
		return fail(-EINVAL, "a key's record is malformed");
	for_each_bit(field, key->fields)
		if (!ret)
			ret = parse_tensor(parser, field);
	*keyp = key;
	return ret;
}

static int parse_description(struct parser *parser, struct parsed_map *map)
{
	uint32_t size = map->head->desc_size;
	const void *bytes = take(parser, size);
	int ret;

	if (!bytes || size < description_size(1) || size > MAX_DESCRIPTION)
		return fail(-EINVAL, "a description is malformed");
	map->desc = calloc(1, size + DESCRIPTION_END);
	if (!map->desc)
		return fail_nomem();
	memcpy(map->desc, bytes, size);
	ret = description_check(map->desc, size);
	if (!ret && (!map->desc->map.nr_fields || map->desc->map.ordinal_tag))
		ret = fail(-EINVAL, "a description is malformed");
	return ret;
}

static int parse_map(struct parser *parser, struct parsed_map *map)
{
	const struct file_map *head = take(parser, sizeof(*head));
	int ret;

	if (!head)
		return fail(-EINVAL, "a map is missing");
	map->head = head;
	ret = parse_description(parser, map);
	if (ret)
		return ret;
	parser->map = map;
	parser->config = options_decode(map->desc);
	map->message = take(parser, head->message_size);
	if (!map->message || head->message_size > STAGE_MAX_MESSAGE ||
	    head->flags & ~FILE_MAP_ABORTED || head->finished_writers > parser->config.writers ||
	    head->nr_keys > (parser->end - parser->at) / sizeof(struct file_key))
		return fail(-EINVAL, "a map's record is malformed");
	map->keys = reallocarray(NULL, head->nr_keys + 1, sizeof(const struct file_key *));
	if (!map->keys)
		return fail_nomem();
	for (uint64_t i = 0; !ret && i < head->nr_keys; i++)
		ret = parse_key(parser, &map->keys[i]);
	parser->parsed->nr_keys += head->nr_keys;
	return ret;
}

static int parse_blobs(const struct parsed_index *parsed, uint64_t left)
{
	for (uint32_t i = 0; i < parsed->nr_blobs; i++) {
		const struct file_blob *blob = &parsed->blobs[i];

		if (blob->size > left || blob->lead >= BLOB_ALIGN ||
		    blob->size + blob->lead > STAGE_MAX_POOL || blob->map > parsed->nr_maps)
			return fail(-EINVAL, "a blob's record is malformed");
		left -= blob->size;
	}
	return left ? fail(-EINVAL, "it has bytes that belong to no blob") : 0;
}

int parse_index(struct parsed_index *parsed, const struct file_header *header, const char *bytes)
{
	const char *table =
		bytes + header->index_size - header->nr_blobs * sizeof(struct file_blob);
	struct parser parser = { parsed, bytes, table };
	int ret;

	*parsed = (struct parsed_index){ calloc(header->nr_maps + 1, sizeof(*parsed->maps)) };
	if (!parsed->maps)
		return fail_nomem();
	parsed->nr_maps = header->nr_maps;
	parsed->nr_blobs = header->nr_blobs;
	parsed->blobs = (const void *)table;
	ret = parse_blobs(parsed, header->blobs_size);
	for (uint32_t i = 0; !ret && i < parsed->nr_maps; i++)
		ret = parse_map(&parser, &parsed->maps[i]);
	if (!ret && parser.at != parser.end)
		ret = fail(-EINVAL, "its index has bytes that belong to no map");
	return ret && ret != -ENOMEM ? fail_damaged("%s", stage_last_error()) : ret;
}

void parsed_free(struct parsed_index *parsed)
{
	for (uint32_t i = 0; i < parsed->nr_maps; i++) {
		free(parsed->maps[i].desc);
		free(parsed->maps[i].keys);
	}
	free(parsed->maps);
}
