/* The server's calls to a gateway. Both need the lock. */
#pragma once

#include "server/gateway.h"
#include "server/ring/request.h"

/* Tells the watches on its map of a read that has parked. */
__cold void demand_announce(const struct request *req);
/* Wakes the gateways that were refused memory, if the pool may now have it. */
void memory_watches_serve(struct server *server);
