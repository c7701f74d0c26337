#pragma once

#include "server/sched/chore.h"

void server_lock(struct server *server);
bool server_trylock(struct server *server);
/* First runs the deferred work, which may close any connection. */
void server_unlock(struct server *server);

/* Does a slice of the chores, for a thread that cannot go on until one is done. */
static inline void server_help(struct server *server)
{
	server_lock(server);
	chores_run(server);
	server_unlock(server);
}
