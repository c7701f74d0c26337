#!/bin/bash
# The first release's own tests, as programs of its time: on today's library, and with a client of
# one release and a server of the other. STAGE_REPOSITORY has the history, if the sources do not.
# shellcheck source=tests/release/common.sh
. "${top_srcdir:-.}/tests/release/common.sh"

COMMIT=71e0596
python=${XDG_CACHE_HOME:-$HOME/.cache}/libstage/venv/bin/python
unset STAGE_NET_MODULE MAKEFLAGS MFLAGS
export UCX_TLS=tcp UCX_NET_DEVICES=lo STAGE_SECRET_FILE=secret

# Each release gets a folder with lib/, bin/stagectl and python/. The first's tree is in src/.
releases=$(mktemp -d) || exit 1
trap 'rm -rf "$releases"' EXIT
src=$releases/src

build_first() {
	mkdir "$src" "$releases/first"
	git -C "${STAGE_REPOSITORY:-$top_srcdir}" archive "$COMMIT" | tar -x -C "$src"
	cp "$top_srcdir/tests/release/first/other-server.c" "$src"
	make -s -C "$src" -f "$top_srcdir/tests/release/first/build.mk" CC="${CC:-cc}" PYTHON_INCLUDE="$(
		"$python" -c 'import sysconfig; print(sysconfig.get_path("include"))'
	)"
	ln -s "$src/lib" "$src/libstage/python" "$src/tools/stagectl/stagectl" "$releases/first"
}

gather_today() {
	local today=$releases/today package=libstage/python/libstage

	mkdir -p "$today/python"
	ln -s "$top_builddir/libstage/.libs" "$today/lib"
	ln -s "$top_builddir/tools/stagectl/.libs/stagectl" "$today"
	cp -rs --no-preserve=mode "$top_srcdir/$package" "$today/python"
	ln -sf "$top_builddir/$package/_core.abi3.so" "$today/lib/libstage-net.so" "$today/python/libstage"
}

[ ! -e "${python%/bin/*}.lock" ] || flock --shared "${python%/bin/*}.lock" true
(
	set -e
	build_first
	gather_today
) >&2
[ -e "$releases/today" ] || { echo 'Bail out! the first release could not be built' && exit 1; }

# pair CLIENT SERVER: what runs from now on is of the first, but for servers.
pair() {
	export LD_LIBRARY_PATH=$releases/$1/lib PYTHONPATH=$releases/$1/python
	export SERVER_LIBRARY=$releases/$2/lib/libstage.so.0
	make_secret
	mkdir -p tools/stagectl
	cat >tools/stagectl/stagectl <<-EOF
		#!/bin/sh
		[ "\$1" = serve ] && release='$releases/$2' || release='$releases/$1'
		LD_LIBRARY_PATH=\$release/lib exec "\$release/stagectl" "\$@"
	EOF
	chmod +x tools/stagectl/stagectl
	echo '#define HAVE_JANSSON 1' >config.h
	PATH=$PWD/tools/stagectl:$PATH
}

# passes COMMAND...: a program that writes TAP.
passes() {
	run "$@"
	assert_output '^ok [0-9]+ [^#]*$'
	output=$(grep -v '^ok ' <<<"$output")
	assert_status 0
}

# A closed context's buffers no longer keep their place in the pool.
c_tests() {
	passes "$src/tests/client/test-buffers" -T closed_context_keeps_them_from_reuse "$@"
	passes "$src/tests/client/test-calls" "$@"
	passes "$src/tests/client/test-memory-waits" "$@"
	passes "$src/tests/client/test-misuse" "$@"
	passes "$src/tests/client/test-ring" "$@"
	passes "$src/tests/map/test-bounds" "$@"
	passes "$src/tests/map/test-descriptions" "$@"
	passes "$src/tests/map/test-stream" "$@"
	passes "$src/tests/map/test-tensorflow" "$@"
}

# Starts a server, and sets $url.
listen() {
	mkfifo said
	stagectl serve --listen ucx://127.0.0.1:0 >said &
	url=$(head -n 1 said | grep -Eo 'ucx://[0-9.:]+')
}

# Those that are left out count the rings, queues or buffers in the server.
over_ucx() {
	listen
	run "$src/tests/conformance/replay-maps" --endpoint "$url" "$src/tests/conformance/map-traces.txt"
	assert_output '^ucx://.*: 120 cases passed'
	head -c 3000000 /dev/urandom >data
	expect 0 '' create -e "$url" m --field x:uint8
	expect 0 '' put -e "$url" m 1 x=data
	expect 0 '^m ' ls -e "$url"
	expect 0 '"keys": 1' stat -e "$url" --json
	run "$python" -c "import libstage
m = libstage.open('$url').map('m')
with m.lease() as (key, (x,)):
    m.put(key + 1, [x])"
	assert_status 0
	expect 0 '' pop -e "$url" m 2 x=copy
	cmp data copy
	kill "$!"
	await "$!" 0
	export STAGE_TEST_ENDPOINT=$url
	passes "$src/tests/client/test-ring" -v remote -T result_is_taken_once_and_dropped_if_not \
		-T counts_its_requests
}

# One case expects a message's old words, and one that two readers both get a field.
commands_of_stagectl() {
	local cases

	mapfile -t cases < <(sed -En '/without_a_file_stay|partly_saved_key_whole/d; s/^test_(\w+).*/\1/p' \
		"$src/tests/tools/test-pop.sh")
	passes env top_srcdir="$src" top_builddir="$PWD" "$src/tests/tools/test-commands.sh"
	passes env top_srcdir="$src" top_builddir="$PWD" "$src/tests/tools/test-pop.sh" "${cases[@]}"
}

# pytest LEFT-OUT ARGUMENT...: also without the cases that reach into the package's private names.
pytest() {
	run env -C "$src/tests/python" "$python" -m pytest -q --tb=short --basetemp="$PWD/tmp" \
		-k "not ($1 or many_awaits_share or holds_up_put_many or tuple_arrives)" "${@:2}"
	assert_status 0
}

# Two cases need the server in their own process.
python_with_a_server() {
	cp "$top_srcdir/tests/release/first/other_server.py" .
	PYTHONPATH+=:$PWD pytest 'statistics or slow_source' -p other_server test_maps.py
}

test_c_programs_on_todays_library() {
	pair today today
	c_tests
	passes "$src/tests/client/test-wakeups"
	run "$src/tools/examples/ring-hello"
	assert_status 0
}

test_the_first_stagectl_on_todays_library() {
	pair today today
	sed -i "s|[$]release/stagectl|$releases/first/stagectl|" tools/stagectl/stagectl
	commands_of_stagectl
}

test_python_programs_on_todays_package() {
	pair today today
	pytest after_any_call test_{aio,arrays,device,maps,waits}.py
}

test_an_old_client_in_c() {
	pair first today
	c_tests -v remote
}

test_an_old_server_in_c() {
	pair today first
	c_tests -v remote
}

test_an_old_client_in_stagectl() {
	pair first today
	commands_of_stagectl
}

test_an_old_server_in_stagectl() {
	pair today first
	commands_of_stagectl
}

test_an_old_client_in_python() {
	pair first today
	python_with_a_server
}

test_an_old_server_in_python() {
	pair today first
	python_with_a_server
}

test_an_old_client_over_ucx() {
	pair first today
	over_ucx
}

test_an_old_server_over_ucx() {
	pair today first
	over_ucx
}

tap_main "$@"
