/* stagectl pop and popitem. The key is only leased until its files are safe. */
#include <inttypes.h>
#include <stdio.h>

#include "../client.h"
#include "../files/export.h"

static bool discard_rest;

static const struct option_def options[] = {
	{ "discard-rest", OPTION_FLAG, &discard_rest, NULL,
	  "drop the fields that have no file too" },
	{ NULL },
};

static int print_key(const struct exporter *exporter, int64_t key)
{
	fprintf(exporter_uses_stdout(exporter) ? stderr : stdout, "%" PRId64 "\n", key);
	return flush_stdout();
}

static int deliver(struct stage_map *map, struct exporter *exporter,
		   const struct stage_tuple *leased, bool tell_key)
{
	int status = exporter_write(exporter, leased) ?: exporter_await_readers(exporter);

	if (!status && tell_key)
		status = print_key(exporter, leased->key);
	if (!status && stage_ack(map, leased->token))
		return failure("the output is written, but: %s", stage_last_error());
	if (status && !stage_nack(map, leased->token))
		notice("key %" PRId64 " stays in the map", leased->key);
	return status;
}

/* With a NULL @key, takes the next key. */
static int pop_into(struct stage_map *map, const int64_t *key, const struct bindings *bindings)
{
	struct stage_opts opts = client_request_opts();
	struct stage_tuple *leased = NULL;
	struct exporter exporter;
	int status = exporter_open(&exporter, bindings);

	opts.flags |= STAGE_TO_HOST;
	if (!discard_rest) {
		opts.flags |= STAGE_AS_POP;
		bindings_select(bindings, &opts);
	}
	if (!status)
		status = check(key ? stage_lease(map, *key, &opts, &leased) :
				     stage_leaseitem(map, &opts, &leased));
	if (leased)
		status = deliver(map, &exporter, leased, !key);
	stage_tuple_release(leased);
	exporter_close(&exporter);
	return status;
}

static int pop_from(const char *name, const int64_t *key, char **files)
{
	struct stage_map *map = NULL;
	struct bindings bindings;
	int status;

	if (!*files && !discard_rest)
		return misuse("name a FIELD=FILE to write, or drop the key with --discard-rest");
	status = client_open_map(name, NULL, &map) ?: bindings_parse(&bindings, map, files);
	return status ?: pop_into(map, key, &bindings);
}

static int pop(char **operands)
{
	int64_t key;

	return parse_key(operands[1], &key) ?: pop_from(operands[0], &key, operands + 2);
}

static int popitem(char **operands)
{
	return pop_from(operands[0], NULL, operands + 1);
}

#define POP_DETAILS                                                                        \
	BINDING_DETAILS                                                                    \
	"Nothing leaves the map until every file is on the disk and every pipe has been\n" \
	"read. Fields that have no file stay in the map.\n"

const struct command pop_command = {
	.name = "pop",
	.operands = "MAP KEY FIELD=FILE...",
	.summary = "wait for a key, and take fields of it",
	.details = POP_DETAILS,
	.options = { client_options, parking_options, binding_options, options },
	.min_operands = 2,
	.max_operands = ANY_NUMBER,
	.run = pop,
};

const struct command popitem_command = {
	.name = "popitem",
	.operands = "MAP FIELD=FILE...",
	.summary = "pop the next key, and print it",
	.details =
		POP_DETAILS "The key goes to standard error if an array goes to standard output.\n",
	.options = { client_options, parking_options, binding_options, options },
	.min_operands = 1,
	.max_operands = ANY_NUMBER,
	.run = popitem,
};
