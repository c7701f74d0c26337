#include "describe.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "monitor/verdict.h"
#include "units.h"

const char *io_name(uint32_t io)
{
	return io == STAGE_IO_URING ? "io_uring" : io == STAGE_IO_EPOLL ? "epoll" : "unknown";
}

const char *map_state_name(const struct stage_map_stats *map)
{
	if (map->state & STAGE_STATE_ABORTED)
		return "aborted";
	return map->state & STAGE_STATE_FINISHED ? "finished" : "open";
}

const char *device_short_name(const char *name)
{
	const char *part = strstr(name, "/device:");

	return part ? part + strlen("/device:") : name;
}

char *field_label(const struct stage_map_desc *desc, unsigned int index)
{
	const char *name = desc && index < desc->nr_fields ? desc->fields[index].name : NULL;

	return name && *name ? format("%s", name) : format("%u", index);
}

char *join(char *list, const char *separator, char *word)
{
	char *longer;

	if (!list)
		return word;
	longer = format("%s%s%s", list, separator, word);
	free(list);
	free(word);
	return longer;
}

char *fields_text(const struct stage_map_desc *desc, uint64_t mask)
{
	char *text = NULL;

	for (; mask; mask &= mask - 1)
		text = join(text, ", ", field_label(desc, __builtin_ctzll(mask)));
	return text ?: format("none");
}

char *shape_text(const int64_t *shape, uint32_t ndim)
{
	char *text = NULL;

	for (uint32_t i = 0; i < ndim; i++)
		text = join(text, ",",
			    shape[i] == STAGE_ANY_DIM ? format("?") : format("%" PRId64, shape[i]));
	return text ?: format("scalar");
}

char *process_text(uint32_t pid, const char *host)
{
	return format("process %u%s%s", pid, *host ? " on " : "", host);
}

char *holder_text(const struct stage_holder_stats *holder)
{
	return holder->map[0] ? format("map %s", holder->map) :
				process_text(holder->pid, holder->host);
}

void table_add_keys(struct table *table, const struct stage_map_stats *map)
{
	if (map->capacity)
		table_add(table, "%" PRIu64 "/%" PRIu64, map_level(map), (uint64_t)map->capacity);
	else
		table_add_count(table, map_level(map));
}

void table_add_bytes(struct table *table, uint64_t bytes, uint64_t limit)
{
	if (limit)
		table_add(table, "%s/%s", size_text(bytes).text, size_text(limit).text);
	else
		table_add_size(table, bytes);
}

void print_server_line(FILE *out, const struct stage_server_stats *server)
{
	print_line(out, "%s: process %u, up %s, %s, %u client%s", server->endpoint, server->pid,
		   time_text(server->uptime).text, io_name(server->io), server->clients,
		   server->clients == 1 ? "" : "s");
}
