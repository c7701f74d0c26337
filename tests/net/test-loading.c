/* UCX is loaded only when it is used, and then leaves the program as it was. */
#include <link.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "net/pair.h"

FIXTURE(program)
{
	struct pair pair;
};

FIXTURE_SETUP(program)
{
	pair_begin(_metadata, &self->pair, "ucx");
}

FIXTURE_TEARDOWN(program)
{
	pair_end(_metadata, &self->pair);
}

static int has_in_name(struct dl_phdr_info *info, size_t size, void *part)
{
	return strstr(info->dlpi_name, part) != NULL;
}

static bool is_loaded(const char *part)
{
	return dl_iterate_phdr(has_in_name, (void *)part);
}

static void put_and_pop(TH_CASE, struct stage_ctx *ctx)
{
	struct stage_map *map = BYTES(ctx, "m");

	ASSERT_OK(bytes_put(map, 1, MIB, NULL));
	bytes_pop(_metadata, map, 1, MIB);
}

TEST_F(program, without_a_remote_endpoint_never_loads_ucx)
{
	struct pair *pair = &self->pair;
	struct stage_ctx *ctx;
	char name[32];

	setenv("TF_CONFIG", "{\"task\": {\"type\": \"worker\", \"index\": 1}}", 1);
	ASSERT_OK(stage_open(NULL, NULL, &pair->host));
	ASSERT_OK(stage_open(stage_endpoint(pair->host), NULL, &pair->ctx));
	put_and_pop(_metadata, pair->ctx);
	EXPECT_FALSE(is_loaded("libstage-net") || is_loaded("libsodium") || is_loaded("libuc"));

	/* A named server reads its task from the description, with the module but without UCX. */
	snprintf(name, sizeof(name), "loading-%d", getpid());
	ASSERT_OK(stage_open(name, OPEN(.flags = STAGE_OPEN_LISTEN), &ctx));
	stage_close(ctx);
	EXPECT_TRUE(is_loaded("libstage-net"));
	EXPECT_FALSE(is_loaded("libuc"));

	ASSERT_OK(stage_open(NULL, OPEN(.listen = "ucx://127.0.0.1:0"), &ctx));
	stage_close(ctx);
	EXPECT_TRUE(is_loaded("libucp"));
}

static void on_signal(int signal)
{
}

struct manners {
	struct sigaction actions[NSIG];
	sigset_t mask;
	stack_t stack;
	char **environment;
	size_t nr_variables;
};

static void note_manners(struct manners *manners)
{
	for (int signal = 1; signal < NSIG; signal++)
		sigaction(signal, NULL, &manners->actions[signal]);
	pthread_sigmask(SIG_SETMASK, NULL, &manners->mask);
	sigaltstack(NULL, &manners->stack);
	manners->environment = environ;
	while (environ[manners->nr_variables])
		manners->nr_variables++;
}

static void use_and_compare(TH_CASE, struct pair *pair)
{
	struct manners before = { 0 }, after = { 0 };

	note_manners(&before);
	pair->ctx = pair_connect(_metadata, pair, NULL);
	put_and_pop(_metadata, pair->ctx);
	note_manners(&after);
	for (int signal = 1; signal < NSIG; signal++) {
		EXPECT_TRUE(before.actions[signal].sa_handler == after.actions[signal].sa_handler)
		{
			TH_LOG("signal %d", signal);
		}
		EXPECT_EQ(sigismember(&before.mask, signal), sigismember(&after.mask, signal));
	}
	EXPECT_TRUE(before.stack.ss_sp == after.stack.ss_sp);
	EXPECT_TRUE(before.environment == after.environment);
	EXPECT_EQ(before.nr_variables, after.nr_variables);
	EXPECT_NULL(getenv("UCX_HANDLE_ERRORS"));
}

TEST_F(program, keeps_its_signal_handlers_and_its_environment)
{
	sigset_t user;
	pid_t pid;

	pair_host_far(_metadata, &self->pair, NULL);
	signal(SIGHUP, on_signal);
	signal(SIGFPE, on_signal);
	use_and_compare(_metadata, &self->pair);

	/* No thread of UCX or of the module takes a signal that the program waits for. */
	sigemptyset(&user);
	sigaddset(&user, SIGUSR1);
	pthread_sigmask(SIG_BLOCK, &user, NULL);
	kill(getpid(), SIGUSR1);
	EXPECT_EQ(SIGUSR1, sigwaitinfo(&user, NULL));

	/* A child loads UCX once more. */
	pid = child_fork(_metadata);
	if (!pid) {
		pair_expect_ucx_in_child(_metadata, &self->pair);
		use_and_compare(_metadata, &self->pair);
		child_exit();
	}
	child_wait(_metadata, pid);
}

TEST_F(program, hears_nothing_from_ucx_even_when_a_link_breaks)
{
	int out = dup(STDOUT_FILENO), err = dup(STDERR_FILENO);
	struct pair *pair = &self->pair;
	FILE *said = tmpfile();
	struct stage_ring *ring;
	struct stat st;

	ASSERT_TRUE(said);
	pair_host_far(_metadata, pair, NULL);
	dup2(fileno(said), STDOUT_FILENO);
	dup2(fileno(said), STDERR_FILENO);
	setenv("UCX_NO_SUCH_SETTING", "1", 1);
	pair->ctx = pair_connect(_metadata, pair, NULL);
	ring = ring_new(_metadata, pair->ctx, 4);
	bytes_queue(_metadata, ring, BYTES(pair->ctx, "m"), 1, 16 * MIB, false, NULL);
	stage_ring_submit(ring);
	pair_end(_metadata, &(struct pair){ .server = pair->server });
	stage_close(pair->ctx);
	*pair = (struct pair){ 0 };
	fflush(NULL);
	dup2(out, STDOUT_FILENO);
	dup2(err, STDERR_FILENO);
	ASSERT_EQ(0, fstat(fileno(said), &st));
	EXPECT_EQ(0, st.st_size);
	fclose(said);
}

TEST_F(program, is_told_when_the_module_is_missing)
{
	struct stage_ctx *ctx;
	char name[32];

	setenv("STAGE_NET_MODULE", "/absent.so", 1);
	setenv("TF_CONFIG", "{}", 1);
	EXPECT_ERROR(-EPROTONOSUPPORT, "/absent.so", stage_open("ucx://127.0.0.1:1", NULL, &ctx));
	unsetenv("STAGE_NET_MODULE");
	EXPECT_ERROR(-EPROTONOSUPPORT, "network module", stage_open("/job:a/task:0", NULL, &ctx));
	EXPECT_ERROR(-EPROTONOSUPPORT, "network module",
		     stage_open(NULL, OPEN(.listen = "self"), &ctx));
	setenv("STAGE_NET_MODULE", "libc.so.6", 1);
	EXPECT_ERROR(-EPROTONOSUPPORT, "another version",
		     stage_open("ucx://127.0.0.1:1", NULL, &ctx));
	snprintf(name, sizeof(name), "loading-%d", getpid());
	ASSERT_OK(stage_open(name, OPEN(.flags = STAGE_OPEN_LISTEN), &self->pair.host));
}

TEST_HARNESS_MAIN
