AC_PREREQ([2.69])
AC_INIT([libstage], m4_esyscmd_s([
	sed -n 's/^.define STAGE_VERSION_[A-Z]* //p' libstage/include/stage/version.h |
	paste -sd .]))
AC_SUBST([CONFIGURE_DEPENDENCIES], ['$(top_srcdir)/libstage/include/stage/version.h'])
AC_CONFIG_SRCDIR([uapi/stage/uapi.h])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIRS([m4])
AC_CONFIG_HEADERS([config.h])
AC_REQUIRE_AUX_FILE([tap-driver.sh])

AM_INIT_AUTOMAKE([1.14 foreign subdir-objects -Wall -Wno-portability])
AM_SILENT_RULES([yes])

AC_CANONICAL_HOST
AS_CASE([$host_os], [linux*], [], [AC_MSG_ERROR([libstage runs on Linux only, and this is $host_os])])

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

dnl With TLS descriptors the library needs no symbol of the dynamic loader, and dlopen() still needs
dnl no room in the static TLS block.
STAGE_TRY_CFLAG([-mtls-dialect=gnu2], [TLS_CFLAGS])
AC_SUBST([TLS_CFLAGS])

AC_ARG_VAR([TEST_CFLAGS], [C compiler flags for the tests' own code, after CFLAGS])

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

STAGE_OPTIONAL([zlib], [ZLIB], [zlib], [the Fashion-MNIST example])
STAGE_OPTIONAL([jansson], [JANSSON], [jansson], [JSON output in stagectl])
STAGE_OPTIONAL([ncurses], [NCURSES], [ncursesw], [stagectl top])
STAGE_OPTIONAL([libzip], [LIBZIP], [libzip], [.npz files in stagectl])
STAGE_OPTIONAL([microhttpd], [MICROHTTPD], [libmicrohttpd >= 0.9.71], [stagectl --metrics])
STAGE_SONAME([libzip], [LIBZIP], [libzip])
STAGE_SONAME([microhttpd], [MICROHTTPD], [libmicrohttpd])
STAGE_OPTIONAL([fuse], [FUSE], [fuse3], [the character device])

dnl The network module needs Jansson, and at least one of its two carriers.
AS_IF([test "$with_net" = no], [: "${with_openssl=no}" "${with_ucx=no}"])
STAGE_OPTIONAL([openssl], [OPENSSL], [libssl >= 3.0 libcrypto], [tls:// endpoints])
STAGE_OPTIONAL([ucx], [UCX], [ucx >= 1.13 libsodium], [ucx:// endpoints])
AS_IF([test "$with_openssl$with_ucx" = nono], [
	AS_IF([test "$with_net" = yes],
		[AC_MSG_ERROR([the network module needs OpenSSL 3, or UCX and libsodium])])
	with_net=no])
STAGE_OPTIONAL([net], [NET], [jansson], [the network module])
NET_CFLAGS="$NET_CFLAGS $OPENSSL_CFLAGS $UCX_CFLAGS"
NET_MODULE_LIBS="$NET_LIBS $OPENSSL_LIBS"
AS_IF([test "$with_ucx" = yes],
	[NET_MODULE_LIBS="$NET_MODULE_LIBS $($PKG_CONFIG --libs libsodium)"])
AC_SUBST([NET_MODULE_LIBS])

AC_ARG_ENABLE([rdma-tests],
	[AS_HELP_STRING([--enable-rdma-tests], [also test ucx:// on Soft-RoCE, in a QEMU guest])])
AM_CONDITIONAL([RDMA_TESTS], [test "$enable_rdma_tests" = yes])

AC_ARG_ENABLE([history-tests],
	[AS_HELP_STRING([--enable-history-tests], [also test with the first release, built from git])])
AM_CONDITIONAL([HISTORY_TESTS], [test "$enable_history_tests" = yes])

STAGE_CUDA
STAGE_PYTHON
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
  libzip:     $with_libzip
  microhttpd: $with_microhttpd
  fuse:       $with_fuse
  net:        $with_net
  openssl:    $with_openssl
  ucx:        $with_ucx
])
