#!/bin/bash
# Runs pytest on the extension that `make check` built. Arguments go to pytest, in this folder.
# STAGE_PYTHON names the interpreter, and STAGE_PYTEST_FILES some of the files.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

package=libstage/python/libstage
venv=${XDG_CACHE_HOME:-$HOME/.cache}/libstage/venv

[ -f "$top_builddir/$package/_core.abi3.so" ] ||
	tap_skip_all "the extension is not built: configure needs the headers of Python 3.11 or later"
[ ! -e "$venv.lock" ] || flock --shared "$venv.lock" true
python=${STAGE_PYTHON:-$(PATH=$venv/bin:$PATH command -v python3)}
for module in numpy pytest ${STAGE_PYTEST_NEEDS-}; do
	"$python" -c "import $module" 2>/dev/null ||
		tap_skip_all "${python:-python3} lacks $module: see tools/bootstrap venv"
done

# The modules are in the source tree and the extension is in the build tree.
work=$(mktemp -d) || exit 1
trap 'rm -rf "$work"' EXIT
cp -rs --no-preserve=mode "$top_srcdir/$package" "$work" &&
	ln -sf "$top_builddir/$package/_core.abi3.so" "$work/libstage" &&
	cd "$top_srcdir/tests/python" || exit 1

# Under the sanitizers, the files that work the extension's C. Python frees little as it exits.
if [ -n "${PYTHON_PRELOAD-}" ]; then
	: "${STAGE_PYTEST_FILES=$(echo test_{aio,arrays,batches,device,dlpack,maps,pipelines}.py \
		test_{memory_waits,posted,stopped_server,usual,waits}.py)}"
	set -- -k 'not (tensorflow or example or 10000 or spawn or remote)' "$@"
	export LD_PRELOAD=$PYTHON_PRELOAD PYTHONMALLOC=malloc \
		ASAN_OPTIONS=detect_leaks=0:malloc_context_size=5:${ASAN_OPTIONS-}
fi
read -ra files <<<"${STAGE_PYTEST_FILES-}"
export top_srcdir top_builddir PYTHONPATH=$work:$PWD
"$python" -m pytest -p tap_report -q --basetemp="$work/tmp" "${files[@]}" "$@" 3>&1 >&2
