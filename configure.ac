AC_PREREQ([2.69])
AC_INIT([libstage], [0.0.0])
AC_CONFIG_SRCDIR([uapi/stage/uapi.h])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIRS([build-aux/m4])
AC_CONFIG_HEADERS([config.h])
AC_REQUIRE_AUX_FILE([tap-driver.sh])

AM_INIT_AUTOMAKE([1.14 foreign subdir-objects -Wall -Wno-portability])
AM_SILENT_RULES([yes])

AC_PROG_CC
AC_PROG_AWK
AC_USE_SYSTEM_EXTENSIONS
AC_SYS_LARGEFILE
AM_PROG_AR
dnl Internal names carry no prefix, so only the shared library can keep them to itself.
LT_INIT([disable-static])
PKG_INSTALLDIR

PKG_CHECK_MODULES([URING], [liburing >= 2.1])
AC_SEARCH_LIBS([dlopen], [dl])

dnl STAGE_TRY_CFLAG(FLAG, VARIABLE): add FLAG to VARIABLE if the compiler knows it.
AC_DEFUN([STAGE_TRY_CFLAG], [
	stage_saved_cflags=$CFLAGS
	CFLAGS="$CFLAGS -Werror $1"
	AC_MSG_CHECKING([whether $CC accepts $1])
	AC_COMPILE_IFELSE([AC_LANG_SOURCE([[extern int probe;]])],
		[AC_MSG_RESULT([yes]); $2="${$2} $1"],
		[AC_MSG_RESULT([no])])
	CFLAGS=$stage_saved_cflags])

for flag in -Wall -Wextra -Wno-unused-parameter -Wno-missing-field-initializers -Wshadow \
	-Wstrict-prototypes -Wmissing-prototypes -Wformat=2 -Wno-format-truncation -Wvla -Wundef; do
	STAGE_TRY_CFLAG([$flag], [WARN_CFLAGS])
done

dnl Paired into vector loads, counters that were just stored one by one stall the CPU until all
dnl earlier stores, to the other side's cache lines too, have gone through.
STAGE_TRY_CFLAG([-fno-tree-slp-vectorize], [TUNING_CFLAGS])
dnl For records of a hundred bytes, GCC's inline "rep movs" is several times slower than libc.
STAGE_TRY_CFLAG([-mstringop-strategy=libcall], [TUNING_CFLAGS])
STAGE_TRY_CFLAG([-fno-semantic-interposition], [TUNING_CFLAGS])
AC_SUBST([TUNING_CFLAGS])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat warnings as errors])],
	[], [enable_werror=no])
AS_IF([test "$enable_werror" = yes], [WARN_CFLAGS="$WARN_CFLAGS -Werror"])
AC_SUBST([WARN_CFLAGS])

AC_ARG_WITH([sanitizer],
	[AS_HELP_STRING([--with-sanitizer=LIST], [build with -fsanitize=LIST])],
	[], [with_sanitizer=no])
AS_IF([test "$with_sanitizer" != no], [
	SANITIZER_CFLAGS="-fsanitize=$with_sanitizer -fno-sanitize-recover=all -fno-omit-frame-pointer"])
AC_SUBST([SANITIZER_CFLAGS])
dnl Clang leaves a sanitizer's runtime for the program to supply.
AS_IF([test "$with_sanitizer" = no], [AC_SUBST([NO_UNDEFINED], [-Wl,--no-undefined])])

dnl STAGE_OPTIONAL(name, PREFIX, MODULE, PURPOSE): a --with-name switch and a HAVE_PREFIX
dnl conditional. The module is used if present, and required if asked for.
AC_DEFUN([STAGE_OPTIONAL], [
	AC_ARG_WITH([$1], [AS_HELP_STRING([--without-$1], [build without $4])], [], [with_$1=auto])
	AS_IF([test "$with_$1" != no], [
		PKG_CHECK_MODULES([$2], [$3], [with_$1=yes], [
			AS_IF([test "$with_$1" = yes], [AC_MSG_ERROR([$4 needs $3])])
			with_$1=no])])
	AS_IF([test "$with_$1" = yes], [AC_DEFINE([HAVE_$2], [1], [Define to build $4.])])
	AM_CONDITIONAL([HAVE_$2], [test "$with_$1" = yes])])

STAGE_OPTIONAL([zlib], [ZLIB], [zlib], [the Fashion-MNIST example])
STAGE_OPTIONAL([jansson], [JANSSON], [jansson], [JSON output in stagectl])
STAGE_OPTIONAL([ncurses], [NCURSES], [ncursesw], [stagectl top])
STAGE_OPTIONAL([fuse], [FUSE], [fuse3], [the character device])
STAGE_OPTIONAL([net], [NET], [ucx >= 1.13 libsodium jansson], [the network module])
AS_IF([test "$with_net" = yes], [NET_MODULE_LIBS=$($PKG_CONFIG --libs libsodium jansson)])
AC_SUBST([NET_MODULE_LIBS])

dnl The driver is loaded at run time, so the library needs only the Toolkit's headers.
AC_ARG_WITH([cuda],
	[AS_HELP_STRING([--with-cuda=DIR], [the CUDA Toolkit; --without-cuda builds without GPUs])],
	[], [with_cuda=auto])
AC_ARG_VAR([CUDA_HOME], [where to look first for the CUDA Toolkit])
AS_CASE([$with_cuda], [no], [cuda_homes=], [yes|auto], [cuda_homes="$CUDA_HOME /usr/local/cuda /usr"],
	[cuda_homes=$with_cuda])
AC_MSG_CHECKING([for the headers of CUDA 12 or later])
cuda_home=no
for home in $cuda_homes; do
	AS_IF([grep -qs PFN_cuGetProcAddress_v12000 "$home/include/cudaTypedefs.h"],
		[cuda_home=$home; break])
done
AC_MSG_RESULT([$cuda_home])
AS_IF([test "$cuda_home" != no], [
	AC_DEFINE([HAVE_CUDA], [1], [Define to build GPU maps.])
	AS_IF([test "$cuda_home" != /usr], [CUDA_CFLAGS="-isystem $cuda_home/include"])
	AC_PATH_PROG([NVCC], [nvcc], [], [$cuda_home/bin])
	for stub in "$cuda_home"/lib64/stubs/libcuda.so "$cuda_home"/lib/*/stubs/libcuda.so; do
		AS_IF([test -f "$stub"], [CUDA_STUB=$stub; break])
	done],
	[test "$with_cuda" != no && test "$with_cuda" != auto],
	[AC_MSG_ERROR([GPU maps need the headers of CUDA 12 or later])])
AC_SUBST([CUDA_CFLAGS])
AC_SUBST([CUDA_STUB])
AM_CONDITIONAL([HAVE_CUDA], [test "$cuda_home" != no])
AM_CONDITIONAL([HAVE_NVCC], [test -n "$NVCC" && test -n "$CUDA_STUB"])

dnl The extension is on the stable ABI, so the headers of one Python serve the tests on any other.
dnl An interpreter cannot load a sanitized one.
AC_ARG_VAR([PYTHON], [the Python whose headers build the extension for the tests])
AC_PATH_PROG([PYTHON], [python3], [false])
AC_MSG_CHECKING([for the headers of Python 3.11 or later])
python_include=$("$PYTHON" -c 'import sys, sysconfig
if sys.version_info >= (3, 11): print(sysconfig.get_path("include"))' 2>/dev/null)
AS_IF([test "$with_sanitizer" = no && test -f "$python_include/Python.h"],
	[AC_SUBST([PYTHON_CFLAGS], ["-isystem $python_include"])], [python_include=no])
AC_MSG_RESULT([$python_include])
AM_CONDITIONAL([HAVE_PYTHON], [test "$python_include" != no])
AM_CONDITIONAL([SANITIZED], [test "$with_sanitizer" != no])

AC_CONFIG_FILES([Makefile libstage/libstage.pc])
AC_OUTPUT

AC_MSG_NOTICE([

  $PACKAGE_STRING
  prefix:     $prefix
  compiler:   $CC $CFLAGS
  sanitizer:  $with_sanitizer
  cuda:       $cuda_home
  python:     $python_include
  zlib:       $with_zlib
  jansson:    $with_jansson
  ncurses:    $with_ncurses
  fuse:       $with_fuse
  net:        $with_net
])
