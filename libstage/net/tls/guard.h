/*
 * Keeps the library's threads out of OpenSSL at the two moments when that would do harm. At a
 * fork() they might hold one of its locks, which the child would then never get. At exit() it frees
 * its state, if the program had started it before the library did.
 */
#pragma once

/* Starts OpenSSL, once. */
int guard_start(void);
/* Brackets every use of OpenSSL. Fails with -ECONNRESET once the process is exiting. */
int guard_enter(void);
void guard_leave(void);
