#include "progress.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "units.h"

#define QUIET_FOR (300 * STAGE_MSEC)

static uint64_t quiet_until;
static int width; /* of the line on the screen */

void progress_clear(void)
{
	if (width)
		fprintf(stderr, "\r%*s\r", width, "");
	width = 0;
	quiet_until = 0;
}

void progress_show(const struct stage_snapshot_status *status)
{
	const char *verb = status->flags & STAGE_SNAPSHOT_RESTORE ? "restoring" : "saving";
	int len;

	if (status->flags & STAGE_SNAPSHOT_ENDED) {
		progress_clear();
		return;
	}
	quiet_until = quiet_until ?: stage_deadline(QUIET_FOR);
	if (stage_deadline(0) < quiet_until || !isatty(STDERR_FILENO))
		return;
	if (status->total)
		len = fprintf(stderr, "\r%s: %3.0f%%, %5s of %s", verb,
			      100.0 * (double)status->done / (double)status->total,
			      size_text(status->done).text, size_text(status->total).text);
	else
		len = fprintf(stderr, "\r%s:", verb);
	width = len > width ? len : width;
}

char *contents_text(uint64_t maps, uint64_t keys, uint64_t bytes)
{
	return format("%" PRIu64 " map%s with %" PRIu64 " key%s (%s)", maps, maps == 1 ? "" : "s",
		      keys, keys == 1 ? "" : "s", size_text(bytes).text);
}

char *progress_summary(const struct stage_snapshot_status *status)
{
	char *contents = contents_text(status->maps, status->keys, status->total);
	char *text = format("%s %s", status->flags & STAGE_SNAPSHOT_RESTORE ? "restored" : "saved",
			    contents);

	free(contents);
	return text;
}
