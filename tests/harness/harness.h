/*
 * The test harness, with kselftest's vocabulary and TAP output.
 *
 *	FIXTURE(file) { int fd; };
 *	FIXTURE_SETUP(file) { self->fd = open("/dev/null", O_RDONLY); ASSERT_LE(0, self->fd); }
 *	FIXTURE_TEARDOWN(file) { close(self->fd); }
 *	TEST_F(file, is_empty) { EXPECT_EQ(0, read(self->fd, &(char){ 0 }, 1)); }
 *	TEST_HARNESS_MAIN
 *
 * Each case runs in a process group of its own, which is killed when the case ends. A case passes
 * if it runs to its end with no failed check and no sanitizer report, in any of its threads or
 * forked children. What it prints becomes TAP diagnostics. STAGE_TEST_TIMEOUT_SCALE in the
 * environment multiplies every timeout, and -h lists the options. The checks are in check.h.
 */
#pragma once

#include "harness/check.h"
#include "harness/registry.h"

#define TEST_TIMEOUT_DEFAULT 30 /* seconds */

/* A body sees _metadata. A _SIGNAL case passes only if that signal kills it during its body. */
#define TEST(name)		    TH_TEST(name, 0, TEST_TIMEOUT_DEFAULT)
#define TEST_SIGNAL(name, signo)    TH_TEST(name, signo, TEST_TIMEOUT_DEFAULT)
#define TEST_TIMEOUT(name, seconds) TH_TEST(name, 0, seconds)

/* These bodies, setups and teardowns also see self, which starts as zeros, and variant. */
#define TEST_F(fixture, name)		       TH_TEST_F(fixture, name, 0, TEST_TIMEOUT_DEFAULT)
#define TEST_F_SIGNAL(fixture, name, signo)    TH_TEST_F(fixture, name, signo, TEST_TIMEOUT_DEFAULT)
#define TEST_F_TIMEOUT(fixture, name, seconds) TH_TEST_F(fixture, name, 0, seconds)

/* The types that self and variant point to. */
#define FIXTURE_DATA(fixture)	 struct th_data_##fixture
#define FIXTURE_VARIANT(fixture) struct th_params_##fixture

#define FIXTURE(fixture)                                                                \
	FIXTURE_VARIANT(fixture);                                                       \
	static struct th_fixture th_fixture_##fixture TH_UNUSED = { .name = #fixture }; \
	FIXTURE_DATA(fixture)

/* Optional. The body runs only if setup neither fails nor skips. */
#define FIXTURE_SETUP(fixture) TH_HOOK(fixture, setup)

/*
 * Optional. Runs in the case's process, if setup reached its end without skipping. It follows a
 * failed ASSERT in the main thread too, but not one in another thread, a signal or a timeout.
 */
#define FIXTURE_TEARDOWN(fixture) TH_HOOK(fixture, teardown)

/*
 * Like FIXTURE_TEARDOWN, but runs in another process, however the body ended. For it, self lies
 * in shared memory: keep names there, not pointers or descriptors.
 */
#define FIXTURE_TEARDOWN_PARENT(fixture) TH_HOOK(fixture, teardown_parent)

/* Followed by an initialiser. Each of the fixture's tests runs once for each variant. */
#define FIXTURE_VARIANT_ADD(fixture, variant)                                                  \
	static const FIXTURE_VARIANT(fixture) th_params_##fixture##__##variant;                \
	static struct th_variant th_variant_##fixture##__##variant = {                         \
		.name = #variant,                                                              \
		.params = &th_params_##fixture##__##variant,                                   \
	};                                                                                     \
	TH_AT_START(th_add_variant_##fixture##__##variant,                                     \
		    th_add_variant(&th_fixture_##fixture, &th_variant_##fixture##__##variant)) \
	static const FIXTURE_VARIANT(fixture) th_params_##fixture##__##variant =

/* This case must fail a check. If it passes, crashes or hangs, the run fails. */
#define XFAIL_ADD(fixture, variant, name)                                                          \
	static struct th_xfail th_xfail_##fixture##__##variant##__##name;                          \
	TH_AT_START(th_add_xfail_##fixture##__##variant##__##name,                                 \
		    th_add_xfail(&th_variant_##fixture##__##variant, &th_test_##fixture##__##name, \
				 &th_xfail_##fixture##__##variant##__##name))                      \
	struct th_xfail

#define TEST_HARNESS_MAIN                   \
	int main(int argc, char **argv)     \
	{                                   \
		return th_main(argc, argv); \
	}

/* For a program with its own main(): runs the cases, or skips them all. Return the result. */
int th_main(int argc, char **argv);
int th_skip_program(const char *reason);
