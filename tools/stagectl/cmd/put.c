/* stagectl put: from files into a map. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../client.h"
#include "../files/import.h"

static bool batch;

static const struct option_def options[] = {
	{ "batch", OPTION_FLAG, &batch, NULL, "a key for each row of the arrays, from KEY on" },
	{ NULL },
};

/* Without a @key, the map picks one. */
static int put_one(struct stage_map *map, const int64_t *key, struct importer *importer)
{
	struct stage_opts opts = client_request_opts();
	struct stage_tensor tensors[STAGE_MAX_FIELDS];
	unsigned int nr = importer->bindings.nr;
	int status = importer_load(importer, tensors);
	int64_t picked = 0;

	if (status)
		return status;
	bindings_select(&importer->bindings, &opts);
	if (key)
		return check(stage_put(map, *key, tensors, nr, &opts));
	status = check(stage_append(map, tensors, nr, &opts, &picked));
	if (!status)
		printf("%" PRId64 "\n", picked);
	return status;
}

static int put_rows(struct stage_map *map, const int64_t *first, struct importer *importer)
{
	struct stage_opts opts = client_request_opts();
	struct stage_column columns[STAGE_MAX_FIELDS];
	uint32_t nr_rows = 0, stored = 0;
	int status = importer_load_columns(importer, columns, &nr_rows);
	int64_t *keys = NULL;

	if (status)
		return status;
	if (first && *first > INT64_MAX - (nr_rows - 1))
		return failure("%u keys from %" PRId64 " on go past the largest", nr_rows, *first);
	if (first)
		keys = must(calloc(nr_rows, sizeof(*keys)));
	for (uint32_t i = 0; first && i < nr_rows; i++)
		keys[i] = *first + i;
	bindings_select(&importer->bindings, &opts);
	status = check(stage_put_batch(map, keys, nr_rows, columns, importer->bindings.nr, &opts,
				       &stored));
	if (status && stored)
		notice("the first %u of the %u rows were stored", stored, nr_rows);
	free(keys);
	return status;
}

static int put_files(struct stage_map *map, const int64_t *key, char **files)
{
	struct importer importer = { 0 };
	int status = STATUS_DONE;

	for (; *files && !status; files++)
		status = importer_bind(&importer, map, *files);
	if (!status)
		status = bindings_add_offsets(&importer.bindings, map, batch);
	if (!status)
		status = batch ? put_rows(map, key, &importer) : put_one(map, key, &importer);
	importer_close(&importer);
	return status;
}

static int put(char **operands)
{
	bool automatic = strcmp(operands[1], "auto") == 0;
	struct stage_map *map = NULL;
	int64_t key = 0;
	int status = automatic ? STATUS_DONE : parse_key(operands[1], &key);

	status = status ?: client_open_map(operands[0], NULL, &map);
	return status ?: put_files(map, automatic ? NULL : &key, operands + 2);
}

const struct command put_command = {
	.name = "put",
	.operands = "MAP KEY FIELD=FILE...",
	.summary = "give some or all fields of a key",
	.details = BINDING_DETAILS
	"An .npz or .safetensors file without \"FIELD=\" fills the fields of its names.\n"
	"With \"auto\" as KEY, the map picks the next one, and it is printed\n"
	"unless --batch is given.\n",
	.options = { client_options, parking_options, binding_options, options, ragged_options },
	.min_operands = 3,
	.max_operands = ANY_NUMBER,
	.run = put,
};
