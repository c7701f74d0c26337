/* Requests that act on a whole map, each as a blocking call and as a prep. */
#include "client/call.h"
#include "server/server.h"

int call_on_map(struct stage_map *map, enum stage_op opcode, uint64_t value, const char *text)
{
	struct call call;
	int ret = map && map->posted ? posted_before_control(map, opcode) : 0;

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
	return check_control(opcode) ?: prep_on_map(sqe, map, opcode, 0);
}

int stage_clear(struct stage_map *map)
{
	return call_on_map(map, STAGE_OP_CLEAR, 0, NULL);
}

int stage_prep_clear(struct stage_sqe *sqe, struct stage_map *map)
{
	return prep_on_map(sqe, map, STAGE_OP_CLEAR, 0);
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
	return prep_on_map(sqe, map, STAGE_OP_RESET, 0);
}

int stage_abort(struct stage_map *map, const char *message)
{
	return call_on_map(map, STAGE_OP_ABORT, 0, message);
}
