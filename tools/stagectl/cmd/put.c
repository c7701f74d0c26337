/* stagectl put: from files into a map. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../client.h"
#include "../files/archive.h"

/* Without a @key, the map picks one. */
static int submit(struct stage_map *map, const int64_t *key, const struct bindings *bindings,
		  const struct loaded *by_field)
{
	struct stage_opts opts = client_request_opts();
	struct stage_tensor tensors[STAGE_MAX_FIELDS];
	int64_t picked = 0;
	int status;

	bindings_select(bindings, &opts);
	for (unsigned int i = 0; i < bindings->nr; i++)
		tensors[i] = by_field[bindings->indices[i]].tensor;
	if (key)
		return check(stage_put(map, *key, tensors, bindings->nr, &opts));
	status = check(stage_append(map, tensors, bindings->nr, &opts, &picked));
	if (!status)
		printf("%" PRId64 "\n", picked);
	return status;
}

static int load(const struct binding *binding, struct loaded *loaded)
{
	if (binding->archive)
		return archive_load(binding, loaded);
	if (binding->raw && !all_files_are_raw() && archive_format_of(binding->path))
		notice("%s: field \"%s\" takes the file's bytes, not its arrays; "
		       "those go to the fields of their names if no field is given",
		       binding->path, binding->label);
	return load_tensor(binding, loaded);
}

static int load_and_submit(struct stage_map *map, const int64_t *key,
			   const struct bindings *bindings)
{
	struct loaded by_field[STAGE_MAX_FIELDS] = { 0 };
	int status = STATUS_DONE;

	for (unsigned int i = 0; i < bindings->nr && !status; i++)
		status = load(&bindings->items[i], &by_field[bindings->items[i].index]);
	status = status ?: submit(map, key, bindings, by_field);
	for (unsigned int i = 0; i < STAGE_MAX_FIELDS; i++)
		stage_buf_release(by_field[i].tensor.buf);
	return status;
}

/* @archive is zeros, and is opened if the operand is one. */
static int bind_operand(struct bindings *bindings, const struct stage_map *map, const char *operand,
			struct archive *archive)
{
	const struct stage_map_desc *desc = stage_map_describe(map);
	bool takes_bytes =
		bindings->nr < desc->nr_fields && desc->fields[bindings->nr].dtype == STAGE_UINT8;
	int status;

	if (all_files_are_raw() || !archive_format_of(operand) || operand_names_field(map, operand))
		return bindings_add_operand(bindings, map, operand);
	status = archive_open(archive, operand);
	if (status)
		return status;
	/* An archive that has nothing to do with the map's fields is a file like any other. */
	if (takes_bytes && !archive_names_a_field(archive, map))
		return bindings_add_operand(bindings, map, operand);
	return archive_bind(archive, bindings, map);
}

static int put_files(struct stage_map *map, const int64_t *key, char **files)
{
	/* Each operand takes a field at least, so one more than those is sure to fail. */
	struct archive archives[STAGE_MAX_FIELDS + 1] = { 0 };
	struct bindings bindings = { 0 };
	int status = STATUS_DONE;

	for (size_t i = 0; files[i] && !status; i++)
		status = bind_operand(&bindings, map, files[i], &archives[i]);
	status = status ?: load_and_submit(map, key, &bindings);
	for (size_t i = 0; i < ARRAY_SIZE(archives); i++)
		archive_close(&archives[i]);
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
	"With \"auto\" as KEY, the map picks the next one, and it is printed.\n",
	.options = { client_options, parking_options, binding_options },
	.min_operands = 3,
	.max_operands = ANY_NUMBER,
	.run = put,
};
