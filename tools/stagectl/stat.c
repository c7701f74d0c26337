/* stagectl stat: a server's counters. */
#include "stat.h"

#include "client.h"

static int show_stat(char **operands)
{
	return snapshot_show(SNAPSHOT_MAPS | SNAPSHOT_RINGS | SNAPSHOT_POOLS | SNAPSHOT_HOLDERS,
			     stat_print_tables);
}

const struct command stat_command = {
	.name = "stat",
	.summary = "show the counters of maps, rings and pools",
	.options = { client_options },
	.run = show_stat,
};
