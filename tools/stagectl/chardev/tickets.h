/* The tickets that have been handed out and not yet used. Times are CLOCK_MONOTONIC nanoseconds. */
#pragma once

#include <stage.h>
#include <sys/types.h>

#define TICKET_LIFETIME		(10 * STAGE_SEC)
#define MAX_TICKETS		1024
#define MAX_TICKETS_PER_PROCESS 64
#define TICKET_SECRET_SIZE	sizeof(((struct stage_ticket *)0)->secret)

struct issued_ticket {
	uint8_t secret[TICKET_SECRET_SIZE];
	pid_t pid;
	uid_t uid;
	uint64_t expiry; /* the slot is free from then on */
};

struct tickets {
	struct stage_ticket blank; /* what they all have in common */
	struct issued_ticket issued[MAX_TICKETS];
};

/* Picks the name of the socket where they are to be presented. Returns 0 or a negative errno. */
int tickets_init(struct tickets *tickets);

/* Returns 0, -EAGAIN while too many are out, or -EACCES if @pid is 0, as in another namespace. */
int ticket_issue(struct tickets *tickets, pid_t pid, uid_t uid, uint64_t now,
		 struct stage_ticket *ticket);
unsigned int tickets_held(const struct tickets *tickets, pid_t pid, uint64_t now);
/* Uses the ticket up, if it is good and was issued to that process and user. */
bool ticket_redeem(struct tickets *tickets, const uint8_t *secret, pid_t pid, uid_t uid,
		   uint64_t now);

/* The process that a thread belongs to. If /proc hides it, the thread is taken for the leader. */
pid_t process_of(pid_t tid);
