/*
 * A stand-in for libcuda.so.1, and what a test can ask of it beyond CUDA.
 *
 * It is strict where a card is. The CPU cannot touch device memory, each stream runs on a thread of
 * its own, calls need a current context, and a forked child of an initialised process gets nothing.
 * Every call that may synchronise does, the default streams are distinct, host functions run one at
 * a time, captures are invalidated as documented, and a use of a destroyed stream aborts.
 * What a card would punish only by corrupting data is printed, and counted as a violation.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define STANDIN_MAX_CARDS 4
#define STANDIN_UNLIMITED (-1)

/* Shared with the processes that are forked after standin_reset(). */
struct standin {
	/* The machine. Set these before CUDA is initialised. */
	int nr_cards;
	uint64_t card_memory;
	int cannot_share;
	char missing_call[48];

	/* How many more copies to or from the host may run. The others wait. */
	atomic_int permits;
	/* Counts those copies down. The one that reaches 0 kills its context, as a fault does. */
	atomic_int fault_in;
	/* Calls of @fail_call, a name without _v2, count down @fail_skip, then @fail_times. */
	char fail_call[48];
	int fail_result;
	atomic_int fail_skip, fail_times;

	atomic_int waiting;  /* copies that lack a permit */
	atomic_int draining; /* threads in cuCtxSynchronize() */
	atomic_int violations;
	atomic_int stalls; /* calls that waited for the whole device */
	atomic_int pageable_copies;
	atomic_llong pinned_bytes;
	atomic_int registrations;
	atomic_int waits; /* for a stream, an event or a pageable copy */
};

/* These are weak, so that a test can tell the stand-in from a driver. */
__attribute__((weak)) struct standin *standin_reset(void);

/* Of the calling process alone. */
struct standin_counts {
	int calls, main_thread_calls;
	int objects; /* streams, events, mappings and so on, not yet destroyed */
};
__attribute__((weak)) struct standin_counts standin_counts(void);
