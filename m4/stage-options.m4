dnl STAGE_TRY_CFLAG(FLAG, VARIABLE): add FLAG to VARIABLE if the compiler knows it.
AC_DEFUN([STAGE_TRY_CFLAG], [
	stage_saved_cflags=$CFLAGS
	CFLAGS="$CFLAGS -Werror $1"
	AC_MSG_CHECKING([whether $CC accepts $1])
	AC_COMPILE_IFELSE([AC_LANG_SOURCE([[extern int probe;]])],
		[AC_MSG_RESULT([yes]); $2="${$2} $1"],
		[AC_MSG_RESULT([no])])
	CFLAGS=$stage_saved_cflags])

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

dnl STAGE_SONAME(name, PREFIX, MODULE): define PREFIX_SONAME, for dlopen(), if that option is on.
dnl The library's file is named after its module.
AC_DEFUN([STAGE_SONAME], [
	AS_IF([test "$with_$1" = yes], [
		stage_library=$($PKG_CONFIG --variable=libdir $3)/$3.so
		stage_soname=$($OBJDUMP -p "$stage_library" | sed -n 's/^ *SONAME *//p')
		AS_IF([test -z "$stage_soname"],
			[AC_MSG_ERROR([$stage_library is no shared library: try --without-$1])])
		AC_DEFINE_UNQUOTED([$2_SONAME], ["$stage_soname"], [The name by which to load $3.])])])
