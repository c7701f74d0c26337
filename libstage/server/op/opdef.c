#include "server/op/opdef.h"
#include "core/map_options.h"
#include "server/conn/memory.h"
#include "server/fastpath/fastpath.h"
#include "server/op/late_put.h"

#define PUT_FLAGS  (STAGE_SQE_NOWAIT | STAGE_SQE_WAIT | STAGE_SQE_ANY_KEY | STAGE_SQE_POSTED)
#define READ_FLAGS (STAGE_SQE_NOWAIT | STAGE_SQE_TO_HOST | STAGE_SQE_IMPORT_FIRST)
#define USES_READ  (USES_MAP | USES_GROUP | USES_FIELDS | USES_VALUE)

static int op_nop(struct request *req, const struct stage_sqe *sqe)
{
	return 0;
}

const struct op_def op_defs[] = {
	[STAGE_OP_NOP] = {
		.name = "nop",
		.issue = op_nop,
	},
	[STAGE_OP_PUT] = {
		.name = "put",
		.flags = PUT_FLAGS,
		.uses = USES_MAP | USES_KEY | USES_FIELDS | USES_ARGS,
		.issue = op_put,
		.cancel = op_tuple_cancel,
		.fastpath = fastpath_puts,
		.fastpath_with_extras = fastpath_puts_with_extras,
		.fastpath_flags = PUT_FLAGS,
	},
	[STAGE_OP_GET] = {
		.name = "get",
		.flags = READ_FLAGS | STAGE_SQE_LATEST,
		.uses = USES_READ | USES_KEY,
		.issue = op_read,
		.cancel = op_tuple_cancel,
	},
	[STAGE_OP_POP] = {
		.name = "pop",
		.flags = READ_FLAGS | STAGE_SQE_ANY_KEY | STAGE_SQE_RECEIPT,
		.uses = USES_READ | USES_KEY,
		.issue = op_read,
		.cancel = op_tuple_cancel,
		.fastpath = fastpath_pops,
		.fastpath_with_extras = fastpath_pops_with_extras,
		.fastpath_flags = STAGE_SQE_NOWAIT | STAGE_SQE_ANY_KEY | STAGE_SQE_RECEIPT,
	},
	[STAGE_OP_LEASE] = {
		.name = "lease",
		.flags = READ_FLAGS | STAGE_SQE_ANY_KEY | STAGE_SQE_AS_POP,
		.uses = USES_READ | USES_KEY,
		.issue = op_read,
		.cancel = op_tuple_cancel,
	},
	[STAGE_OP_ACK] = {
		.name = "ack",
		.uses = USES_MAP | USES_KEY | USES_FIELDS | USES_VALUE | USES_ARGS,
		.issue = op_ack,
	},
	[STAGE_OP_NACK] = {
		.name = "nack",
		.flags = STAGE_SQE_UNDELIVERED,
		.uses = USES_MAP | USES_KEY | USES_VALUE,
		.map_optional = true,
		.issue = op_nack,
	},
	[STAGE_OP_CANCEL] = {
		.name = "cancel",
		.flags = STAGE_SQE_ALL | STAGE_SQE_GIVE_UP,
		.uses = USES_VALUE,
		.issue = op_cancel,
	},
	[STAGE_OP_OPEN] = {
		.name = "open",
		.flags = STAGE_SQE_WAIT | STAGE_SQE_WATCHED,
		.uses = USES_VALUE | USES_ARGS,
		.issue = op_open,
		.cancel = op_open_cancel,
		.resume = op_open_resume,
	},
	[STAGE_OP_CLOSE] = {
		.name = "close",
		.flags = STAGE_SQE_WATCHED,
		.uses = USES_MAP | USES_VALUE,
		.after_other_rings = true,
		.issue = op_close,
	},
	[STAGE_OP_CLEAR] = {
		.name = "clear",
		.uses = USES_MAP,
		.drops_keys = true,
		.issue = op_clear,
		.change = map_clear,
	},
	[STAGE_OP_FINISH] = {
		.name = "finish",
		.uses = USES_MAP,
		.after_other_rings = true,
		.issue = op_finish,
		.change = map_finish,
	},
	[STAGE_OP_RESET] = {
		.name = "reset",
		.uses = USES_MAP,
		.drops_keys = true,
		.issue = op_reset,
		.change = map_reset,
	},
	[STAGE_OP_ABORT] = {
		.name = "abort",
		.uses = USES_MAP | USES_ARGS,
		.issue = op_abort,
		.change = map_abort,
	},
	[STAGE_OP_REMOVE] = {
		.name = "remove",
		.flags = STAGE_SQE_CONTAINER,
		.uses = USES_ARGS,
		.issue = op_remove,
	},
	[STAGE_OP_ALLOC] = {
		.name = "alloc",
		.flags = STAGE_SQE_WAIT | STAGE_SQE_UNDELIVERED,
		.uses = USES_MAP | USES_KEY | USES_VALUE,
		.map_optional = true,
		.issue = op_alloc,
		.cancel = memory_cancel_wait,
	},
	[STAGE_OP_STAT] = {
		.name = "stat",
		.uses = USES_MAP | USES_KEY | USES_VALUE,
		.map_optional = true,
		.issue = op_stat,
		.cancel = op_stat_cancel,
		.resume = op_stat_resume,
	},
	[STAGE_OP_CONTAINS] = {
		.name = "contains",
		.flags = STAGE_SQE_ALL,
		.uses = USES_MAP | USES_GROUP | USES_KEY,
		.issue = op_contains,
	},
	[STAGE_OP_RETURN] = {
		.name = "return",
		.flags = STAGE_SQE_RECEIPT,
		.uses = USES_READ | USES_KEY | USES_ARGS,
		.map_optional = true,
		.issue = op_return,
	},
	[STAGE_OP_DROP] = {
		.name = "drop",
		.uses = USES_MAP | USES_GROUP | USES_KEY,
		.after_other_rings = true,
		.issue = op_drop,
	},
	[STAGE_OP_DROP_BELOW] = {
		.name = "drop_below",
		.uses = USES_MAP | USES_GROUP | USES_KEY,
		.issue = op_drop_below,
	},
	[STAGE_OP_RENEW] = {
		.name = "renew",
		.uses = USES_MAP | USES_VALUE,
		.issue = op_renew,
	},
	[STAGE_OP_KEYS] = {
		.name = "keys",
		.uses = USES_MAP | USES_GROUP | USES_VALUE,
		.issue = op_keys,
	},
	[STAGE_OP_PUT_BATCH] = {
		.name = "put_batch",
		.flags = STAGE_SQE_NOWAIT | STAGE_SQE_WAIT | STAGE_SQE_POSTED,
		.uses = USES_MAP | USES_FIELDS | USES_ARGS,
		.issue = op_put_batch,
		.cancel = op_put_batch_cancel,
	},
	[STAGE_OP_POP_BATCH] = {
		.name = "pop_batch",
		.flags = READ_FLAGS | STAGE_SQE_COLUMNS | STAGE_SQE_ALL,
		.uses = USES_READ | USES_ARGS,
		.issue = op_read_batch,
		.cancel = op_read_batch_cancel,
	},
	[STAGE_OP_LEASE_BATCH] = {
		.name = "lease_batch",
		.flags = READ_FLAGS | STAGE_SQE_AS_POP | STAGE_SQE_COLUMNS | STAGE_SQE_ALL,
		.uses = USES_READ | USES_ARGS,
		.issue = op_read_batch,
		.cancel = op_read_batch_cancel,
	},
	[STAGE_OP_RETURN_BATCH] = {
		.name = "return_batch",
		.uses = USES_MAP | USES_ARGS,
		.map_optional = true,
		.issue = op_return_batch,
	},
	[STAGE_OP_CATCH_UP] = {
		.name = "catch-up",
		.flags = STAGE_SQE_ALL,
		.uses = USES_MAP,
		.after_other_rings = true,
		.issue = op_catch_up,
	},
};

const struct op_def late_put_def = {
	.name = "put",
	.flags = PUT_FLAGS,
	.uses = USES_MAP | USES_KEY | USES_FIELDS | USES_VALUE | USES_ARGS,
	.issue = op_late_put,
};

const unsigned int nr_op_defs = ARRAY_SIZE(op_defs);

uint32_t server_features(void)
{
	return STAGE_FEAT_LEASES | STAGE_FEAT_WATCHED_WRITERS | STAGE_FEAT_CONTAINS |
	       STAGE_FEAT_ABANDON | STAGE_FEAT_GIVE_UP | STAGE_FEAT_HEIRS | STAGE_FEAT_COPIES |
	       STAGE_FEAT_POSTED | STAGE_FEAT_SNAPSHOTS | map_options_features();
}

bool op_is_control(unsigned int opcode)
{
	return opcode < nr_op_defs && op_defs[opcode].change;
}
