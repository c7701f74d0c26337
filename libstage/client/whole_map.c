/* Requests that act on a whole map, each as a blocking call and as a prep. */
#include "client/call.h"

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
