/* Presenting a ticket by hand, as <stage/uapi.h> describes it. */
#ifndef TESTS_CHARDEV_VISIT_H
#define TESTS_CHARDEV_VISIT_H

#include "support/rig.h"

int visit_connect(TH_CASE, const struct stage_ticket *ticket);
/* Sends @len bytes of the secret, and then a hello. */
void visit_present(int sock, const struct stage_ticket *ticket, size_t len);
/* Waits for the reply, closes @sock and returns the reply's result. */
int visit_verdict(TH_CASE, int sock);

#endif
