#!/bin/bash
# stagectl with GPUs: the stand-in driver's two.
# shellcheck source=tests/tools/common.sh
. "${top_srcdir:-.}/tests/tools/common.sh"

use_standin() {
	need_built CUDA
	unset CUDA_VISIBLE_DEVICES
	export LD_LIBRARY_PATH=$top_builddir/tests/gpu/standin
}

has_loaded_cuda() {
	grep -q libcuda "/proc/$server/maps"
}

test_devices_follow_the_visible_list() {
	use_standin
	expect 1 '' serve --visible-devices 7
	serve --visible-devices 1,0
	expect 0 '/device:GPU:0 +210 .* 0 +1 +GPU-[0-9a-f-]{36}$' devices
	assert_output '/device:GPU:1 +210 .* 1 +0 +GPU-'
	expect 0 '^winner: .*/device:GPU:0$' resolve gpu
	assert_eq 2 "$(grep -c '^match: ' <<<"$output")"
	expect 0 '^CUDA +ok +2 GPUs' doctor
	CUDA_VISIBLE_DEVICES='' expect 0 '^CUDA +warning +the driver sees no card' doctor
}

test_resolve_agrees_with_create_on_the_callers_ordinals() {
	local order device winner

	use_standin
	serve
	for order in 0,1 1,0 1; do
		for device in cuda:0 cuda:1 GPU:1 GPU:5; do
			export CUDA_VISIBLE_DEVICES=$order
			winner=$(stagectl resolve "$device" --soft-placement | sed -n 's/^winner: *//p')
			assert_eq "$(stagectl create "$order$device" -f int8 --device "$device" \
				--soft-placement)" "$winner"
		done
	done
	expect 0 '^winner: .*/device:GPU:1$' resolve cuda:0
	expect 1 'sees no card as cuda:1' resolve cuda:1
}

test_a_batch_goes_through_a_gpu_map_and_leaves_its_quota_free() {
	use_standin
	serve --quota a=1500K
	stagectl create a/m -f x:uint8:65536 --device cuda:0 --group g
	head -c 1M /dev/urandom >rows
	stagectl put a/m 0 --batch x=rows
	stagectl put a/m 16 --batch x=rows
	stagectl popitem a/m --group g --count 16 x=out >/dev/null
	cmp rows out
	stagectl clear a/m
	assert_eq 0 "$(metric quota_in_use_bytes)"
}

test_arrays_go_through_a_gpu_map() {
	use_standin
	serve
	stagectl create ongpu --field x:uint8 --field y:uint8 --device cuda:0
	head -c 100k /dev/urandom >data
	stagectl put ongpu 1 x=data y=data
	expect 0 '^ +1 +GPU:0 ' stat
	unset LD_LIBRARY_PATH
	stagectl get ongpu 1 x=got
	stagectl pop ongpu 1 x=x.out
	stagectl popitem ongpu y=y.out
	for file in got x.out y.out; do
		cmp data "$file"
	done
	assert_eq 0 "$(metric map_keys)"
	[ "$(metric map_copy_waits_total)" -ge 3 ]
	expect 0 '^stage_map_copy_wait_seconds_total.* [0-9.]*[1-9]' stat --prometheus
	assert_output '^stage_pool_bounced_bytes_total.*GPU:0.* [1-9][0-9]{5}$'
	expect 0 '"copied": ?[1-9][0-9]{5}' stat --json
}

test_only_a_question_about_gpus_starts_cuda_in_the_server() {
	use_standin
	serve
	bytes_map m
	for command in ls stat waits 'resolve cpu' 'servers ./server.sock'; do
		# shellcheck disable=SC2086
		stagectl $command >/dev/null
	done
	! has_loaded_cuda || fail "watching started CUDA"
	stagectl devices
	has_loaded_cuda
}

tap_main "$@"
