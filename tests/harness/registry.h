/* How the macros of harness.h describe tests and register them before main() starts. */
#pragma once

#include <stddef.h>

struct __test_metadata;

typedef void th_step_fn(struct __test_metadata *_metadata, void *self, const void *variant);

struct th_xfail {
	const struct th_test *test;
	struct th_xfail *next;
};

struct th_variant {
	const char *name;
	const void *params;
	struct th_xfail *xfails;
	struct th_variant *next;
};

struct th_fixture {
	const char *name;
	th_step_fn *setup;
	th_step_fn *teardown;
	th_step_fn *teardown_parent;
	struct th_variant *variants;
};

struct th_test {
	const char *name;
	const struct th_fixture *fixture;
	th_step_fn *body;
	size_t self_size;
	int signal;
	double timeout;
	struct th_test *next;
};

extern const struct th_fixture th_global_fixture;

void th_add_test(struct th_test *test);
void th_add_variant(struct th_fixture *fixture, struct th_variant *variant);
void th_add_xfail(struct th_variant *variant, const struct th_test *test, struct th_xfail *xfail);
const struct th_test *th_first_test(void);

#define TH_UNUSED __attribute__((unused))

#define TH_AT_START(fn, statement)                        \
	__attribute__((constructor)) static void fn(void) \
	{                                                 \
		statement;                                \
	}

#define TH_PLAIN_PARAMS struct __test_metadata *_metadata TH_UNUSED
#define TH_FIXTURE_PARAMS(fixture)                                 \
	TH_PLAIN_PARAMS, struct th_data_##fixture *self TH_UNUSED, \
		const struct th_params_##fixture *variant TH_UNUSED

/* Declares @fn, and a th_step_fn named @fn##_step that calls it with the given arguments. */
#define TH_STEP(fn, params, ...)                                     \
	static void fn(params);                                      \
	static void fn##_step(TH_PLAIN_PARAMS, void *self TH_UNUSED, \
			      const void *variant TH_UNUSED)         \
	{                                                            \
		fn(__VA_ARGS__);                                     \
	}

#define TH_REGISTER(id, label, owner, size, signo, seconds) \
	static struct th_test th_test_##id = {              \
		.name = (label),                            \
		.fixture = &(owner),                        \
		.body = id##_step,                          \
		.self_size = (size),                        \
		.signal = (signo),                          \
		.timeout = (seconds),                       \
	};                                                  \
	TH_AT_START(th_add_test_##id, th_add_test(&th_test_##id))

#define TH_TEST(name, signo, seconds)                                            \
	TH_STEP(global__##name, TH_PLAIN_PARAMS, _metadata)                      \
	TH_REGISTER(global__##name, #name, th_global_fixture, 0, signo, seconds) \
	static void global__##name(TH_PLAIN_PARAMS)

#define TH_TEST_F(fixture, name, signo, seconds)                                         \
	TH_STEP(fixture##__##name, TH_FIXTURE_PARAMS(fixture), _metadata, self, variant) \
	TH_REGISTER(fixture##__##name, #name, th_fixture_##fixture,                      \
		    sizeof(struct th_data_##fixture), signo, seconds)                    \
	static void fixture##__##name(TH_FIXTURE_PARAMS(fixture))

#define TH_HOOK(fixture, hook)                                                               \
	TH_STEP(th_##hook##_##fixture, TH_FIXTURE_PARAMS(fixture), _metadata, self, variant) \
	TH_AT_START(th_add_##hook##_##fixture,                                               \
		    th_fixture_##fixture.hook = th_##hook##_##fixture##_step)                \
	static void th_##hook##_##fixture(TH_FIXTURE_PARAMS(fixture))
