/* Access to memory that another thread or process uses at the same time. */
#pragma once

#include "core/util.h"

#define load_relaxed(ptr)	  __atomic_load_n(ptr, __ATOMIC_RELAXED)
#define load_acquire(ptr)	  __atomic_load_n(ptr, __ATOMIC_ACQUIRE)
#define store_relaxed(ptr, value) __atomic_store_n(ptr, value, __ATOMIC_RELAXED)
#define store_release(ptr, value) __atomic_store_n(ptr, value, __ATOMIC_RELEASE)
#define exchange(ptr, value)	  __atomic_exchange_n(ptr, value, __ATOMIC_ACQ_REL)
#define add_fetch(ptr, value)	  __atomic_add_fetch(ptr, value, __ATOMIC_ACQ_REL)
#define compare_exchange(ptr, expected, value) \
	__atomic_compare_exchange_n(ptr, expected, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)

/* Orders earlier stores before later loads, which acquire and release alone do not. */
static inline void full_barrier(void)
{
#ifdef __SANITIZE_THREAD__
	/* GCC's ThreadSanitizer refuses fences, but its runtime issues one for this. */
	int word = 0;

	__atomic_fetch_add(&word, 1, __ATOMIC_SEQ_CST);
#else
	__atomic_thread_fence(__ATOMIC_SEQ_CST);
#endif
}

/* Keeps the compiler from reading shared memory again in place of a copy just made of it. */
static inline void compiler_barrier(void)
{
	__asm__ volatile("" ::: "memory");
}

/*
 * No wake-up is lost because each side stores, issues a full barrier, then loads what the other
 * stores: the sleeper its flag and then the work, the waker the work and then the flag. At least
 * one of them sees the other's store.
 */

/* The caller must look for work once more before it sleeps. */
static inline void announce_sleep(uint32_t *asleep)
{
	store_relaxed(asleep, 1);
	full_barrier();
}

/* Call after publishing work and a full barrier. Not 0 for exactly one waker of each sleep. */
static inline uint32_t claim_wakeup(uint32_t *asleep)
{
	return load_relaxed(asleep) ? exchange(asleep, 0) : 0;
}

static inline void cpu_relax(void)
{
#if defined(__x86_64__) || defined(__i386__)
	__builtin_ia32_pause();
#elif defined(__aarch64__)
	__asm__ volatile("isb" ::: "memory");
#else
	compiler_barrier();
#endif
}
