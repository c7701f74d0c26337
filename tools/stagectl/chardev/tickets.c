#include "tickets.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int tickets_init(struct tickets *tickets)
{
	uint64_t nonce;

	/* Nobody can take a name ahead of us that nobody can guess. */
	if (getentropy(&nonce, sizeof(nonce)))
		return -errno;
	*tickets = (struct tickets){ .blank.uid = geteuid() };
	snprintf(tickets->blank.socket, sizeof(tickets->blank.socket),
		 "libstage-ticket/%016" PRIx64, nonce);
	return 0;
}

unsigned int tickets_held(const struct tickets *tickets, pid_t pid, uint64_t now)
{
	unsigned int nr = 0;

	for (int i = 0; i < MAX_TICKETS; i++)
		nr += tickets->issued[i].expiry > now && tickets->issued[i].pid == pid;
	return nr;
}

int ticket_issue(struct tickets *tickets, pid_t pid, uid_t uid, uint64_t now,
		 struct stage_ticket *ticket)
{
	struct issued_ticket *slot = tickets->issued, *end = slot + MAX_TICKETS;

	if (pid <= 0)
		return -EACCES;
	while (slot < end && slot->expiry > now)
		slot++;
	if (slot == end || tickets_held(tickets, pid, now) >= MAX_TICKETS_PER_PROCESS)
		return -EAGAIN;
	if (getentropy(slot->secret, sizeof(slot->secret)))
		return -errno;
	slot->pid = pid;
	slot->uid = uid;
	slot->expiry = now + TICKET_LIFETIME;
	*ticket = tickets->blank;
	memcpy(ticket->secret, slot->secret, sizeof(ticket->secret));
	return 0;
}

bool ticket_redeem(struct tickets *tickets, const uint8_t *secret, pid_t pid, uid_t uid,
		   uint64_t now)
{
	for (int i = 0; i < MAX_TICKETS; i++) {
		struct issued_ticket *slot = &tickets->issued[i];

		/* Only a process's own secrets are compared, so timing tells it nothing new. */
		if (slot->expiry > now && slot->pid == pid && slot->uid == uid &&
		    memcmp(slot->secret, secret, sizeof(slot->secret)) == 0) {
			*slot = (struct issued_ticket){ 0 };
			return true;
		}
	}
	return false;
}

pid_t process_of(pid_t tid)
{
	static const char label[] = "Tgid:";
	char path[32], line[256];
	pid_t pid = tid;
	FILE *status;

	snprintf(path, sizeof(path), "/proc/%d/status", tid);
	status = fopen(path, "re");
	if (!status)
		return tid;
	while (fgets(line, sizeof(line), status)) {
		if (strncmp(line, label, strlen(label)) == 0) {
			pid = (pid_t)strtol(line + strlen(label), NULL, 10);
			break;
		}
	}
	fclose(status);
	return pid;
}
