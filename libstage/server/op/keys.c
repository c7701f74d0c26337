/* Requests that look at keys, or drop them. */
#include <string.h>

#include "server/op/explain.h"
#include "server/op/tuple.h"
#include "server/ring/complete.h"

/* A listing's cursor is the next key, shifted so that the lowest is 0. */
#define CURSOR_BIAS BIT(63)

static int check_view(const struct request *req, const struct stage_sqe *sqe, uint8_t *group)
{
	const struct named_map *named = req->handle->named;
	int ret = check_group(named, sqe->group, group);

	return named->id ? ret : explain_removed(named);
}

int op_contains(struct request *req, const struct stage_sqe *sqe)
{
	const struct map *map = &req->handle->named->map;
	uint8_t group;
	int ret = check_view(req, sqe, &group);

	if (ret)
		return ret;
	if (!(sqe->flags & STAGE_SQE_ALL))
		return map_contains(map, group, sqe->key);
	req->cqe.value = map_nr_keys(map, group);
	return sqe->key ? fail(-EINVAL, "a count of all keys names none") : 0;
}

int op_drop(struct request *req, const struct stage_sqe *sqe)
{
	uint8_t group;
	int ret = check_view(req, sqe, &group);

	return ret ?: map_drop(&req->handle->named->map, group, sqe->key);
}

int op_drop_below(struct request *req, const struct stage_sqe *sqe)
{
	struct map *map = &req->handle->named->map;
	uint8_t group;
	int ret = check_view(req, sqe, &group);

	if (!ret)
		ret = once_in_order(map_prepare_order(map, group));
	return ret ?: (int)min_u64(map_drop_below(map, group, sqe->key), INT32_MAX);
}

static enum stage_key_state state_of(const struct map_key_info *key, unsigned int group)
{
	if (key->lease)
		return key->lease->delayed ? STAGE_KEY_DELAYED : STAGE_KEY_LEASED;
	if (group == MAP_DEAD)
		return STAGE_KEY_DEAD;
	if (key->state == ENTRY_INCOMPLETE)
		return STAGE_KEY_INCOMPLETE;
	if (key->state == ENTRY_ARRIVING)
		return STAGE_KEY_COPYING;
	return key->state == ENTRY_TAKEN ? STAGE_KEY_TAKEN : STAGE_KEY_READY;
}

static void describe(struct stage_key_info *info, const struct map_key_info *key,
		     unsigned int group, uint64_t now)
{
	const struct conn *holder;

	*info = (struct stage_key_info){
		.key = key->key,
		.fields = key->fields,
		.bytes = key->bytes,
		.age = now - min_u64(now, key->born),
		.state = state_of(key, group),
		.deliveries = key->deliveries,
		.groups = key->untaken,
	};
	if (info->state != STAGE_KEY_LEASED)
		return;
	holder = container_of(key->lease->holder, struct conn, leases);
	info->held_for = now - min_u64(now, key->lease->granted);
	info->pid = holder->peer.pid;
	memcpy(info->host, holder->peer.host,
	       strnlen(holder->peer.host, sizeof(holder->peer.host)));
}

int op_keys(struct request *req, const struct stage_sqe *sqe)
{
	struct server *server = req->ring->server;
	struct map *map = &req->handle->named->map;
	uint64_t cursor = sqe->value;
	struct stage_key_info *page;
	struct map_key_info key;
	uint8_t group;
	int nr = 0, ret = check_view(req, sqe, &group);

	if (!ret)
		ret = once_in_order(map_prepare_listing(map, group));
	if (ret)
		return ret;
	page = reply_reserve(req, STAGE_KEYS_PER_PAGE * sizeof(*page));
	if (!page)
		return fail_nomem();
	while (map_list(map, group, (int64_t)(cursor - CURSOR_BIAS), &key)) {
		if (nr == STAGE_KEYS_PER_PAGE) {
			req->cqe.value = cursor;
			break;
		}
		describe(&page[nr++], &key, group, server_now(server));
		cursor = (uint64_t)key.key + 1 + CURSOR_BIAS;
		if (key.key == INT64_MAX)
			break;
	}
	slice_spend(&server->slice, nr);
	req->cqe.arg_len = nr * sizeof(*page);
	return nr;
}
