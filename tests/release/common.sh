# shellcheck shell=bash
# What the tests of the release share.
# shellcheck source=tests/tools/common.sh
. "${top_srcdir:-.}/tests/tools/common.sh"

export LC_ALL=C
# shellcheck disable=SC2034
includes=(-I"$top_srcdir/uapi" -I"$top_srcdir/libstage/include")

# compile ARGUMENT...: with the build's compiler, whose name may be several words.
compile() {
	${CC:-cc} "$@"
}

is_built() {
	grep -q "^#define HAVE_$1 " "$top_builddir/config.h"
}

# A file, secret, that lets hosts trust each other.
make_secret() {
	(umask 077 && head -c 32 /dev/urandom | base64 >secret)
}

# copy_sources PATH...: into the current folder, where a test may change them.
copy_sources() {
	(cd "$top_srcdir" && cp -r --parents -t "$OLDPWD" "$@")
	chmod -R u+w .
}

# plant FILE SED-SCRIPT: a change that must take effect.
plant() {
	sed -Ei.before "$2" "$1"
	! cmp -s "$1" "$1.before" || fail "'$2' changes nothing in $1"
	rm "$1.before"
}
