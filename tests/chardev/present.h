/* Presenting a ticket by hand, as <stage/uapi.h> describes it. */
#pragma once

#include "support/rig.h"

int present_connect(TH_CASE, const struct stage_ticket *ticket);
/* Sends @len bytes of the secret, and then a hello. */
void present_send(int sock, const struct stage_ticket *ticket, size_t len);
/* Waits for the reply, closes @sock and returns the reply's result. */
int present_reply(TH_CASE, int sock);
