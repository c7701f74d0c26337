/* Requests that reach maps by name: open, close and remove. */
#include "core/map_options.h"
#include "server/devices.h"
#include "server/gpu/cards.h"
#include "server/op/opdef.h"
#include "server/ring/complete.h"
#include "server/ring/park.h"
#include <string.h>

static int no_such_map(int err, const char *name)
{
	return fail(err, "there is no map \"%s\"", name);
}

static int attach(struct request *req, struct named_map *named)
{
	size_t size = description_len(named->desc);
	struct handle *handle;
	void *reply;
	int ret = options_check_peer(&named->map.config, named->desc->map.name, req->open.features,
				     "client");

	if (!ret)
		ret = handle_open(req->ring->conn, named, req->open.watched, &handle);
	if (ret)
		return ret;
	reply = reply_reserve(req, size);
	if (!reply) {
		handle_close(handle);
		return fail_nomem();
	}
	memcpy(reply, named->desc, size);
	req->cqe.value = handle->id;
	return 0;
}

static void end_wait(struct request *req, int res)
{
	hash_del(&req->ring->server->open_waiters, &req->open.by_name);
	free(req->open.name);
	request_finish(req, res);
}

void op_open_cancel(struct request *req, int res)
{
	if (!req->open.desc) {
		end_wait(req, no_such_map(res, req->open.name));
		return;
	}
	error_set("the GPU for map \"%s\" is not ready yet", req->open.desc->map.name);
	list_del(&req->by_devices);
	free(req->open.desc);
	request_finish(req, res);
}

void opens_wake(struct named_map *named)
{
	struct hash_node *node = hash_find(&named->server->open_waiters, named->by_name.key);

	while (node) {
		struct request *req = container_of(node, struct request, open.by_name);

		node = hash_match(node->next, node->key);
		if (strcmp(req->open.name, named->desc->map.name) == 0)
			end_wait(req, attach(req, named));
	}
}

static int wait_for_map(struct request *req, const char *name)
{
	req->open.name = strdup(name);
	if (!req->open.name)
		return fail_nomem();
	hash_add(&req->ring->server->open_waiters, &req->open.by_name, hash_string(name));
	return OP_HANDLED;
}

/* Sets *@descp to NULL if a map has taken it over. */
static int create(struct request *req, struct description **descp, struct gpu *gpu)
{
	struct named_map *named;
	int ret = gpu ? gpu_open(gpu) : 0;

	ret = ret ?: maps_create(req->ring->server, *descp, gpu, &named);
	if (ret)
		return ret;
	*descp = NULL;
	ret = attach(req, named);
	if (ret) {
		maps_remove(named, NULL);
		return ret;
	}
	request_finish(req, 0);
	opens_wake(named);
	return OP_HANDLED;
}

static int find_or_create(struct request *req, struct description **descp, bool wait)
{
	struct description *desc = *descp;
	struct named_map *named = maps_find(req->ring->server, desc->map.name);
	struct gpu *gpu;
	int ret;

	if (!desc->map.nr_fields) {
		if (named)
			return attach(req, named);
		return wait ? wait_for_map(req, desc->map.name) :
			      no_such_map(-ENOENT, desc->map.name);
	}
	ret = devices_place(req->ring->conn, &desc->map, &gpu);
	if (ret)
		return ret;
	if (!named)
		return create(req, descp, gpu);
	return description_compare(named->desc, desc) ?: attach(req, named);
}

/* Takes over @desc, which has been checked. */
static int try_open(struct request *req, struct description *desc, bool wait)
{
	int ret;

	req->open.desc = NULL;
	ret = find_or_create(req, &desc, wait);
	if (ret != -EINPROGRESS) {
		free(desc);
		return ret;
	}
	req->open.desc = desc;
	return gpus_await(req);
}

void op_open_resume(struct request *req)
{
	int ret = try_open(req, req->open.desc, false);

	if (ret != OP_HANDLED)
		request_finish(req, ret);
}

int op_open(struct request *req, const struct stage_sqe *sqe)
{
	struct description *desc;
	int ret;

	if (sqe->arg_len < description_size(0) || sqe->arg_len > MAX_DESCRIPTION)
		return fail(-EINVAL, "%u bytes are no map's record", sqe->arg_len);
	desc = calloc(1, sqe->arg_len + DESCRIPTION_END);
	if (!desc)
		return fail_nomem();
	memcpy(desc, request_args(req, sqe), sqe->arg_len);
	req->open.watched = sqe->flags & STAGE_SQE_WATCHED;
	req->open.features = sqe->value;
	ret = description_check(desc, sqe->arg_len);
	if (!ret && maps_removing(req->ring->server, desc->map.name))
		ret = OP_AGAIN;
	if (!ret)
		return try_open(req, desc, sqe->flags & STAGE_SQE_WAIT);
	free(desc);
	return ret;
}

int op_close(struct request *req, const struct stage_sqe *sqe)
{
	if (!cancel_slice(req->ring->server, &req->handle->requests,
			  offsetof(struct request, by_handle)))
		return OP_AGAIN;
	if (sqe->flags & STAGE_SQE_WATCHED)
		handle_report_failure(req->handle);
	req->handle->watched = false;
	req->handle->returns_due = sqe->value;
	if (!sqe->value)
		handle_close(req->handle);
	req->handle = NULL;
	return 0;
}

int op_remove(struct request *req, const struct stage_sqe *sqe)
{
	bool container = sqe->flags & STAGE_SQE_CONTAINER;
	struct server *server = req->ring->server;
	char name[STAGE_MAX_NAME + 2] = "";
	struct late_reply *reply = NULL;
	struct named_map *named;
	int ret;

	if (sqe->arg_len > STAGE_MAX_NAME)
		return fail(-E2BIG, "a name is limited to %d bytes (STAGE_MAX_NAME)",
			    STAGE_MAX_NAME);
	memcpy(name, request_args(req, sqe), sqe->arg_len);
	ret = strlen(name) == sqe->arg_len ? name_check(name, container) :
					     fail(-EINVAL, "a name cannot hold a NUL");
	if (ret)
		return ret;
	if (container) {
		name[sqe->arg_len] = '/';
		return maps_remove_container(req, name);
	}
	if (maps_removing(server, name))
		return OP_AGAIN;
	named = maps_find(server, name);
	if (!named)
		return no_such_map(-ENOENT, name);
	maps_remove(named, &reply);
	return late_reply_result(reply, req, 1);
}
