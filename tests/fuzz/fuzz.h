/* What the fuzz targets share: reading the input, and a server of their own to aim at. */
#pragma once

#include <stage.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* A broken promise is a crash, which is what libFuzzer looks for. */
#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #condition))
__attribute__((noreturn)) void fuzz_fail(const char *file, int line, const char *condition);

/* Past its end, an input reads as zeros. */
struct input {
	const uint8_t *data;
	size_t size;
};

void take_bytes(struct input *input, void *dst, size_t len);
uint8_t take_byte(struct input *input);
uint64_t take_u64(struct input *input);

/* Hosts a small server under a generated name. */
struct stage_ctx *fuzz_server_start(void);
/* Once its clients have gone, checks that it still serves and has leaked nothing, and ends it. */
void fuzz_server_finish(struct stage_ctx *ctx);
