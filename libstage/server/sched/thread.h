#ifndef SERVER_SCHED_THREAD_H
#define SERVER_SCHED_THREAD_H

#include "server/state.h"

int server_thread_start(struct server *server);
void server_thread_stop(struct server *server);

#endif
