/* Runs a function in a process group of its own. Internal to the harness. */
#pragma once

#include <stdbool.h>

/*
 * Runs @process(@arg) in a child and relays its output as TAP diagnostics. Returns true, with the
 * child's wait status in @status, if it ended within @timeout seconds. Either way, no member of
 * its process group is left.
 */
bool th_supervise(void (*process)(void *arg), void *arg, double timeout, int *status);

/* Gives up on the whole run. */
__attribute__((noreturn, format(printf, 1, 2))) void th_bail_out(const char *fmt, ...);
