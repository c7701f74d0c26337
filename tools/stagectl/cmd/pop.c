/* stagectl pop and popitem. The key is only leased until its files are safe. */
#include <inttypes.h>
#include <stdlib.h>

#include "../client.h"
#include "../describe.h"
#include "../files/export.h"

static bool discard_rest;
static uint64_t count = NOT_GIVEN, min_count, linger;

static const struct option_def options[] = {
	{ "discard-rest", OPTION_FLAG, &discard_rest, NULL,
	  "drop the fields that have no file too" },
	{ NULL },
};

static const struct option_def batch_options[] = {
	{ "count", OPTION_COUNT, &count, "N", "pop a batch of up to N keys, a row for each", 'c' },
	{ "min-count", OPTION_COUNT, &min_count, "N", "wait for so many (1)" },
	{ "linger", OPTION_TIME, &linger, "TIME", "and then this long for the rest (0)" },
	{ NULL },
};

static int deliver(struct stage_map *map, struct exporter *exporter,
		   const struct stage_tuple *leased, bool tell_key)
{
	int status = exporter_write(exporter, leased) ?: exporter_await_readers(exporter);

	if (!status && tell_key)
		status = exporter_print_keys(exporter, &leased->key, 1);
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

/* Goes on after a failure, since the files hold the other keys too. */
static int ack_all(struct stage_map *map, struct stage_tuple **tuples, uint32_t nr)
{
	int status = STATUS_DONE;

	for (uint32_t i = 0; i < nr; i++)
		if (stage_ack(map, tuples[i]->token))
			status = failure("key %" PRId64 " is written, but: %s", tuples[i]->key,
					 stage_last_error());
	return status;
}

static int deliver_batch(struct stage_map *map, struct exporter *exporter,
			 const struct stage_batch *batch)
{
	struct stage_tuple **tuples = must(calloc(batch->nr_keys, sizeof(struct stage_tuple *)));
	int status = STATUS_DONE;

	for (uint32_t i = 0; i < batch->nr_keys && !status; i++)
		status = check(stage_batch_tuple(batch, i, &tuples[i]));
	if (!status)
		status = exporter_write_rows(exporter, (const struct stage_tuple **)tuples,
					     batch->nr_keys);
	if (!status)
		status = exporter_await_readers(exporter);
	if (!status)
		status = exporter_print_keys(exporter, batch->keys, batch->nr_keys);
	if (!status)
		status = ack_all(map, tuples, batch->nr_keys);
	else if (!stage_return_batch(map, batch))
		notice("the batch stays in the map");
	for (uint32_t i = 0; i < batch->nr_keys; i++)
		stage_tuple_release(tuples[i]);
	free(tuples);
	return status;
}

static int pop_batch_into(struct stage_map *map, const struct bindings *bindings)
{
	const struct stage_batch_terms terms = { count, min_count, linger };
	struct stage_opts opts = client_request_opts();
	struct stage_batch *batch = NULL;
	struct exporter exporter;
	int status = exporter_open(&exporter, bindings);

	opts.flags |= STAGE_TO_HOST;
	if (!status)
		status = check(stage_lease_many(map, &terms, &opts, &batch));
	if (batch)
		status = deliver_batch(map, &exporter, batch);
	stage_batch_release(batch);
	exporter_close(&exporter);
	return status;
}

/* A batch, and a group, cannot leave some of their fields in the map. */
static int check_none_is_lost(const struct stage_map *map, const struct bindings *bindings)
{
	const struct stage_map_desc *desc = stage_map_describe(map);
	uint64_t unwritten = client_readable_fields(map) & ~bindings->mask;
	char *names;

	if (discard_rest || !unwritten || (count == NOT_GIVEN && !client_reads_as_group()))
		return STATUS_DONE;
	names = fields_text(desc, unwritten);
	notice("this pop also takes %s: name a file for each, or give --discard-rest", names);
	free(names);
	return STATUS_USAGE;
}

static int pop_from(const char *name, const int64_t *key, char **files)
{
	struct stage_map *map = NULL;
	struct bindings bindings;
	int status;

	if (!*files && !discard_rest)
		return misuse("name a FIELD=FILE to write, or drop the key with --discard-rest");
	status = client_open_reader(name, &map) ?: exporter_bind(&bindings, map, files);
	status = status ?: bindings_add_offsets(&bindings, map, count != NOT_GIVEN);
	status = status ?: check_none_is_lost(map, &bindings);
	if (status)
		return status;
	return count == NOT_GIVEN ? pop_into(map, key, &bindings) : pop_batch_into(map, &bindings);
}

static int pop(char **operands)
{
	int64_t key;

	return parse_key(operands[1], &key) ?: pop_from(operands[0], &key, operands + 2);
}

static int popitem(char **operands)
{
	if (count == NOT_GIVEN && (min_count || linger))
		return misuse("--min-count and --linger need --count");
	if (count != NOT_GIVEN && (!count || count > STAGE_MAX_BATCH || min_count > count))
		return misuse("--count must be from 1, or --min-count, to %d", STAGE_MAX_BATCH);
	return pop_from(operands[0], NULL, operands + 1);
}

#define POP_DETAILS                                                                        \
	BINDING_DETAILS                                                                    \
	"Nothing leaves the map until every file is on the disk and every pipe has been\n" \
	"read. Fields that have no file stay in the map, but for a group or a batch.\n"

const struct command pop_command = {
	.name = "pop",
	.operands = "MAP KEY FIELD=FILE...",
	.summary = "wait for a key, and take fields of it",
	.details = POP_DETAILS,
	.options = { client_options, parking_options, binding_options, reader_options, options },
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
	.options = { client_options, parking_options, binding_options, reader_options, options,
		     batch_options, ragged_options },
	.min_operands = 1,
	.max_operands = ANY_NUMBER,
	.run = popitem,
};
