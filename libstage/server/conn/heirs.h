#pragma once

#include "server/conn/conn.h"

/* Handles STAGE_MSG_HEIR, and takes over @fd. Takes the lock itself. */
void heirs_add(struct conn *conn, int fd);
/* Before a client's references are dropped, gives its heirs their own to what they hold. */
void heirs_bequeath(struct conn *conn);
/* Drops the references that heirs have released, and the heirs that have ended. */
void heirs_collect(struct server *server);
void heirs_drop_all(struct server *server);
