/* A job with a private server and one key. It prints its endpoint, and ends with its input. */
#include <stage.h>
#include <stdio.h>

static int stage_notes(struct stage_ctx *ctx)
{
	const struct stage_string notes[] = { { "plain", 5 }, { "ends in\0", 8 } };
	const struct stage_field field = { .dtype = STAGE_STRING };
	uint64_t payload[8];
	struct stage_tensor tensor = { payload, STAGE_SHAPE(2), .dtype = STAGE_STRING };
	struct stage_map *map;

	tensor.nbytes = stage_strings_pack(notes, 2, payload, sizeof(payload));
	return stage_map_open(ctx, "notes", STAGE_OPTS(stage_map_desc, .fields = &field, .nr_fields = 1), NULL, &map) ?:
		       stage_put(map, 0, &tensor, 1, NULL);
}

int main(void)
{
	struct stage_ctx *ctx;

	if (stage_open(NULL, NULL, &ctx) || stage_notes(ctx)) {
		fprintf(stderr, "%s\n", stage_last_error());
		return 1;
	}
	puts(stage_endpoint(ctx));
	fflush(stdout);
	while (getchar() != EOF)
		;
	stage_close(ctx);
	return 0;
}
