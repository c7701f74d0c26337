/* Sends three squares through a map, on one ring. */
#include <err.h>
#include <stage.h>
#include <stdio.h>

#define NR_KEYS 3

static void must(int ret)
{
	if (ret < 0)
		errx(1, "%s", stage_last_error());
}

static void queue_key(struct stage_ring *ring, struct stage_map *map, int64_t key)
{
	int64_t square = key * key;
	struct stage_tensor tensor = { &square, .dtype = STAGE_INT64 };

	must(stage_prep_pop(stage_ring_get_sqe(ring), map, key, NULL));
	must(stage_prep_put(stage_ring_get_sqe(ring), map, key, &tensor, 1, NULL));
}

static void reap(struct stage_ring *ring)
{
	const struct stage_cqe *cqe;
	struct stage_tensor x;

	must(stage_ring_wait_cqe(ring, stage_deadline(60 * STAGE_SEC), &cqe));
	must(stage_cqe_result(ring, cqe));
	if (cqe->opcode == STAGE_OP_POP) {
		must(stage_cqe_view(ring, cqe, &x, 1));
		printf("key %d: %d\n", (int)cqe->key, (int)*(int64_t *)x.data);
	}
	stage_ring_cqe_seen(ring);
}

int main(void)
{
	const struct stage_field field = { .name = "x", .dtype = STAGE_INT64 };
	const struct stage_map_desc desc = { sizeof(desc), &field, 1 };
	struct stage_ring *ring;
	struct stage_ctx *ctx;
	struct stage_map *map;

	must(stage_open(NULL, NULL, &ctx)); /* hosts a server */
	must(stage_map_open(ctx, "squares", &desc, NULL, &map));
	must(stage_ring_new(ctx, 2 * NR_KEYS, &ring));
	for (int key = 1; key <= NR_KEYS; key++)
		queue_key(ring, map, key);
	must(stage_ring_submit(ring));
	while (stage_ring_in_flight(ring))
		reap(ring);
	stage_close(ctx); /* and its ring and map handle */
	return 0;
}
