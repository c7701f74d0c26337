/* The socket where a ticket is exchanged for a connection to the server. */
#ifndef CHARDEV_GATE_H
#define CHARDEV_GATE_H

#include <sys/queue.h>

#include "events.h"
#include "tickets.h"

struct gate {
	struct stage_ctx *ctx;
	struct events *events;
	struct event_source listener;
	uint64_t resume_at;		/* if the listener is out of the loop */
	TAILQ_HEAD(, visitor) visitors; /* connected and yet to show a ticket, oldest first */
	struct tickets tickets;
};

/* Returns 0 or a negative errno. */
int gate_open(struct gate *gate, struct stage_ctx *ctx, struct events *events);
void gate_close(struct gate *gate);
/* Does what is due at @now. Returns when to call it again, or 0 if only after an event. */
uint64_t gate_tick(struct gate *gate, uint64_t now);

#endif
