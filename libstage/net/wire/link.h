/*
 * A connection between two hosts, as both ends see it: messages in order, payloads that land where
 * the receiver says, and the knowledge that the other end still lives. For one thread at a time.
 *
 * Its owner turns a loop: link_receive(), its own work, link_flush(), link_wait(). The first
 * failure is kept, and ends that loop.
 */
#ifndef NET_WIRE_LINK_H
#define NET_WIRE_LINK_H

#include "net/wire/handshake.h"
#include "net/wire/message.h"

struct link {
	struct control control;
	struct channel channel;
	uint64_t tag;

	struct loop *loop; /* the owner may add its own watches */
	struct watch control_watch, channel_watch;
	uint64_t peer_timeout, beat_interval;
	uint64_t last_heard, next_beat;
	bool busy; /* the next link_wait() will not sleep */
	uint64_t spin_time, spin_end, next_look;

	char *incoming; /* the frame that is being received */
	struct transfer incoming_transfer;
	uint64_t frames_in, payloads_in;
	uint64_t frames_announced; /* by the last heartbeat */
	unsigned int nr_receiving; /* messages */
	uint64_t stalled_since;
	struct list inbox; /* for the owner to take */

	struct message *outgoing; /* the frame that is being filled */
	size_t outgoing_len;
	uint64_t frames_out, payloads_out;
	struct list sending;
	struct list sent; /* for the owner to release and free */

	int error;
	char reason[640];
};

/* Takes over @sock. */
void link_init(struct link *link, int sock, bool is_server);
/* After the handshake. Returns once UCX has carried a frame here. @ctx says how to wait. */
int link_start(struct link *link, const struct session *session, const struct stage_ctx *ctx,
	       struct wait_limits limits);
/* Hangs up. No transfer touches memory afterwards, and all that was to be sent counts as sent. */
void link_close(struct link *link);

/* Keeps @err and this thread's message, if it is the first, and tells the other end of a fault. */
void link_fail(struct link *link, int err);

/* Makes progress, and fills the inbox. */
void link_receive(struct link *link);
/* For a message from the inbox, one of these two. The first needs each payload's @data. */
void link_accept_payloads(struct link *link, struct message *message);
void link_discard_payloads(struct link *link, struct message *message);
/* Whether that is through. */
bool link_payloads_arrived(struct link *link, struct message *message);

/* Each payload has its @data. A NULL @message means that there was no memory for it. */
void link_send(struct link *link, struct message *message);
void link_flush(struct link *link);

/* Sleeps, if there is nothing to do, until there is or until @deadline. */
void link_wait(struct link *link, uint64_t deadline);

#endif
