/*
 * Two hosts on one machine: network namespaces, joined by a veth pair, that end with their
 * processes.
 */
#pragma once

#include <stdbool.h>

#define NEAR_ADDRESS "10.77.0.1"
#define FAR_ADDRESS  "10.77.0.2"

/*
 * Moves this process, which has one thread, to the near host, and confines UCX to the pair. Returns
 * a descriptor of the far host, or -1 if namespaces are refused. Any later failure ends the
 * process.
 */
int pair_create(void);
/* For a child that has one thread. */
void pair_enter_far(int far);
/* From the near host. Packets vanish from then on, as when a switch fails. */
void pair_cut(void);
void pair_mend(void);
/* Like pair_cut(), but for the connections to one of its TCP ports. */
void pair_cut_all_but(const char *port);
/* What this host sends goes at @rate, as tc(8) spells it, after the first @burst bytes. */
void pair_throttle(const char *rate, unsigned int burst);
