dnl STAGE_PYTHON: --with-python, and the conditional HAVE_PYTHON. Sets python_include.
dnl The extension is on the stable ABI, so the headers of one Python serve the tests on any other.
dnl It can load a sanitized one if the runtime is preloaded, which the tests do for gcc's ASan.
AC_DEFUN([STAGE_PYTHON], [
AC_ARG_WITH([python],
	[AS_HELP_STRING([--without-python], [do not build the Python extension for the tests])],
	[], [with_python=auto])
AC_ARG_VAR([PYTHON], [the Python whose headers build the extension for the tests])
AC_PATH_PROG([PYTHON], [python3], [false])
AC_MSG_CHECKING([for the headers of Python 3.11 or later])
python_include=$("$PYTHON" -c 'import sys, sysconfig
if sys.version_info >= (3, 11): print(sysconfig.get_path("include"))' 2>/dev/null)
AS_CASE([$with_sanitizer],
	[no], [python_loads=yes],
	[*address*], [AS_IF([$CC -dM -E - </dev/null | grep -q __clang__], [],
		[python_loads=yes
		 # ASan has to find the C++ runtime at its start, for PyTorch's exceptions.
		 PYTHON_PRELOAD="$($CC -print-file-name=libasan.so) libstdc++.so.6"])])
AC_SUBST([PYTHON_PRELOAD])
AS_IF([test "$with_python" != no && test "$python_loads" = yes &&
	test -f "$python_include/Python.h"],
	[AC_SUBST([PYTHON_CFLAGS], ["-isystem $python_include"])], [python_include=no])
AC_MSG_RESULT([$python_include])
AS_IF([test "$with_python" = yes && test "$python_include" = no],
	[AC_MSG_ERROR([the Python extension needs the headers of 3.11 or later, and no sanitizer but gcc's ASan])])
AM_CONDITIONAL([HAVE_PYTHON], [test "$python_include" != no])
])
