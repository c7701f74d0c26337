#pragma once

#include "server/state.h"

void server_lock(struct server *server);
bool server_trylock(struct server *server);
/* First runs the deferred work, which may close any connection. */
void server_unlock(struct server *server);
