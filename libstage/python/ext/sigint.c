/*
 * Noticing Ctrl-C from another thread. Python runs a signal's handler only on the main thread, so
 * it does nothing while that thread is inside foreign code, such as TensorFlow, that waits for us.
 */
#include "core.h"

#include <signal.h>
#include <stdatomic.h>

static void (*_Atomic next_handler)(int);
static atomic_int nr_unheard;
/* The main thread has run no Python code since the last look. */
static bool main_is_away;

static void count_and_pass_on(int signal)
{
	nr_unheard++;
	next_handler(signal);
}

/* Goes in front of Python's handler. signal.signal() undoes this, so each look repeats it. */
static void start_counting(void)
{
	static void (*first_seen)(int);
	struct sigaction action;

	if (sigaction(SIGINT, NULL, &action) || action.sa_flags & SA_SIGINFO ||
	    action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN)
		return;
	/* A later handler may pass signals on to this one, and wrapping it would make a loop. */
	first_seen = first_seen ?: action.sa_handler;
	if (action.sa_handler != first_seen)
		return;
	next_handler = action.sa_handler;
	action.sa_handler = count_and_pass_on;
	sigaction(SIGINT, &action, NULL);
}

static int note_main_is_back(void *unused)
{
	main_is_away = false;
	return 0;
}

static PyObject *unheard_sigints(PyObject *module, PyObject *unused)
{
	start_counting();
	if (!main_is_away) {
		nr_unheard = 0;
		main_is_away = !Py_AddPendingCall(note_main_is_back, NULL);
	}
	return PyLong_FromLong(nr_unheard);
}

static int call_and_drop(void *function)
{
	PyObject *result = PyObject_CallNoArgs(function);

	Py_DECREF((PyObject *)function);
	Py_XDECREF(result);
	return result ? 0 : -1;
}

static PyObject *call_on_main_thread(PyObject *module, PyObject *function)
{
	if (!Py_AddPendingCall(call_and_drop, function))
		Py_INCREF(function);
	return Py_NewRef(Py_None);
}

PyMethodDef sigint_functions[] = {
	{ "call_on_main_thread", call_on_main_thread, METH_O },
	{ "unheard_sigints", unheard_sigints, METH_NOARGS },
	{},
};
