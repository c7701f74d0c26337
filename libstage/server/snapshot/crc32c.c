/* CRC-32C, with the processor's instruction where there is one. */
#include <pthread.h>
#include <string.h>

#include "server/snapshot/format.h"

#define POLYNOMIAL 0x82f63b78U /* Castagnoli's, with its bits reversed */

static uint32_t table[256];

static uint32_t times_x(uint32_t value)
{
	return value >> 1 ^ (value & 1 ? POLYNOMIAL : 0);
}

static void fill_table(void)
{
	for (uint32_t byte = 0; byte < ARRAY_SIZE(table); byte++) {
		uint32_t crc = byte;

		for (int bit = 0; bit < 8; bit++)
			crc = times_x(crc);
		table[byte] = crc;
	}
}

uint32_t crc32c_portable(uint32_t crc, const void *bytes, size_t len)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, fill_table);
	crc = ~crc;
	for (const uint8_t *byte = bytes; len; len--)
		crc = crc >> 8 ^ table[(crc ^ *byte++) & 0xff];
	return ~crc;
}

#if defined(__x86_64__)
#define HAS_INSTRUCTION() __builtin_cpu_supports("sse4.2")

static inline uint64_t add_word(uint64_t crc, uint64_t word)
{
	__asm__("crc32q %1, %0" : "+r"(crc) : "r"(word));
	return crc;
}
#elif defined(__AARCH64EL__)
#include <sys/auxv.h>
#define HAS_INSTRUCTION() (getauxval(AT_HWCAP) & HWCAP_CRC32)

static inline uint64_t add_word(uint64_t crc, uint64_t word)
{
	__asm__(".arch_extension crc\ncrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word));
	return crc;
}
#endif

#ifdef HAS_INSTRUCTION
/*
 * The instruction takes three cycles, and one can start in each. So three lanes run side by side.
 */
#define LANE ((size_t)8192)
/* x to the power of 8 * LANE, modulo the polynomial. */
#define LANE_FACTOR 0x28461564U

static uint64_t word_at(const char *at)
{
	uint64_t word;

	memcpy(&word, at, sizeof(word));
	return word;
}

/* The state after a lane of zeros, which is its product with that factor. */
static uint32_t skip_lane(uint32_t state)
{
	uint32_t product = 0;

	for (uint32_t power = LANE_FACTOR; state; state <<= 1, power = times_x(power))
		product ^= state >> 31 ? power : 0;
	return product;
}

static uint32_t add_lanes(uint32_t state, const char *lanes)
{
	uint64_t first = state, second = 0, third = 0;

	for (const char *at = lanes; at < lanes + LANE; at += sizeof(uint64_t)) {
		first = add_word(first, word_at(at));
		second = add_word(second, word_at(at + LANE));
		third = add_word(third, word_at(at + 2 * LANE));
	}
	return skip_lane(skip_lane(first) ^ second) ^ third;
}
#endif

uint32_t crc32c(uint32_t crc, const void *bytes, size_t len)
{
	const char *at = bytes;

#ifdef HAS_INSTRUCTION
	if (HAS_INSTRUCTION()) {
		uint64_t state = ~crc;

		for (; len >= 3 * LANE; len -= 3 * LANE, at += 3 * LANE)
			state = add_lanes(state, at);
		for (; len >= sizeof(state); len -= sizeof(state), at += sizeof(state))
			state = add_word(state, word_at(at));
		crc = ~(uint32_t)state;
	}
#endif
	return crc32c_portable(crc, at, len);
}
