#include "harness/registry.h"

const struct th_fixture th_global_fixture = { .name = "global" };

static struct th_test *tests;
static struct th_test **tests_end = &tests;

void th_add_test(struct th_test *test)
{
	*tests_end = test;
	tests_end = &test->next;
}

void th_add_variant(struct th_fixture *fixture, struct th_variant *variant)
{
	struct th_variant **end = &fixture->variants;

	while (*end)
		end = &(*end)->next;
	*end = variant;
}

void th_add_xfail(struct th_variant *variant, const struct th_test *test, struct th_xfail *xfail)
{
	xfail->test = test;
	xfail->next = variant->xfails;
	variant->xfails = xfail;
}

const struct th_test *th_first_test(void)
{
	return tests;
}
