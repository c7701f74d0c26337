#!/bin/bash
# top and waits name what wedges a real pipeline. stat --interval prints the page that top draws.
# shellcheck source=tests/tools/common.sh
. "${top_srcdir:-.}/tests/tools/common.sh"

# hang ARGUMENT...: leases a key, sets $holder, and keeps the key until that process is killed.
hang() {
	# shellcheck disable=SC2016 # The command's own shell expands it.
	stagectl lease "$@" --run ': >held; exec tail --pid="$PPID" -f /dev/null' &
	holder=$!
	wait_until test -e held
}

top_says() {
	expect 0 "$1" stat --interval 10ms --count 1
}

test_a_holder_that_hangs() {
	serve
	bytes_map jobs
	stagectl put jobs 5 x=data
	hang jobs
	park 1 popitem jobs x=out >key
	park 2 get jobs 5
	top_says '^jobs .* holder '
	assert_output "^jobs: process $holder has held key 5 for [0-9.]+m?s\.$"
	expect 0 "^Map \"jobs\" is held up: process $holder has held key 5 for " waits
	assert_output " get +5 .* leased to process $holder for "
	kill "$holder"
	wait_until test -s out
}

test_a_join_that_has_lost_a_frame() {
	serve
	stagectl create frames -f left:uint8 -f middle:uint8 -f right:uint8 --memory-limit 24
	echo payload >data
	for key in 17 18 19; do
		stagectl put frames "$key" left=data
	done
	park 1 put frames 20 left=data
	top_says '^frames .* join '
	assert_output '^frames: key 17 has lacked middle, right for .*; 3 keys are incomplete\.$'
	expect 0 '^Map "frames" is held up: key 17 has lacked middle, right for ' waits
	refute_output 'larger bounds|consumers are slow'
	stagectl drop frames 17 >/dev/null
	await $! 0
}

test_a_group_that_lags() {
	serve
	bytes_map samples --field reward:uint8 --group log=x --group score=x --group train --capacity 3
	for key in 1 2 3; do
		stagectl put samples "$key" x=data
	done
	stagectl popitem samples --group log --count 2 --discard-rest >/dev/null
	park 1 popitem samples --group train --discard-rest
	park 2 put samples 4 x=data
	top_says '^samples +\[#+\+?\] +[34]/3 .* group '
	assert_output '^samples: group "score" is the slowest, with [34] keys to take\.$'
	expect 0 '^Map "samples" is held up: group "score" is the slowest' waits
	assert_output ' samples +train +lease +next '
	refute_output 'has lacked'
	hang samples --group score
	top_says "^samples: process $holder of group \"score\" has held key 1 "
	park 3 pop samples 1 --group score --discard-rest
	expect 0 " score +lease +1 .* leased to process $holder for " waits
}

test_a_full_pool() {
	serve --pool-limit 12M
	bytes_map backlog
	bytes_map small
	bytes_map victim
	head -c 1M /dev/zero >big
	stagectl put small 0 x=big
	while stagectl put backlog auto x=big >/dev/null 2>&1; do :; done
	top_says '^victim .* memory '
	assert_output '^Pool CPU:0 is full: map backlog holds 10(\.0)?M, map small 1(\.0)?M\.$'
	expect 0 '^Pool CPU:0 is full: map backlog holds ' waits
	stagectl clear backlog
	top_says '^victim .* idle '
	refute_output 'is full'
}

test_a_remote_client_shows_its_host() {
	local port

	need_built OPENSSL
	(umask 077 && head -c 32 /dev/urandom | base64 >secret)
	export STAGE_SECRET_FILE=secret
	stagectl serve --listen tls://127.0.0.1:0 >said &
	wait_until grep -qs ^ready: said
	port=$(sed 's|.*tls://127.0.0.1:\([0-9]*\).*|\1|' said)
	bytes_map jobs
	stagectl put jobs 5 x=data
	hang jobs -e "tls://127.0.0.1:$port"
	park 1 popitem jobs x=out -e "tls://127.0.0.1:$port"
	top_says "^jobs: process $holder on 127.0.0.1 has held key 5 "
	expect 0 "^ *$! +127.0.0.1 +jobs +lease " waits
	expect 0 " process $holder on 127.0.0.1 for " keys jobs
	expect 0 "^ *[0-9]+ +$holder .* 127.0.0.1$" stat
	expect 0 "^stage_ring_entries.*pid=\"$holder\",host=\"127.0.0.1\"" stat --prometheus
}

tap_main "$@"
