/* Cases that end in every possible way, most of them badly. test-harness.sh judges the verdicts. */
#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness/harness.h"

#define SHORT_TIMEOUT 0.05

__attribute__((noreturn)) static void hang(void)
{
	for (;;)
		pause();
}

static void *fail_assertion(void *arg)
{
	struct __test_metadata *_metadata = arg;

	ASSERT_EQ(1, 2);
	puts("carried on");
	return NULL;
}

static void in_thread(void *(*fn)(void *), void *arg)
{
	pthread_t thread;

	if (pthread_create(&thread, NULL, fn, arg) == 0)
		pthread_join(thread, NULL);
}

/* Throws the child's status away, as a careless test would. */
static void in_child(void *(*fn)(void *), void *arg)
{
	if (fork() == 0) {
		fn(arg);
		_exit(0);
	}
	wait(NULL);
}

static void leave_child(void)
{
	pid_t pid = fork();

	if (pid == 0)
		hang();
	printf("child %d\n", pid);
}

TEST(passes)
{
	EXPECT_EQ(1, 1)
	{
		puts("block ran");
	}
}

TEST(assertion)
{
	int answer = 41;

	ASSERT_EQ(42, answer)
	{
		TH_LOG("block ran");
	}
	puts("carried on");
}

TEST(expectation)
{
	EXPECT_EQ(-1, UINT64_MAX)
	{
		TH_LOG("block ran");
	}
	puts("carried on");
}

TEST(every_check_fails)
{
	EXPECT_NE(1, 1);
	EXPECT_LT(1, 1);
	EXPECT_LT(0U, -1);
	EXPECT_LE(2, 1);
	EXPECT_GT(1, 1);
	EXPECT_GE(1, 2);
	EXPECT_GE(NAN, 1);
	EXPECT_EQ(1, 1.5);
	EXPECT_NULL(_metadata);
	EXPECT_TRUE(0);
	EXPECT_FALSE(UINT64_C(1) << 40);
	EXPECT_STREQ("a", "b");
	EXPECT_STREQ("a", NULL);
	EXPECT_STRNE("a", "a");
}

TEST(in_helper)
{
	fail_assertion(_metadata);
}

TEST(in_thread)
{
	in_thread(fail_assertion, _metadata);
}

TEST(in_child)
{
	in_child(fail_assertion, _metadata);
}

TEST(crashes)
{
	raise(SIGSEGV);
}

TEST_TIMEOUT(hangs, SHORT_TIMEOUT)
{
	hang();
}

TEST(exits_early)
{
	exit(0);
}

static void exit_badly(void)
{
	_exit(23);
}

TEST(fails_at_exit)
{
	ASSERT_EQ(0, atexit(exit_badly));
}

TEST(leaves_child)
{
	leave_child();
}

TEST(interrupts_runner)
{
	leave_child();
	kill(getppid(), SIGTERM);
	hang();
}

TEST(prints_tap)
{
	puts("not ok 1 forged\nBail out!");
	for (int i = 0; i < 20000; i++)
		puts("more than a pipe holds");
	fputs("no newline", stderr);
}

TEST(skips)
{
	SKIP(return, "no %s\nnot ok", "card");
	puts("carried on");
}

TEST(fails_then_skips)
{
	EXPECT_EQ(1, 2);
	SKIP(return, "too late");
}

TEST_SIGNAL(right_signal, SIGSEGV)
{
	raise(SIGSEGV);
}

TEST_SIGNAL(wrong_signal, SIGSEGV)
{
	abort();
}

TEST_SIGNAL(no_signal, SIGSEGV)
{
}

enum fault {
	NO_FAULT,
	SETUP_ASSERTS,
	SETUP_EXPECTS,
	SETUP_SKIPS,
	BODY_ASSERTS,
	BODY_FORKS,
	TEARDOWN_ASSERTS,
};

FIXTURE(steps)
{
	int mark;
};

FIXTURE_VARIANT(steps)
{
	enum fault fault;
};

FIXTURE_VARIANT_ADD(steps, clean){ NO_FAULT };
FIXTURE_VARIANT_ADD(steps, setup_asserts){ SETUP_ASSERTS };
FIXTURE_VARIANT_ADD(steps, setup_expects){ SETUP_EXPECTS };
FIXTURE_VARIANT_ADD(steps, setup_skips){ SETUP_SKIPS };
FIXTURE_VARIANT_ADD(steps, body_asserts){ BODY_ASSERTS };
FIXTURE_VARIANT_ADD(steps, body_forks){ BODY_FORKS };
FIXTURE_VARIANT_ADD(steps, teardown_asserts){ TEARDOWN_ASSERTS };

FIXTURE_SETUP(steps)
{
	printf("step setup%d\n", self->mark++);
	ASSERT_NE(SETUP_ASSERTS, variant->fault);
	EXPECT_NE(SETUP_EXPECTS, variant->fault);
	if (variant->fault == SETUP_SKIPS)
		SKIP(return, "in setup");
}

FIXTURE_TEARDOWN(steps)
{
	printf("step teardown%d\n", self->mark++);
	ASSERT_NE(TEARDOWN_ASSERTS, variant->fault);
}

TEST_F(steps, run)
{
	printf("step body%d\n", self->mark++);
	ASSERT_NE(BODY_ASSERTS, variant->fault);
	if (variant->fault == BODY_FORKS && fork() > 0)
		wait(NULL);
}

FIXTURE(outside)
{
	pid_t pid;
	bool spoiled;
};

FIXTURE_SETUP(outside)
{
	self->pid = getpid();
}

FIXTURE_TEARDOWN_PARENT(outside)
{
	if (self->pid && self->pid != getpid())
		puts("step outside");
	EXPECT_FALSE(self->spoiled);
}

TEST_F(outside, spoils)
{
	self->spoiled = true;
}

TEST_F_SIGNAL(outside, aborts, SIGABRT)
{
	abort();
}

TEST_F(outside, killed)
{
	raise(SIGKILL);
}

FIXTURE(known)
{
	int unused;
};

FIXTURE_VARIANT(known)
{
	int value;
};

FIXTURE_VARIANT_ADD(known, broken){ .value = 1 };
FIXTURE_VARIANT_ADD(known, mended){ .value = 0 };
FIXTURE_VARIANT_ADD(known, unmarked){ .value = 1 };

TEST_F(known, bug)
{
	ASSERT_EQ(0, variant->value);
}

TEST_F_TIMEOUT(known, stall, SHORT_TIMEOUT)
{
	hang();
}

XFAIL_ADD(known, broken, bug);
XFAIL_ADD(known, broken, stall);
XFAIL_ADD(known, mended, bug);

/* Faults for the sanitizers. A build without the right one passes them. */

static void *volatile last_block;
static volatile int number = INT_MAX;
static atomic_bool stored;

TEST(leaks)
{
	/* Many, since a stale register or stack slot can keep one alive. */
	for (int i = 0; i < 100; i++)
		last_block = malloc(16);
}

static void *overflow(void *arg)
{
	number = number + 1;
	return arg;
}

TEST(child_overflows)
{
	in_child(overflow, NULL);
}

static void *store(void *arg)
{
	number = 1;
	atomic_store_explicit(&stored, true, memory_order_relaxed);
	return arg;
}

static void *race(void *arg)
{
	pthread_t thread;

	if (pthread_create(&thread, NULL, store, NULL) == 0) {
		/* Puts one store after the other in time, without synchronising them. */
		while (!atomic_load_explicit(&stored, memory_order_relaxed))
			sched_yield();
		store(NULL);
		pthread_join(thread, NULL);
	}
	return arg;
}

TEST(child_races)
{
	in_child(race, NULL);
}

int main(int argc, char **argv)
{
	const char *reason = getenv("SPECIMEN_SKIP");

	return reason ? th_skip_program(reason) : th_main(argc, argv);
}
