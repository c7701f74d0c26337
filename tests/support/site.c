#include "support/site.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

void site_make(TH_CASE, struct site *site, bool file)
{
	/* Not $TMPDIR, which may be too long for a socket's address. */
	*site = (struct site){ "/tmp/libstage-test-XXXXXX" };
	ASSERT_TRUE(mkdtemp(site->folder));
	ASSERT_EQ(0, chmod(site->folder, 0755));
	if (file)
		snprintf(site->endpoint, sizeof(site->endpoint), "%s/socket", site->folder);
	else
		endpoint_make_up(site->endpoint, sizeof(site->endpoint));
}

void site_remove(TH_CASE, const struct site *site)
{
	if (site->endpoint[0] == '/')
		remove(site->endpoint);
	EXPECT_EQ(0, rmdir(site->folder));
}

struct stage_ctx *site_host(TH_CASE, const struct site *site)
{
	struct stage_ctx *ctx = NULL;

	ASSERT_OK(stage_open(site->endpoint, LISTEN(), &ctx));
	return ctx;
}

struct stage_ctx *site_connect(TH_CASE, const struct site *site)
{
	struct stage_ctx *ctx = NULL;

	ASSERT_OK(stage_open(site->endpoint, NULL, &ctx));
	return ctx;
}
