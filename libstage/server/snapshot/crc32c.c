/* CRC-32C, with the processor's instruction where there is one. */
#include <pthread.h>
#include <string.h>

#include "server/snapshot/format.h"

#define POLYNOMIAL 0x82f63b78U /* Castagnoli's, with its bits reversed */

static uint32_t table[256];

static void fill_table(void)
{
	for (uint32_t byte = 0; byte < ARRAY_SIZE(table); byte++) {
		uint32_t crc = byte;

		for (int bit = 0; bit < 8; bit++)
			crc = crc >> 1 ^ (crc & 1 ? POLYNOMIAL : 0);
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

uint32_t crc32c(uint32_t crc, const void *bytes, size_t len)
{
	const char *at = bytes;

#ifdef HAS_INSTRUCTION
	if (HAS_INSTRUCTION()) {
		uint64_t state = ~crc, word;

		for (; len >= sizeof(word); len -= sizeof(word), at += sizeof(word)) {
			memcpy(&word, at, sizeof(word));
			state = add_word(state, word);
		}
		crc = ~(uint32_t)state;
	}
#endif
	return crc32c_portable(crc, at, len);
}
