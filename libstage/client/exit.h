/* What the process's exit waits for: posted puts, and popped tuples that are on their way back. */
#pragma once

#include <stdint.h>

/* Has exit() call stage_prepare_exit(). */
void exit_watch(void);
/* Adds @change to the number of contexts that an exit waits for, and lets it wait @until then. */
void exit_hold(int change, uint64_t until);
/* A context that was closed has ended before all its tuples were back. */
void exit_note_loss(void);
