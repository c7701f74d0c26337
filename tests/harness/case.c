/* Takes a case through setup, body and teardown, and judges how it ended. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness/case.h"
#include "harness/check.h"
#include "harness/supervise.h"

static bool expects_failure(const struct th_case *tcase)
{
	for (const struct th_xfail *xfail = tcase->variant->xfails; xfail; xfail = xfail->next)
		if (xfail->test == tcase->test)
			return true;
	return false;
}

static enum th_result result_of_checks(const struct __test_metadata *meta)
{
	if (meta->failed)
		return expects_failure(meta->tcase) ? TH_XFAIL : TH_FAIL;
	if (meta->skipped)
		return TH_SKIP;
	return expects_failure(meta->tcase) ? TH_XPASS : TH_PASS;
}

static void run_step(struct __test_metadata *meta, enum th_phase phase, th_step_fn *step)
{
	meta->phase = phase;
	if (step)
		step(meta, meta->self, meta->tcase->variant->params);
	/* A forked child that returns from the step must not carry on as the case. */
	if (getpid() != meta->pid)
		_exit(meta->failed ? TH_FAIL : TH_PASS);
}

__attribute__((noreturn)) static void finish(struct __test_metadata *meta)
{
	meta->exit_code = result_of_checks(meta);
	meta->phase = TH_FINISHED;
	/* exit() runs the leak check, which is only noise after a body that was cut short. */
	if (meta->failed || meta->skipped)
		_exit(meta->exit_code);
	exit(meta->exit_code);
}

void th_stop(struct __test_metadata *_metadata)
{
	if (getpid() != _metadata->pid)
		_exit(TH_FAIL);
	/* From another thread, teardown would pull the fixture from under the running body. */
	if (pthread_equal(pthread_self(), _metadata->thread) && _metadata->phase == TH_IN_BODY)
		run_step(_metadata, TH_IN_TEARDOWN, _metadata->tcase->test->fixture->teardown);
	finish(_metadata);
}

static void become_case(struct __test_metadata *meta)
{
	meta->pid = getpid();
	meta->thread = pthread_self();
	th_watch_sanitizers(&meta->sanitizer_report);
}

/* Takes the signal back from any sanitizer, and spares the disk a core dump. */
static void prepare_to_die(int signo)
{
	signal(signo, SIG_DFL);
	setrlimit(RLIMIT_CORE, &(struct rlimit){ 0 });
}

static void case_process(void *arg)
{
	struct __test_metadata *meta = arg;
	const struct th_test *test = meta->tcase->test;

	become_case(meta);
	if (test->signal)
		prepare_to_die(test->signal);
	run_step(meta, TH_IN_SETUP, test->fixture->setup);
	meta->set_up = !meta->skipped;
	if (meta->set_up && !meta->failed)
		run_step(meta, TH_IN_BODY, test->body);
	if (meta->set_up)
		run_step(meta, TH_IN_TEARDOWN, test->fixture->teardown);
	finish(meta);
}

static void teardown_process(void *arg)
{
	struct __test_metadata *meta = arg;

	become_case(meta);
	run_step(meta, TH_IN_TEARDOWN, meta->tcase->test->fixture->teardown_parent);
	finish(meta);
}

/* Runs @process. Returns whether it ended as it should: by @signo if set, else by finishing. */
static bool ends_well(struct __test_metadata *meta, void (*process)(void *), int signo,
		      double timeout)
{
	const char *name = meta->tcase->name;
	int status;

	if (!th_supervise(process, meta, timeout, &status)) {
		printf("# %s: timed out after %g s\n", name, timeout);
	} else if (WIFSIGNALED(status)) {
		if (WTERMSIG(status) == signo && meta->phase == TH_IN_BODY)
			return true;
		printf("# %s: killed by signal %d (%s)\n", name, WTERMSIG(status),
		       strsignal(WTERMSIG(status)));
	} else if (meta->phase != TH_FINISHED) {
		printf("# %s: exited early with status %d\n", name, WEXITSTATUS(status));
	} else if (WEXITSTATUS(status) != (int)meta->exit_code) {
		printf("# %s: finished, but exited with status %d\n", name, WEXITSTATUS(status));
	} else if (signo && !meta->failed && !meta->skipped) {
		printf("# %s: did not die of signal %d (%s)\n", name, signo, strsignal(signo));
	} else {
		return true;
	}
	return false;
}

static enum th_result judge(struct __test_metadata *meta, double timeout)
{
	const struct th_test *test = meta->tcase->test;
	bool ok = ends_well(meta, case_process, test->signal, timeout);

	if (meta->set_up && test->fixture->teardown_parent)
		ok = ends_well(meta, teardown_process, 0, timeout) && ok;
	if (meta->sanitizer_report) {
		printf("# %s: a sanitizer made a report\n", meta->tcase->name);
		return TH_FAIL;
	}
	return ok ? result_of_checks(meta) : TH_FAIL;
}

static void *map_zeros(size_t size, int sharing)
{
	void *mem = mmap(NULL, size, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);

	if (mem == MAP_FAILED)
		th_bail_out("mmap: %m");
	return mem;
}

enum th_result th_run_case(const struct th_case *tcase, double timeout_scale, char *reason,
			   size_t reason_size)
{
	const struct th_test *test = tcase->test;
	struct __test_metadata *meta = map_zeros(sizeof(*meta), MAP_SHARED);
	size_t self_size = test->self_size ? test->self_size : 1;
	enum th_result result;

	meta->tcase = tcase;
	/* The leak check does not scan a mapping, so a pointer left in self hides no leak. */
	meta->self =
		map_zeros(self_size, test->fixture->teardown_parent ? MAP_SHARED : MAP_PRIVATE);
	result = judge(meta, test->timeout * timeout_scale);
	snprintf(reason, reason_size, "%.*s", (int)strcspn(meta->skip_reason, "\n"),
		 meta->skip_reason);
	munmap(meta->self, self_size);
	munmap(meta, sizeof(*meta));
	return result;
}
