/*
 * A connection between two hosts, the same at both ends: ordered messages, payloads that go to the
 * receiver's own buffers, and heartbeats. One thread uses it at a time.
 *
 * The owner loops over link_receive(), its own work, link_flush() and link_wait(). The first
 * failure is kept in @error, and ends that loop.
 */
#pragma once

#include "net/wire/handshake.h"
#include "net/wire/message.h"

struct link {
	struct control control;
	struct channel channel;
	unsigned int channel_flags; /* the owner may set them before link_start() */
	bool rdma_failed;	    /* the start failed, and might not with CHANNEL_TCP_ONLY */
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
	unsigned int nr_receiving; /* messages whose payloads are arriving */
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
/* Starts UCX after the handshake, and waits for the first frame. @ctx says how to wait. */
int link_start(struct link *link, const struct session *session, const struct stage_ctx *ctx,
	       struct wait_limits limits);
/* Hangs up. No transfer touches memory afterwards, and unsent messages move to @sent. */
void link_close(struct link *link);

/* Records the first error, with this thread's message, and tells the other end. Ignores 0. */
void link_fail(struct link *link, int err);

/* Makes progress, and fills the inbox. */
void link_receive(struct link *link);
/* Call for each message from the inbox. Each payload needs its @data, unless @discard is set. */
void link_receive_payloads(struct link *link, struct message *message, bool discard);
/* Whether all payloads of @message have been received or discarded. */
bool link_payloads_arrived(struct link *link, struct message *message);

/* Each payload needs its @data. NULL stands for a failed allocation, and fails the link. */
void link_send(struct link *link, struct message *message);
void link_flush(struct link *link);

/* Sleeps until there is work or until @deadline, and keeps the heartbeats going. */
void link_wait(struct link *link, uint64_t deadline);
