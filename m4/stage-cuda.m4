dnl STAGE_CUDA: --with-cuda, and the conditionals HAVE_CUDA and HAVE_NVCC. Sets cuda_home.
dnl The driver is loaded at run time, so the library needs only the Toolkit's headers.
AC_DEFUN([STAGE_CUDA], [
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
])
