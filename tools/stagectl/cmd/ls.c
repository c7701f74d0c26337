/* stagectl ls: the maps of a server, and what they hold. */
#include "../client.h"
#include "../describe.h"
#include "../monitor/sample.h"
#include "../units.h"

static bool names_only;

static const struct option_def options[] = {
	{ "names", OPTION_FLAG, &names_only, NULL, "print only the names, one on each line" },
	{ NULL },
};

/* Spells a field as create's --field takes it. */
static char *field_spec(const struct stage_map_desc *desc, unsigned int index)
{
	const struct stage_field *field = &desc->fields[index];
	char *spec =
		join(field_label(desc, index), ":", format("%s", stage_dtype_name(field->dtype)));

	return field->shape ? join(spec, ":", shape_text(field->shape, field->ndim)) : spec;
}

/* Adds the options that have no column of their own to @text. */
static char *add_options(char *text, const struct stage_map_desc *desc)
{
	const struct stage_map_option *option;

	for (unsigned int i = 0; (option = stage_map_option_at(i)); i++) {
		uint64_t value = stage_map_option_get(desc, i);

		if (value && option->kind == STAGE_OPTION_TIME)
			text = join(text, " ",
				    format("%s=%s", option->name, time_text(value).text));
		else if (value && option->kind == STAGE_OPTION_CHOICE)
			text = join(text, " ",
				    format("%s=%s", option->name, option->choices[value]));
	}
	if (desc->max_deliveries)
		text = join(text, " ", format("max_deliveries=%u", desc->max_deliveries));
	for (unsigned int i = 0; i < desc->nr_groups; i++)
		text = join(text, i ? "," : " groups=", format("%s", desc->groups[i].name));
	return text;
}

static void add_fields(struct table *table, const char *name)
{
	struct stage_map *map = NULL;
	char *text = NULL;

	/* The map may have gone since it was listed. */
	if (!stage_map_open(client_ctx(), name, NULL, NULL, &map)) {
		const struct stage_map_desc *desc = stage_map_describe(map);

		for (unsigned int i = 0; i < desc->nr_fields; i++)
			text = join(text, " ", field_spec(desc, i));
		text = add_options(text, desc);
		stage_map_close(map);
	}
	table_give(table, text ?: format("?"));
}

static int show_table(const struct sample *sample)
{
	struct table table;

	table_init(&table, "MAP >KEYS >INCOMPLETE >BYTES ORDER STATE DEVICE FIELDS");
	for (size_t i = 0; i < sample->nr_maps; i++) {
		const struct stage_map_stats *map = &sample->maps[i];

		table_add(&table, "%s", map->name);
		table_add_keys(&table, map);
		table_add_count(&table, map->incomplete_keys);
		table_add_bytes(&table, map->bytes, map->memory_limit);
		table_add(&table, "%s", map->flags & STAGE_MAP_ORDERED ? "key" : "arrival");
		table_add(&table, "%s", map_state_name(map));
		table_add(&table, "%s", device_short_name(map->device));
		add_fields(&table, map->name);
	}
	table_finish(&table, stdout);
	return STATUS_DONE;
}

static int show_names(const struct sample *sample)
{
	for (size_t i = 0; i < sample->nr_maps; i++)
		print_line(stdout, "%s", sample->maps[i].name);
	return STATUS_DONE;
}

static int ls(char **operands)
{
	return sample_show(SAMPLE_MAPS, names_only ? show_names : show_table);
}

const struct command ls_command = {
	.name = "ls",
	.summary = "list the maps",
	.options = { client_options, options },
	.run = ls,
};
