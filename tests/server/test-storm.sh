#!/usr/bin/env bash
# Producers and consumers with short deadlines, while the server is stopped and continued and they
# are interrupted. STAGE_TEST_SEED repeats the choices, and STAGE_STORM_SECONDS sets the length.
# shellcheck source=tests/tools/common.sh
. "${top_srcdir:-.}/tests/tools/common.sh"

worker=${top_builddir:?}/tests/server/storm-worker
keys_each=3000
tap_timeout=$((60 + ${STAGE_STORM_SECONDS:-0}))

# Stops the server for up to 40 ms, a few times the workers' grace, and lets it run for up to 20.
shake() {
	kill -STOP "$server"
	sleep "0.0$((RANDOM % 4))$((RANDOM % 10))"
	kill -CONT "$server"
	sleep "0.0$((RANDOM % 2))$((RANDOM % 10))"
}

# Every key was put or found to exist, and has arrived. Only an unanswered put explains a key that
# exists, and each may add one arrival.
wrong_keys() {
	awk -v keys=$((2 * keys_each)) '{ n[$1, $2]++ } END {
		for (key = 0; key < keys; key++) {
			put = n["put", key]; got = n["got", key]
			if (put + n["exists", key] != 1 || got < 1 || got > put + n["unanswered", key])
				print key
		}
	}' ./*.log
}

round() {
	local map=$1 producers=() consumers=() i pid

	stagectl create "$map" --field x:int64 --capacity 8
	for i in 0 1; do
		"$worker" consume "$STAGE_ENDPOINT" "$map" "$RANDOM" >"consumer$i.log" &
		consumers+=($!)
		"$worker" produce "$STAGE_ENDPOINT" "$map" $((i * keys_each)) $keys_each "$RANDOM" 200 \
			>"producer$i.log" &
		producers+=($!)
	done
	for pid in "${producers[@]}"; do
		while kill -0 "$pid" 2>/dev/null; do
			shake
		done
		wait "$pid"
	done
	stagectl finish "$map"
	for pid in "${consumers[@]}"; do
		wait "$pid"
	done

	assert_eq '' "$(wrong_keys)"
	cat ./*.log >>totals
	stagectl rm "$map"
}

test_every_key_arrives_once() {
	local end=$((SECONDS + ${STAGE_STORM_SECONDS:-2})) rounds=0

	RANDOM=${STAGE_TEST_SEED:-1}
	serve --pool-limit 64M
	until [ $rounds -gt 0 ] && [ $SECONDS -ge $end ]; do
		round "m$((rounds++))"
	done
	awk '$1 == "late" && $2 > late { late = $2 } { n[$1]++ } END {
		printf "%d arrivals, %d unanswered puts, %d found to exist; the latest call ended %.1f ms past its grace\n",
			n["got"], n["unanswered"], n["exists"], late / 1e6 - 10 }' totals
}

tap_main "$@"
