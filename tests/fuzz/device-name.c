/* The device-name parsers. Whatever parses must print, and parse back to the same. */
#include <stdlib.h>
#include <string.h>

#include "fuzz/fuzz.h"

static void check_name(const struct stage_device_name *name)
{
	struct stage_device_name again;
	stage_device_text text;

	REQUIRE(stage_device_name_print(name, text) >= 0);
	REQUIRE(!stage_device_name_parse(text, &again));
	REQUIRE(stage_device_name_is_specification(name, &again));
	REQUIRE(stage_device_name_is_specification(&again, name));
	REQUIRE(!stage_device_name_merge(&again, name, 0));
}

static void check_spec(struct stage_device_spec *spec)
{
	stage_device_text text, again;

	REQUIRE(stage_device_spec_print(spec, text) >= 0);
	REQUIRE(!stage_device_spec_parse(text, spec));
	REQUIRE(stage_device_spec_print(spec, again) >= 0);
	REQUIRE(strcmp(text, again) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char *text = strndup((const char *)data, size);
	struct stage_device_name name;
	struct stage_device_spec spec;

	REQUIRE(text);
	if (!stage_device_name_parse(text, &name))
		check_name(&name);
	if (!stage_device_name_parse_local(text, &name))
		check_name(&name);
	if (!stage_device_spec_parse(text, &spec))
		check_spec(&spec);
	free(text);
	return 0;
}
