#include "fuzz/fuzz.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/util.h"

void fuzz_fail(const char *file, int line, const char *condition)
{
	fprintf(stderr, "%s:%d: %s does not hold (%s)\n", file, line, condition,
		stage_last_error());
	abort();
}

void take_bytes(struct input *input, void *dst, size_t len)
{
	size_t have = min_u64(len, input->size);

	memset(dst, 0, len);
	memcpy(dst, input->data, have);
	input->data += have;
	input->size -= have;
}

uint8_t take_byte(struct input *input)
{
	uint8_t byte;

	take_bytes(input, &byte, sizeof(byte));
	return byte;
}

uint64_t take_u64(struct input *input)
{
	uint64_t value;

	take_bytes(input, &value, sizeof(value));
	return value;
}

struct stage_ctx *fuzz_server_start(void)
{
	struct stage_ctx *ctx;

	REQUIRE(!stage_open(NULL,
			    STAGE_OPTS(stage_open_opts,
				       .flags = STAGE_OPEN_NO_SPIN | STAGE_OPEN_RESTART,
				       .pool_limit = 256 << 10),
			    &ctx));
	return ctx;
}

void fuzz_server_finish(struct stage_ctx *ctx)
{
	struct stage_server_stats server = { sizeof(server) };
	struct stage_pool_stats pool = { sizeof(pool) };
	struct stage_map_stats map = { sizeof(map) };

	for (;; usleep(20)) {
		REQUIRE(!stage_server_stat(ctx, &server));
		if (server.clients == 1)
			break;
	}
	for (uint64_t cursor = 0; stage_next_map(ctx, &cursor, &map) > 0;) {
		REQUIRE(!map.handles && !map.leased_keys && !map.parked_puts && !map.parked_reads);
		REQUIRE(!stage_map_remove(ctx, map.name));
	}
	REQUIRE(stage_next_pool(ctx, &(uint64_t){ 0 }, &pool) == 1);
	REQUIRE(!pool.in_use && !pool.cached && !pool.buffers);
	stage_close(ctx);
}
