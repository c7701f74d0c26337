#include "server/quota.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "server/value.h"

/* A buffer of the pool, and how many of one quota's values lie in it. */
struct buffer_use {
	struct hash_node by_offset;
	uint64_t nr_values;
};

static uint8_t find_container(const struct server *server, const char *name, size_t len)
{
	for (unsigned int i = 0; i < server->nr_quotas; i++) {
		const char *container = server->quotas[i].container;

		if (strncmp(container, name, len) == 0 && !container[len])
			return i + 1;
	}
	return 0;
}

uint8_t quota_of_map(const struct server *server, const char *name)
{
	const char *slash = strchr(name, '/');

	return slash ? find_container(server, name, slash - name) : 0;
}

static int add_quota(struct server *server, const struct stage_quota *given)
{
	struct quota *quota = &server->quotas[server->nr_quotas];
	const char *name = given->container ?: "";

	if (strlen(name) > STAGE_MAX_NAME)
		return fail(-E2BIG, "a name is limited to %d bytes (STAGE_MAX_NAME)",
			    STAGE_MAX_NAME);
	if (name_check(name, true))
		return -EINVAL;
	if (find_container(server, name, strlen(name)))
		return fail(-EINVAL, "container \"%s\" has two quotas", name);
	if (!given->limit || given->limit > server->pool.limit)
		return fail(-EINVAL,
			    "the quota of \"%s\" must be from 1 byte to the pool's %" PRIu64, name,
			    server->pool.limit);
	quota->limit = given->limit;
	snprintf(quota->container, sizeof(quota->container), "%s", name);
	hash_init(&quota->buffers);
	server->nr_quotas++;
	return 0;
}

int quotas_init(struct server *server, const struct stage_open_opts *opts)
{
	int ret = 0;

	if (!opts->nr_quotas)
		return 0;
	if (opts->nr_quotas > UINT8_MAX)
		return fail(-E2BIG, "a server is limited to %d quotas", UINT8_MAX);
	if (!opts->quotas)
		return fail(-EINVAL, "nr_quotas is set, but quotas is NULL");
	server->quotas = calloc(opts->nr_quotas, sizeof(*server->quotas));
	if (!server->quotas)
		return fail_nomem();
	for (size_t i = 0; i < opts->nr_quotas && !ret; i++)
		ret = add_quota(server, &opts->quotas[i]);
	return ret;
}

void quotas_destroy(struct server *server)
{
	for (unsigned int i = 0; i < server->nr_quotas; i++)
		hash_destroy(&server->quotas[i].buffers);
	free(server->quotas);
}

static struct buffer_use *find_use(const struct quota *quota, const struct buffer *buffer)
{
	struct hash_node *node = hash_find(&quota->buffers, buffer->offset);

	return node ? container_of(node, struct buffer_use, by_offset) : NULL;
}

static bool lies_in_pool(const struct value *value)
{
	return value->buffer && value->buffer->zone;
}

int quota_charge(struct server *server, uint8_t number, struct value *value)
{
	struct quota *quota = &server->quotas[number - 1];

	if (lies_in_pool(value)) {
		struct buffer_use *use = find_use(quota, value->buffer);

		if (!use) {
			use = recycler_alloc(&server->records, sizeof(*use));
			if (!use)
				return fail_nomem();
			use->nr_values = 0;
			hash_add(&quota->buffers, &use->by_offset, value->buffer->offset);
			quota->used += value->buffer->size;
		}
		use->nr_values++;
	}
	quota->used += value->charge;
	value->quota = number;
	return 0;
}

void quota_uncharge(struct server *server, struct value *value)
{
	struct quota *quota = &server->quotas[value->quota - 1];
	struct buffer_use *use = lies_in_pool(value) ? find_use(quota, value->buffer) : NULL;

	quota->used -= value->charge;
	value->quota = 0;
	if (!use || --use->nr_values)
		return;
	quota->used -= value->buffer->size;
	hash_del(&quota->buffers, &use->by_offset);
	recycler_free(&server->records, use, sizeof(*use));
}

int quota_check_slowly(const struct named_map *named)
{
	struct quota *quota = &named->server->quotas[named->quota - 1];

	if (quota->used <= quota->limit)
		return 0;
	quota->refusals++;
	return fail(-EDQUOT,
		    "a put in map \"%s\" would take container \"%s\" to %" PRIu64
		    " bytes, past its quota of %" PRIu64,
		    named->desc->map.name, quota->container, quota->used, quota->limit);
}
