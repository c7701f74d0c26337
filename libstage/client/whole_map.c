/* Requests that act on a whole map, each as a blocking call and as a prep. */
#include "client/call.h"
#include "server/server.h"

/* Whoever clears through a group's or the dead handle does not mean to drop everyone's keys. */
static int check_reach(const struct stage_map *map, enum stage_op opcode)
{
	if (likely(!map || !map->group) || (opcode != STAGE_OP_CLEAR && opcode != STAGE_OP_RESET))
		return 0;
	return fail(-EINVAL,
		    "a clear or reset drops all keys of map \"%s\", so it needs the plain handle; "
		    "to be rid of only this handle's keys, pop them",
		    map_name(map));
}

int call_on_map(struct stage_map *map, enum stage_op opcode, uint64_t value, const char *text)
{
	struct call call;
	int ret = check_reach(map, opcode);

	if (!ret && map && map->posted)
		ret = posted_before_control(map, opcode);
	if (likely(!ret))
		ret = call_begin_on(&call, map, &no_wait);
	if (unlikely(ret))
		return ret;
	call.sqe->map = map->id;
	call.sqe->value = value;
	if (text)
		call_set_text(&call, text);
	prep_finish(call.sqe, opcode, NULL);
	ret = call_run(&call);
	call_end(&call);
	return ret;
}

static int check_control(enum stage_op opcode)
{
	return op_is_control(opcode) ?
		       0 :
		       fail(-EINVAL, "opcode %d does not act on a whole map", opcode);
}

int stage_map_control(struct stage_map *map, enum stage_op opcode)
{
	return check_control(opcode) ?: call_on_map(map, opcode, 0, NULL);
}

int stage_prep_map_control(struct stage_sqe *sqe, struct stage_map *map, enum stage_op opcode)
{
	int ret = check_control(opcode);

	if (!ret)
		ret = check_reach(map, opcode);
	return ret ?: prep_on_map(sqe, map, opcode, 0);
}

int stage_clear(struct stage_map *map)
{
	return call_on_map(map, STAGE_OP_CLEAR, 0, NULL);
}

int stage_prep_clear(struct stage_sqe *sqe, struct stage_map *map)
{
	return stage_prep_map_control(sqe, map, STAGE_OP_CLEAR);
}

int stage_finish(struct stage_map *map)
{
	return call_on_map(map, STAGE_OP_FINISH, 0, NULL);
}

int stage_prep_finish(struct stage_sqe *sqe, struct stage_map *map)
{
	return prep_on_map(sqe, map, STAGE_OP_FINISH, 0);
}

int stage_reset(struct stage_map *map)
{
	return call_on_map(map, STAGE_OP_RESET, 0, NULL);
}

int stage_prep_reset(struct stage_sqe *sqe, struct stage_map *map)
{
	return stage_prep_map_control(sqe, map, STAGE_OP_RESET);
}

int stage_abort(struct stage_map *map, const char *message)
{
	return call_on_map(map, STAGE_OP_ABORT, 0, message);
}
