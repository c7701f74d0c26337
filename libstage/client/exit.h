/* Holding up the process's exit while popped tuples are on their way back to their server. */
#pragma once

#include <stdint.h>

/* Adds @change to the number of contexts that an exit waits for, and lets it wait @until then. */
void exit_hold(int change, uint64_t until);
