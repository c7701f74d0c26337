#include "gpu/ordinal.h"

#include <stdlib.h>
#include <sys/auxv.h>

#include "core/containers/hash.h"

static uint64_t mix(uint64_t hash, uint64_t value)
{
	hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15);
	return hash ^ hash >> 32;
}

static uint64_t mix_variable(uint64_t hash, const char *name)
{
	const char *value = getenv(name);

	return mix(hash, value ? hash_string(value) : 0);
}

uint64_t gpu_numbering(void)
{
	/* Two addresses that the kernel picks at random for each exec, and that a fork keeps. */
	uint64_t program = mix(mix(0, getauxval(AT_RANDOM)), getauxval(AT_SYSINFO_EHDR));

	return mix_variable(mix_variable(program, "CUDA_VISIBLE_DEVICES"), "CUDA_DEVICE_ORDER");
}
