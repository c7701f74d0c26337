#!/bin/bash
# The camera example records every instant once and in order, whichever frames are dropped.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

test_every_instant_is_recorded() {
	local dropped late

	"$top_builddir/tools/examples/camera-join" >recorded 2>said
	read -r dropped late < <(
		sed -En 's/^([0-9]+) frames were dropped and ([0-9]+) came late; 0 keys are left$/\1 \2/p' said
	)
	((dropped > 100 && dropped < 200))

	# Each frame is under its own instant and camera, and only those that never came are missing.
	awk -v absent=$((dropped + late)) '
		$1 != NR - 1 ":" { wrong++ }
		{
			for (i = 2; i <= 4; i++)
				if ($i == "-") absent--
				else if ($i != (NR - 1 + i - 2) % 256) wrong++
		}
		END { exit wrong || absent || NR != 500 }' recorded

	# The viewer only goes forward, and holds nobody up.
	sed -n 's/^viewing //p' said >viewed
	sort -nuc viewed
	(($(wc -l <viewed) > 0 && $(wc -l <viewed) < 500))
}

tap_main "$@"
