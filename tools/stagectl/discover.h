/* Finding this user's servers by their sockets, without talking to anything. */
#pragma once

#include <sys/types.h>

/*
 * Lists, in order, the names that servers listen under in this network namespace. The caller frees
 * each and the array. Returns an enum status.
 */
int discover_servers(char ***names, size_t *nr);

/* The process that listens at an endpoint, even a stopped one; 0 if that is unknown. */
pid_t discover_pid(const char *endpoint);
