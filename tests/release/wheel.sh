#!/bin/bash
# usage: tests/release/wheel.sh [CASE...], after tools/bootstrap wheel
# Installs the portable wheel as a user would, with NumPy from the index, and tries each of its parts.
# STAGE_PYTHONS lists the interpreters: by default python3 and the one that built the wheel.
# shellcheck source=tests/release/common.sh
. "${top_srcdir:-.}/tests/release/common.sh"

kit=${XDG_CACHE_HOME:-$HOME/.cache}/libstage/wheel
read -ra pythons <<<"${STAGE_PYTHONS:-python3 $kit/tools/bin/python}"
wheels=("$top_srcdir"/dist/libstage-*-manylinux_2_28_*.whl)
unset STAGE_NET_MODULE LD_LIBRARY_PATH PYTHONPATH
export UCX_TLS=tcp UCX_NET_DEVICES=lo

venvs=$(mktemp -d) || exit 1
trap 'rm -rf "$venvs"' EXIT
for i in "${!pythons[@]}"; do
	"${pythons[i]}" -m venv --without-pip "$venvs/$i" &&
		"$kit/tools/bin/python" -m pip --python "$venvs/$i/bin/python" install -q --no-compile \
			"${wheels[@]}" >&2 || exit 1
done
PATH=$venvs/0/bin:$PATH
site=$(echo "$venvs"/0/lib/python3*/site-packages)

# on_each_python OUTPUT: runs the program on stdin.
on_each_python() {
	local python

	cat >program.py
	for python in "$venvs"/*/bin/python; do
		run "$python" program.py
		assert_status 0
		assert_eq "$1" "$output"
	done
}

test_the_readme_program() {
	awk '/^```$/ && inside { exit } inside; /^```python$/ { inside = 1 }' "$top_srcdir/README.md" |
		on_each_python 4950
}

# Newer headers take None, True and False for immortal. Python 3.11 would run out of references.
test_calls_keep_the_references_of_constants() {
	on_each_python '[0, 0, 0]' <<-'EOF'
		import sys, libstage
		def work(m):
		    for key in range(2000):
		        m.put(key, 1), key in m, m.lease().ack(), key in m, m.flush(), m.clear()
		    return [sys.getrefcount(constant) for constant in (None, True, False)]
		with libstage.open() as s:
		    m = s.map("m", ["int64"])
		    print([int(abs(a - b) / 1000) for a, b in zip(work(m), work(m))])
	EOF
}

OVER_THE_NETWORK='
import libstage
with libstage.open(listen="tls://127.0.0.1:0,ucx://127.0.0.1:0", secret_file="secret") as host:
    m = host.map("m", ["int64"])
    for url in host.listening.split(","):
        with libstage.open(url, secret_file="secret") as guest:
            guest.map("m").put(None, 21)
    print(sum(int(m.popitem()[1][0]) for _ in range(2)))'

test_other_hosts_beside_the_ssl_module() {
	make_secret
	on_each_python 42 <<<"import ssl; ssl.create_default_context()$OVER_THE_NETWORK"
}

# The program has made global another library of each kind, in which every function aborts.
test_the_bundled_libraries_ignore_the_programs_own() {
	make_secret
	nm -Dj --defined-only "$kit"/root/usr/lib/lib{crypto,jansson,sodium,ssl,uring}.so |
		sed -nE 's/^([a-zA-Z]\w+)(@@.*)?$/void \1(void) { __builtin_trap(); }/p' |
		sort -u >others.c
	grep -q ' SSL_CTX_new(' others.c
	compile -shared -fPIC -o others.so others.c
	on_each_python 42 <<<"import ctypes, hashlib, numpy
ctypes.CDLL('./others.so', ctypes.RTLD_GLOBAL)$OVER_THE_NETWORK"
}

test_gpu_maps_are_built_in() {
	echo 'int cuGetProcAddress;' | compile -shared -o libcuda.so.1 -x c -
	run env LD_LIBRARY_PATH="$PWD" python -c \
		'import libstage; libstage.open().map("m", ["uint8"], device="cuda:0")'
	assert_output 'the CUDA driver is older than CUDA 12'
}

test_stagectl_has_every_feature() {
	local port

	assert_eq "$venvs/0/bin/stagectl" "$(command -v stagectl)"
	expect 0 "^stagectl $(basename "${wheels[0]}" | cut -d- -f2) " --version
	make_secret
	export STAGE_SECRET_FILE=secret
	stagectl serve --listen tls://127.0.0.1:0 --metrics 127.0.0.1:0 >said &
	wait_until grep -qs '/metrics' said
	stagectl create m --field x:int64
	python -c 'import numpy; numpy.savez_compressed("x.npz", x=numpy.arange(3))'
	expect 0 '' put -e "$(grep -Eo 'tls://[0-9.:]+' said)" m 7 x.npz
	expect 0 '"name": *"m"' stat --json
	port=$(sed -n 's|.*http://127.0.0.1:\([0-9]*\)/metrics.*|\1|p' said)
	exec 3<>"/dev/tcp/127.0.0.1/$port"
	printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3
	grep -q '^stage_' <&3
	mkfifo keys
	TERM=vt100 script -qec 'stty rows 24 cols 80; stagectl top' /dev/null <>keys >screen &
	wait_until grep -qs BOTTLENECK screen
	echo q >keys
	await $! 0
}

# It uses nothing of this machine but the libraries that manylinux promises.
test_nothing_else_is_needed() {
	local files=("$site"/libstage/{*.so*,stagectl} "$site"/libstage.libs/*)

	run ldd "${files[@]}"
	assert_output "libssl-.* => $site/"
	output=$(sed -E "\\| => $site/|d; /^\slib(c|dl|gcc_s|m|pthread|rt|z)\.so\.[0-9] => \//d" <<<"$output")
	refute_output ' => '
	run readelf -d "${files[@]}"
	assert_output 'PATH.*ORIGIN'
	refute_output 'PATH.*(\[|:)/'
}

test_each_bundled_library_has_its_licence() {
	local library package

	for library in "$site"/libstage.libs/*; do
		read -r _ package _ < <(grep -F "${library##*/}: " "$site"/libstage-*/licenses/BUNDLED.txt)
		grep -qi copyright "$site"/libstage-*/licenses/"$package"/[CL]*
	done
}

tap_main "$@"
