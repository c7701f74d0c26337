/* Small helpers that every layer uses. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Detect the sanitizers, which GCC and Clang announce in different ways. */
#ifndef __has_feature
#define __has_feature(name) 0
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#define HAVE_ADDRESS_SANITIZER 1
#else
#define HAVE_ADDRESS_SANITIZER 0
#endif
#if defined(__SANITIZE_THREAD__) || __has_feature(thread_sanitizer)
#define HAVE_THREAD_SANITIZER 1
#else
#define HAVE_THREAD_SANITIZER 0
#endif

#define likely(x)   __builtin_expect(!!(x), 1)
#define unlikely(x) __builtin_expect(!!(x), 0)

#define __printf(fmt, first) __attribute__((format(printf, fmt, first)))
#define __cold		     __attribute__((cold, noinline))
#define __noinline	     __attribute__((noinline))
/* Marks data shared between files, so that reading it bypasses the global offset table. */
#define __internal   __attribute__((visibility("hidden")))
#define __hot_inline inline __attribute__((always_inline))
/* For a hot loop, whose small helpers the compiler would stop inlining once a file has grown. */
#define __flatten __attribute__((flatten))

#define ARRAY_SIZE(array)		(sizeof(array) / sizeof((array)[0]))
#define container_of(ptr, type, member) ((type *)(void *)((char *)(ptr)-offsetof(type, member)))

/* Repeats a system call that a signal interrupted. glibc has this in <unistd.h>. */
#ifndef __GLIBC__
#define TEMP_FAILURE_RETRY(call)                                 \
	({                                                       \
		long result_;                                    \
		while ((result_ = (call)) < 0 && errno == EINTR) \
			;                                        \
		result_;                                         \
	})
#endif

#define BIT(n) (UINT64_C(1) << (n))

/* Visits the set bits of @mask, lowest first, declaring @bit. */
#define for_each_bit(bit, mask)                                         \
	for (uint64_t bit##_left = (mask), bit;                         \
	     bit##_left && ((bit) = __builtin_ctzll(bit##_left), true); \
	     bit##_left &= bit##_left - 1)

/* Counts by looping: most masks have a bit or two, and the portable popcount is slow. */
static inline unsigned int count_bits(uint64_t mask)
{
	unsigned int nr = 0;

	for (; mask; mask &= mask - 1)
		nr++;
	return nr;
}

/* The lowest @n bits, for @n from 1 to 64. */
static inline uint64_t low_bits(unsigned int n)
{
	return UINT64_MAX >> (64 - n);
}

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
	return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b)
{
	return a > b ? a : b;
}

/* Stores only a new peak, since any store takes the cache line from its readers. */
static inline void raise_peak(uint64_t *peak, uint64_t value)
{
	if (unlikely(value > *peak))
		*peak = value;
}

/* @align is a power of two, here and below. */
static inline uint64_t align_up(uint64_t n, uint64_t align)
{
	return (n + align - 1) & ~(align - 1);
}

static inline uint64_t align_down(uint64_t n, uint64_t align)
{
	return n & ~(align - 1);
}

/* Rounded down; @n is not 0. */
static inline unsigned int log2_u64(uint64_t n)
{
	return 63 - __builtin_clzll(n);
}

static inline uint64_t round_up_pow2(uint64_t n)
{
	return n <= 1 ? 1 : BIT(log2_u64(n - 1) + 1);
}

static inline bool all_zero(const void *bytes, size_t len)
{
	for (const unsigned char *byte = bytes; len; len--)
		if (*byte++)
			return false;
	return true;
}

/* Asks for a cache line ahead of its use. It is a hint, so any address will do. */
static inline void fetch_to_write(const void *addr)
{
#ifdef __x86_64__
	/* __builtin_prefetch() would prefetch only for reading, unless built for an exact CPU. */
	__asm__("prefetchw (%0)" : : "r"(addr));
#else
	__builtin_prefetch(addr, 1);
#endif
}
