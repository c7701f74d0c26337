/* What the process's exit waits for: posted puts, and popped tuples that are on their way back. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Has exit() call stage_prepare_exit(). */
void exit_watch(void);
/* Adds @change to the number of contexts that an exit waits for, and lets it wait @until then. */
void exit_hold(int change, uint64_t until);
/* A context that was closed has ended before all its tuples were back. */
void exit_note_loss(void);

/*
 * Around the end of a lingering context, which must not meet the destructors of the libraries that
 * it uses. False while it is too late for that, and the thread must then wait.
 */
bool exit_begin_teardown(void);
void exit_end_teardown(void);
