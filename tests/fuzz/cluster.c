/* Cluster descriptions. Each task that is read can be found by its name, and has an address. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fuzz/fuzz.h"
#include "net/address.h"

static void check_task(const struct cluster *cluster, const struct cluster_task *task)
{
	const struct cluster_task *found;
	struct address address;
	stage_device_text name;

	REQUIRE(!stage_device_name_full(task->name.job, task->name.replica, task->name.task, "CPU",
					0, name));
	REQUIRE(!cluster_find_task(cluster, name, &found) && found == task);
	REQUIRE(endpoint_kind(task->endpoint) == ENDPOINT_URL &&
		!address_parse(&address, task->endpoint));
}

static void check_text(const char *text)
{
	struct cluster cluster;
	stage_device_text name;

	if (cluster_read(NULL, text, &cluster)) {
		REQUIRE(!cluster.tasks && strstr(stage_last_error(), "TF_CONFIG"));
		return;
	}
	for (size_t i = 0; i < cluster.nr_tasks; i++)
		check_task(&cluster, &cluster.tasks[i]);
	REQUIRE(!cluster.own.job[0] ||
		!stage_device_name_full(cluster.own.job, 0, cluster.own.task, "CPU", 0, name));
	free(cluster.tasks);
}

/* Jansson is not instrumented and gives no guidance, so the input is also tried in each place. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const char *const frames[][2] = {
		{ "", "" },
		{ "{\"cluster\": {\"w\": ", "}}" },
		{ "{\"cluster\": {\"w\": [\"", "\"]}}" },
		{ "{\"cluster\": {\"", "\": [\"a:1\"]}}" },
		{ "{\"cluster\": {\"w\": {\"1\": \"a:1\", \"", "\": \"b:1\"}}}" },
		{ "{\"task\": {\"type\": \"w\", \"index\": ", "}}" },
	};
	char *input = strndup((const char *)data, size);

	REQUIRE(input);
	for (size_t i = 0; i < ARRAY_SIZE(frames); i++) {
		char *text;

		REQUIRE(asprintf(&text, "%s%s%s", frames[i][0], input, frames[i][1]) >= 0);
		check_text(text);
		free(text);
	}
	free(input);
	return 0;
}
