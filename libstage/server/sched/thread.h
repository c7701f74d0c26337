#pragma once

#include "server/state.h"

int server_thread_start(struct server *server);
void server_thread_stop(struct server *server);
