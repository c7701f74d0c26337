/* Opening, closing and removing maps. */
#include "client/map.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/call.h"
#include "client/gpu/ordinal.h"
#include "client/ring/result.h"
#include "core/map_options.h"
#include "core/opts.h"

/* @dst has room for @limit bytes and a NUL. */
static int copy_text(char *dst, const char *text, size_t limit, const char *what,
		     const char *limit_name)
{
	size_t len = text ? strlen(text) : 0;

	if (len > limit)
		return fail(-E2BIG, "%s \"%.40s...\" is past the limit of %zu bytes (%s)", what,
			    text, limit, limit_name);
	if (len)
		memcpy(dst, text, len + 1);
	return 0;
}

#define COPY_TEXT(dst, text, limit, what) copy_text(dst, text, limit, what, #limit)

static int encode_field(struct stage_field_record *record, const struct stage_field *field,
			unsigned int index)
{
	if (field->ndim > STAGE_MAX_DIMS)
		return fail(-E2BIG,
			    "field %u: %u dimensions are past the limit of %d (STAGE_MAX_DIMS)",
			    index, field->ndim, STAGE_MAX_DIMS);
	if (!stage_dtype_name(field->dtype))
		return fail(-EINVAL, "field %u: %u is not a dtype", index, field->dtype);
	if (field->resv || (field->ndim && !field->shape))
		return fail(-EINVAL,
			    "field %u has dimensions but no shape, or sets what is reserved",
			    index);
	record->dtype = field->dtype;
	record->ndim = field->ndim;
	if (field->shape) {
		record->flags = STAGE_FIELD_SHAPED;
		memcpy(record->shape, field->shape, field->ndim * sizeof(*field->shape));
	}
	return COPY_TEXT(record->name, field->name, STAGE_MAX_FIELD_NAME, "field name");
}

static int encode_description(struct description *record, const char *name,
			      const struct stage_map_desc *desc, uint64_t ordinal_tag)
{
	int ret;

	memset(record, 0, description_size(desc->nr_fields));
	record->map.nr_fields = desc->nr_fields;
	record->map.ordinal_tag = ordinal_tag;
	options_encode(record, desc);
	ret = COPY_TEXT(record->map.name, name, STAGE_MAX_NAME, "map name") ?:
		      COPY_TEXT(record->map.device, desc->device, STAGE_MAX_DEVICE_NAME, "device");
	for (unsigned int i = 0; !ret && i < desc->nr_fields; i++)
		ret = encode_field(&record->fields[i], &desc->fields[i], i);
	return ret;
}

static int read_desc(struct stage_map_desc *desc, const struct stage_map_desc *given)
{
	int ret = opts_copy(desc, sizeof(*desc), given);

	if (ret || !given)
		return ret;
	if (desc->nr_fields > STAGE_MAX_FIELDS)
		return fail(-E2BIG, "%u fields are past the limit of %d (STAGE_MAX_FIELDS)",
			    desc->nr_fields, STAGE_MAX_FIELDS);
	if (!desc->nr_fields || !desc->fields)
		return fail(-EINVAL, "a map needs at least one field");
	if (desc->nr_groups > STAGE_MAX_GROUPS)
		return fail(-E2BIG,
			    "%" PRIu64 " groups are past the limit of %d (STAGE_MAX_GROUPS)",
			    desc->nr_groups, STAGE_MAX_GROUPS);
	if (desc->nr_groups && !desc->groups)
		return fail(-EINVAL, "the description counts groups but lists none");
	return desc->resv ? fail(-EINVAL, "the description sets what is reserved") : 0;
}

/* A handle is followed by its fields, its description of @len bytes, and its views. */
static size_t views_offset(uint32_t nr_fields, size_t len)
{
	return sizeof(struct stage_map) + nr_fields * sizeof(struct stage_field) + len +
	       DESCRIPTION_END;
}

/* Has room for as many groups as @len bytes could describe. */
static size_t map_size(uint32_t nr_fields, size_t len)
{
	size_t trailer = len - description_size(nr_fields);
	size_t nr_views = trailer ? trailer / sizeof(struct stage_group) + 1 : 0;

	return views_offset(nr_fields, len) + nr_views * sizeof(struct stage_map);
}

static void make_views(struct stage_map *map, size_t len)
{
	uint64_t nr_groups = map->desc.nr_groups;

	map->group = 0;
	map->views = (void *)((char *)map + views_offset(map->desc.nr_fields, len));
	for (uint64_t i = 0; i < nr_groups + !!map->desc.max_deliveries; i++) {
		memcpy(&map->views[i], map, sizeof(*map));
		map->views[i].conn = NULL;
		map->views[i].group = i < nr_groups ? i + 1 : STAGE_GROUP_DEAD;
	}
}

/* Takes over @room, which is large enough for any map, and trims it. */
static struct stage_map *map_new(void *room, struct stage_ring *ring, const struct stage_cqe *cqe)
{
	const struct description *reply = cqe_args(ring, cqe);
	uint32_t nr = reply->map.nr_fields;
	struct stage_map *map = realloc(room, map_size(nr, cqe->arg_len)) ?: room;
	const struct description *record = (const void *)&map->fields[nr];
	struct stage_ctx *ctx = ring->ctx;

	memset(mempcpy(&map->fields[nr], reply, cqe->arg_len), 0, DESCRIPTION_END);
	map->ctx = ctx;
	map->posted = NULL;
	map->id = cqe->value;
	map->on_gpu = !all_zero(record->map.uuid, sizeof(record->map.uuid));
	map->conn = map->on_gpu ? NULL : ctx->conn;
	map->all_fields = low_bits(nr);
	map->record = record;
	map->desc = options_decode(record);
	map->needs_receipts = map->on_gpu || map->desc.ttl || map->desc.join_timeout ||
			      map->desc.max_deliveries || map->desc.nr_groups;
	map->desc.fields = map->fields;
	map->desc.device = record->map.device;
	for (uint32_t i = 0; i < nr; i++) {
		const struct stage_field_record *field = &record->fields[i];

		map->fields[i] = (struct stage_field){
			.name = field->name[0] ? field->name : NULL,
			.shape = field->flags & STAGE_FIELD_SHAPED ? (const int64_t *)field->shape :
								     NULL,
			.ndim = field->ndim,
			.dtype = field->dtype,
		};
	}
	make_views(map, cqe->arg_len);
	pthread_mutex_lock(&ctx->lock);
	list_add_tail(&ctx->maps, &map->link);
	pthread_mutex_unlock(&ctx->lock);
	return map;
}

/* An open's arguments, once they have been read. */
struct opening {
	const char *name;
	struct stage_map_desc desc;
	struct stage_opts opts;
	uint64_t ordinal_tag;
	stage_device_text resolved;
};

static int read_opening(struct opening *opening, const char *name,
			const struct stage_map_desc *desc, const struct stage_opts *opts)
{
	int ret = read_desc(&opening->desc, desc);

	opening->name = name;
	opening->ordinal_tag = ret ? 0 : ordinal_tag_of(opening->desc.device);
	return ret ?: opts_read(&opening->opts, opts, STAGE_WAIT | STAGE_WATCHED, false);
}

static int name_card(struct opening *opening, struct stage_ctx *ctx)
{
	int ret = resolve_ordinal(ctx, &opening->desc, opening->resolved);

	opening->desc.device = opening->resolved;
	return ret;
}

static int prep_open(struct stage_sqe *sqe, const struct opening *opening)
{
	const struct stage_map_desc *desc = &opening->desc;
	struct description *record;
	struct stage_ring *ring;
	int ret;

	if (!claim_pending_sqe(sqe))
		return prep_refuse(sqe);
	ring = pending_sqe_ring(sqe);
	ret = options_check_peer(desc, opening->name ?: "", ring->ctx->features, "server");
	if (ret)
		return ret;
	if (ring->ctx->features & STAGE_FEAT_MAP_OPTIONS)
		sqe->value = map_options_features();
	record = ring_reserve_args(ring, description_size(desc->nr_fields) + options_size(desc));
	if (!record)
		return fail_args_full();
	ret = encode_description(record, opening->name, desc, opening->ordinal_tag);
	if (!ret)
		prep_finish(sqe, STAGE_OP_OPEN, &opening->opts);
	return ret;
}

int stage_prep_map_open(struct stage_sqe *sqe, const char *name, const struct stage_map_desc *desc,
			const struct stage_opts *opts)
{
	struct opening opening;
	int ret = read_opening(&opening, name, desc, opts);

	/* There is no second try here, so the server is not first asked if it knows the ordinal. */
	if (!ret && sqe && pending_sqe_ring(sqe) && opening.ordinal_tag &&
	    pending_sqe_ring(sqe)->ctx->transport->get_segment)
		ret = name_card(&opening, pending_sqe_ring(sqe)->ctx);
	return ret ?: prep_open(sqe, &opening);
}

int stage_cqe_take_map(struct stage_ring *ring, const struct stage_cqe *cqe,
		       struct stage_map **mapp)
{
	int ret = cqe_check(ring, cqe);
	void *room;

	if (ret)
		return ret;
	if (cqe->opcode != STAGE_OP_OPEN)
		return fail(-EINVAL, "the completion is not that of an open");
	room = malloc(map_size(STAGE_MAX_FIELDS, MAX_DESCRIPTION));
	if (!room)
		return fail_nomem();
	*mapp = map_new(room, ring, cqe);
	ring_mark_taken(ring);
	return 0;
}

static int open_once(struct stage_ctx *ctx, const struct opening *opening, struct stage_map **mapp)
{
	const struct stage_opts limits = { sizeof(limits), nowait_unless_told(&opening->opts),
					   .deadline = opening->opts.deadline };
	struct call call;
	int ret = call_begin(&call, ctx, &limits);
	void *room;

	if (ret)
		return ret;
	/* Beforehand, so that a map is never created for a call that then fails. */
	room = malloc(map_size(STAGE_MAX_FIELDS, MAX_DESCRIPTION));
	ret = room ? prep_open(call.sqe, opening) : fail_nomem();
	ret = ret ?: call_run(&call);
	if (ret)
		free(room);
	else
		*mapp = map_new(room, call.ring, call.cqe);
	call_end(&call);
	return ret;
}

int stage_map_open(struct stage_ctx *ctx, const char *name, const struct stage_map_desc *desc,
		   const struct stage_opts *opts, struct stage_map **mapp)
{
	struct opening opening;
	int ret = read_opening(&opening, name, desc, opts) ?: open_once(ctx, &opening, mapp);

	return ret != -EXDEV ? ret : name_card(&opening, ctx) ?: open_once(ctx, &opening, mapp);
}

static void close_handle(struct stage_map *map, uint32_t flags)
{
	struct stage_sqe close;
	bool unsent;

	if (!map || map->group || ctx_inherited(map->ctx))
		return;
	close = (struct stage_sqe){ STAGE_OP_CLOSE, .flags = flags, .map = map->id };
	unsent = posted_close(map->posted, &close);
	pthread_mutex_lock(&map->ctx->lock);
	list_del(&map->link);
	pthread_mutex_unlock(&map->ctx->lock);
	map->close_flags = flags;
	if (unsent)
		closer_send(map);
	else
		free(map);
}

void stage_map_close(struct stage_map *map)
{
	close_handle(map, 0);
}

void stage_map_abandon(struct stage_map *map)
{
	close_handle(map, map && map->ctx->features & STAGE_FEAT_ABANDON ? STAGE_SQE_WATCHED : 0);
}

const struct stage_map_desc *stage_map_describe(const struct stage_map *map)
{
	return &map->desc;
}

int stage_map_field(const struct stage_map *map, const char *name)
{
	for (uint32_t i = 0; name && i < map->desc.nr_fields; i++)
		if (map->desc.fields[i].name && strcmp(map->desc.fields[i].name, name) == 0)
			return (int)i;
	return fail(-EINVAL, "map \"%s\" has no field \"%s\"", map_name(map), name ?: "");
}

int stage_map_group(struct stage_map *map, const char *name, struct stage_map **groupp)
{
	int index;

	if (!map || !name || !groupp)
		return fail(-EINVAL, "the map, the name or the place for the result is NULL");
	index = group_find(map->desc.groups, map->desc.nr_groups, name);
	if (index < 0)
		return fail(-EINVAL, "map \"%s\" has no group \"%s\"", map_name(map), name);
	*groupp = &map->views[index];
	return 0;
}

int stage_map_dead(struct stage_map *map, struct stage_map **deadp)
{
	if (!map || !deadp)
		return fail(-EINVAL, "the map or the place for the result is NULL");
	if (!map->desc.max_deliveries)
		return fail(-EINVAL, "map \"%s\" sets no key aside, since it has no max_deliveries",
			    map_name(map));
	*deadp = &map->views[map->desc.nr_groups];
	return 0;
}

static int remove_by_name(struct stage_ctx *ctx, const char *name, uint16_t flags)
{
	char text[STAGE_MAX_NAME + 1] = "";
	struct call call;
	int ret = COPY_TEXT(text, name, STAGE_MAX_NAME, "name") ?: call_begin(&call, ctx, &no_wait);

	if (ret)
		return ret;
	call_set_text(&call, text);
	prep_finish(call.sqe, STAGE_OP_REMOVE, &(struct stage_opts){ .flags = flags });
	ret = call_run(&call);
	call_end(&call);
	return ret;
}

int stage_map_remove(struct stage_ctx *ctx, const char *name)
{
	int ret = remove_by_name(ctx, name, 0);

	return ret < 0 ? ret : 0;
}

int stage_container_remove(struct stage_ctx *ctx, const char *name)
{
	return remove_by_name(ctx, name, STAGE_SQE_CONTAINER);
}
