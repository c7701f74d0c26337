/* stagectl get and latest: from a map into files, leaving the map as it is. */
#include "../client.h"
#include "../describe.h"
#include "../files/export.h"

static const char *after;

static const struct option_def latest_options[] = {
	{ "after", OPTION_TEXT, &after, "KEY", "wait for a larger key than this" },
	{ NULL },
};

static int describe_tuple(const struct stage_map *map, const struct stage_tuple *tuple)
{
	struct table table;

	table_init(&table, "FIELD DTYPE SHAPE >BYTES");
	for (uint32_t i = 0; i < tuple->nr_tensors; i++) {
		const struct stage_tensor *tensor = &tuple->tensors[i];
		bool missing = tensor->flags & STAGE_TENSOR_MISSING;

		table_give(&table, field_label(stage_map_describe(map), tensor->field));
		table_add(&table, "%s", missing ? "missing" : stage_dtype_name(tensor->dtype));
		table_give(&table, missing ? format("-") : shape_text(tensor->shape, tensor->ndim));
		table_add_count(&table, tensor->nbytes);
	}
	table_finish(&table, stdout);
	return STATUS_DONE;
}

/* With @newest, @key is the least that will do. */
static int get_into(struct stage_map *map, int64_t key, bool newest,
		    const struct bindings *bindings)
{
	struct stage_opts opts = client_request_opts();
	struct stage_tuple *tuple = NULL;
	struct exporter exporter;
	int status = exporter_open(&exporter, bindings);

	bindings_select(bindings, &opts);
	opts.flags |= STAGE_TO_HOST;
	if (!status)
		status = check(newest ? stage_latest(map, key, &opts, &tuple) :
					stage_get(map, key, &opts, &tuple));
	if (tuple)
		status = exporter_write(&exporter, tuple);
	if (tuple && !status && newest)
		status = exporter_print_keys(&exporter, &tuple->key, 1);
	else if (tuple && !bindings->nr)
		status = describe_tuple(map, tuple);
	stage_tuple_release(tuple);
	exporter_close(&exporter);
	return status;
}

static int get_from(const char *name, int64_t key, bool newest, char **files)
{
	struct stage_map *map = NULL;
	struct bindings bindings;
	int status = client_open_reader(name, &map) ?: exporter_bind(&bindings, map, files);

	return status ?: get_into(map, key, newest, &bindings);
}

static int get(char **operands)
{
	int64_t key;

	return parse_key(operands[1], &key) ?: get_from(operands[0], key, false, operands + 2);
}

static int latest(char **operands)
{
	int64_t key = INT64_MIN;

	if (after && parse_key(after, &key))
		return STATUS_USAGE;
	if (key == INT64_MAX)
		return misuse("--after: no key is larger than %s", after);
	return get_from(operands[0], after ? key + 1 : key, true, operands + 1);
}

const struct command get_command = {
	.name = "get",
	.operands = "MAP KEY [FIELD=FILE]...",
	.summary = "wait for a key, and copy fields of it",
	.details = BINDING_DETAILS "With no file, it prints each field's dtype and shape.\n",
	.options = { client_options, parking_options, binding_options, reader_options },
	.min_operands = 2,
	.max_operands = ANY_NUMBER,
	.run = get,
};

const struct command latest_command = {
	.name = "latest",
	.operands = "MAP [FIELD=FILE]...",
	.summary = "wait for a key, print the largest, and copy fields of it",
	.details = BINDING_DETAILS
	"The key goes to standard error if an array goes to standard output.\n",
	.options = { client_options, parking_options, binding_options, reader_options,
		     latest_options },
	.min_operands = 1,
	.max_operands = ANY_NUMBER,
	.run = latest,
};
