/* stagectl get: from a map into files, leaving the map as it is. */
#include "../client.h"
#include "../describe.h"
#include "../files/export.h"

static int describe_tuple(const struct stage_map *map, const struct stage_tuple *tuple)
{
	struct table table;

	table_init(&table, "FIELD DTYPE SHAPE >BYTES");
	for (uint32_t i = 0; i < tuple->nr_tensors; i++) {
		const struct stage_tensor *tensor = &tuple->tensors[i];

		table_give(&table, field_label(stage_map_describe(map), tensor->field));
		table_add(&table, "%s", stage_dtype_name(tensor->dtype));
		table_give(&table, shape_text(tensor->shape, tensor->ndim));
		table_add_count(&table, tensor->nbytes);
	}
	table_finish(&table, stdout);
	return STATUS_DONE;
}

static int get_into(struct stage_map *map, int64_t key, const struct bindings *bindings)
{
	struct stage_opts opts = client_request_opts();
	struct stage_tuple *tuple = NULL;
	struct exporter exporter;
	int status = exporter_open(&exporter, bindings);

	bindings_select(bindings, &opts);
	opts.flags |= STAGE_TO_HOST;
	status = status ?: check(stage_get(map, key, &opts, &tuple));
	if (tuple)
		status = bindings->nr ? exporter_write(&exporter, tuple) :
					describe_tuple(map, tuple);
	stage_tuple_release(tuple);
	exporter_close(&exporter);
	return status;
}

static int get(char **operands)
{
	struct stage_map *map = NULL;
	struct bindings bindings;
	int64_t key;
	int status = parse_key(operands[1], &key) ?: client_open_map(operands[0], NULL, &map);

	status = status ?: bindings_parse(&bindings, map, operands + 2);
	return status ?: get_into(map, key, &bindings);
}

const struct command get_command = {
	.name = "get",
	.operands = "MAP KEY [FIELD=FILE]...",
	.summary = "wait for a key, and copy fields of it",
	.details = BINDING_DETAILS "With no file, it prints each field's dtype and shape.\n",
	.options = { client_options, parking_options, binding_options },
	.min_operands = 2,
	.max_operands = ANY_NUMBER,
	.run = get,
};
