/* The socket where a ticket is exchanged for a connection to the server. */
#pragma once

#include <sys/queue.h>

#include "events.h"
#include "tickets.h"

struct ticket_socket {
	struct stage_ctx *ctx;
	int epoll_fd;
	struct event_source listener;
	uint64_t resume_at;		    /* if the listener is out of the loop */
	TAILQ_HEAD(, pending_conn) pending; /* connected and yet to show a ticket, oldest first */
	struct tickets tickets;
};

/* Returns 0 or a negative errno. */
int ticket_socket_open(struct ticket_socket *ts, struct stage_ctx *ctx, int epoll_fd);
void ticket_socket_close(struct ticket_socket *ts);
/* Does what is due at @now. Returns when to call it again, or 0 if only after an event. */
uint64_t ticket_socket_tick(struct ticket_socket *ts, uint64_t now);
