#pragma once

#include "server/state.h"

/* In place of server_unlock(), after a request of an embedded client. */
void server_end_call(struct server *server, bool satisfied);
