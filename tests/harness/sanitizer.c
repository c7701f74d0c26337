/* Hooks into the sanitizers, so that a report counts even in a child whose status nobody reads. */
#include "harness/case.h"

__attribute__((weak)) void __sanitizer_set_death_callback(void (*callback)(void));
const char *__tsan_default_options(void);
void __ubsan_on_report(void);

static atomic_bool *report_flag;

static void note_report(void)
{
	if (report_flag)
		*report_flag = true;
}

/* A race must end the process to reach the callback, and tests start threads after fork(). */
const char *__tsan_default_options(void)
{
	return "halt_on_error=1:die_after_fork=0";
}

/* Under gcc, UBSan is a library of its own that the death callback does not reach. */
void __ubsan_on_report(void)
{
	note_report();
}

void th_watch_sanitizers(atomic_bool *reported)
{
	report_flag = reported;
	if (__sanitizer_set_death_callback)
		__sanitizer_set_death_callback(note_report);
}
