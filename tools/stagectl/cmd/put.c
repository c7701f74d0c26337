/* stagectl put: from files into a map. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../client.h"
#include "../files/load.h"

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

static int load_and_submit(struct stage_map *map, const int64_t *key,
			   const struct bindings *bindings)
{
	struct loaded by_field[STAGE_MAX_FIELDS] = { 0 };
	int status = STATUS_DONE;

	for (unsigned int i = 0; i < bindings->nr && !status; i++)
		status = load_tensor(&bindings->items[i], &by_field[bindings->items[i].index]);
	status = status ?: submit(map, key, bindings, by_field);
	for (unsigned int i = 0; i < STAGE_MAX_FIELDS; i++)
		stage_buf_release(by_field[i].tensor.buf);
	return status;
}

static int put(char **operands)
{
	bool automatic = strcmp(operands[1], "auto") == 0;
	struct stage_map *map = NULL;
	struct bindings bindings;
	int64_t key = 0;
	int status = automatic ? STATUS_DONE : parse_key(operands[1], &key);

	status = status ?: client_open_map(operands[0], NULL, &map);
	status = status ?: bindings_parse(&bindings, map, operands + 2);
	return status ?: load_and_submit(map, automatic ? NULL : &key, &bindings);
}

const struct command put_command = {
	.name = "put",
	.operands = "MAP KEY FIELD=FILE...",
	.summary = "give some or all fields of a key",
	.details = BINDING_DETAILS
	"With \"auto\" as KEY, the map picks the next one, and it is printed.\n",
	.options = { client_options, parking_options, binding_options },
	.min_operands = 3,
	.max_operands = ANY_NUMBER,
	.run = put,
};
