/* How much memory and address space this process can count on. Each is UINT64_MAX if unbounded. */
#pragma once

#include <stdint.h>

/* What strict overcommit has left to promise. @proc is a folder like /proc. */
uint64_t room_to_commit(const char *proc);
/* What ulimit -v has left. */
uint64_t room_to_map(void);
/* The least of the machine's memory, its cgroups' limits and room_to_commit(). */
uint64_t room_in_memory(void);
