/* Translating each opcode into the library's calls, and their results back. */
#ifndef CHARDEV_OPS_H
#define CHARDEV_OPS_H

#include "queue.h"

/* Returns the request's result, unless it leaves @req->awaited set. */
int op_issue(struct request *req, const struct entry *entry);
/* Takes in a CQE that @req awaits. Returns false if memory is short, and it must stay for now. */
bool op_collect(struct request *req, const struct stage_cqe *cqe);

/* Fills in the record of @stat's kind and cursor. Returns 0 or a negative errno. */
int stat_fetch(struct stage_ctx *ctx, struct stage_chardev_stat *stat);

#endif
