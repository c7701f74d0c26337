/* The links that have passed their handshakes, and the relays that outlast theirs. */
#pragma once

#include "net/gateway/relay.h"

struct sessions {
	struct stage_ctx *owner;
	int64_t gateway_id; /* tells this gateway from any other that has had its address */
	pthread_mutex_t lock;
	struct hash relays;
	uint64_t last_number;
};

/* One link, and its task. */
struct caller {
	struct link link;
	struct task task;
	struct sessions *sessions; /* NULL until the link has started */
	struct relay *relay;
	struct relay *awaited; /* while another caller has it */
	bool inherits;	       /* under the lock: that one has let go of it */
};

void sessions_init(struct sessions *sessions, struct stage_ctx *owner);
void sessions_destroy(struct sessions *sessions);
/* Returns as a task's turn. By the end of the last, the link is closed. */
uint64_t caller_turn(struct caller *caller);
