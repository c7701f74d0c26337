#pragma once

#include "server/conn/conn.h"

/* Both are for the server's thread, without the lock. */
int control_start(struct conn *conn);
/* Answers with @res and, if that is an error, with this thread's message. */
int control_reply(int sock, int res, struct stage_reply *reply, const int *fds);
