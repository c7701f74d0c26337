#pragma once

#include "server/state.h"

int accept_start(struct server *server, mode_t mode);
/* Listens again, if a shortage of descriptors had stopped that. */
void accept_resume(struct server *server);
/* Takes in the sockets that server_adopt() has queued. */
void accept_adopted(struct server *server);
void accept_stop(struct server *server);
