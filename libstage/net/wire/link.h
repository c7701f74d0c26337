/*
 * A connection between two hosts, the same at both ends and on every carrier: ordered messages,
 * payloads that go to the receiver's own buffers, and heartbeats. One thread uses it at a time.
 *
 * The owner loops over link_receive(), its own work, link_flush() and a sleep. The first failure is
 * kept in @error, and ends that loop.
 */
#pragma once

#include "net/wire/message.h"

/* A frame is closed at this size, unless it holds a single entry. */
#define FRAME_SIZE (32 << 10)

struct link {
	const struct carrier *carrier;
	void *channel; /* the carrier's */
	struct control control;
	struct hello peer;
	uint32_t peer_abilities;
	bool tcp_only;	  /* the owner may set it before link_start() */
	bool rdma_failed; /* the start failed, and might not with @tcp_only */

	struct loop *loop;		 /* the owner's */
	void (*wake)(struct link *link); /* optional: an event has come for the link */
	struct watch sock_watch;
	bool sock_ready;
	uint64_t peer_timeout, beat_interval;
	uint64_t last_heard, next_beat;
	bool started;
	bool busy; /* the link will not sleep yet */
	uint64_t spin_time, spin_end, next_look;

	char *incoming; /* the frame that is being received */
	struct transfer incoming_transfer;
	uint64_t frames_in, payloads_in;
	unsigned int nr_receiving; /* messages whose payloads are arriving */
	struct list inbox;	   /* for the owner to take */

	struct message *outgoing; /* the frame that is being filled */
	size_t outgoing_len;
	uint64_t frames_out, payloads_out;
	uint64_t nr_unanswered; /* requests */
	struct list sending;
	struct hash withheld; /* those of @sending that were, by their first payload */
	struct list sent;     /* for the owner to release and free */

	int error;
	char reason[640];
};

/* Takes over @sock. */
void link_init(struct link *link, const struct carrier *carrier, int sock, bool is_server);
/* Puts the link's descriptors in @loop, which must outlast it. */
int link_watch(struct link *link, struct loop *loop);
/* Returns -EAGAIN if the carrier does not block, and needs more input. */
int link_authenticate(struct link *link, const struct credentials *credentials,
		      const struct wait_limits *limits);
/* After the two above. @flags are those of stage_open(). */
int link_start(struct link *link, uint32_t flags, struct wait_limits limits);
/* Hangs up. No transfer touches memory afterwards, and unsent messages move to @sent. */
void link_close(struct link *link);

/* Records the first error, with this thread's message, and tells the other end. Ignores 0. */
void link_fail(struct link *link, int err);

/* Whether nothing that is sent now could arrive. There may still be input to read. */
bool link_is_ending(struct link *link);
/* Whether it has moved nothing for a millisecond or more. */
bool link_has_paused(const struct link *link);

/* Makes progress, fills the inbox, and keeps the heartbeats going. */
void link_receive(struct link *link);
/*
 * Call for each message from the inbox. Each payload needs its @data, unless @discard is set. A
 * client does so before the next link_receive(), since a result's payloads are never withheld.
 */
void link_receive_payloads(struct link *link, struct message *message, bool discard);
/* Gives up payloads that are on their way, if the carrier can. */
void link_abandon_payloads(struct link *link, struct message *message);
/* Whether all payloads of @message have been received or discarded. */
bool link_payloads_arrived(struct link *link, struct message *message);

/* Each payload needs its @data. NULL stands for a failed allocation, and fails the link. */
void link_send(struct link *link, struct message *message);
void link_flush(struct link *link);

/* Prepares for a sleep in the loop. Returns when to run again: by @deadline, unless that is 0. */
uint64_t link_rest(struct link *link, uint64_t deadline);
/* Rests, and sleeps in a loop that serves no other link. */
void link_wait(struct link *link, uint64_t deadline);

static inline void link_wake(struct link *link)
{
	if (link->wake)
		link->wake(link);
}
