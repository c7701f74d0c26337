#!/bin/bash
# The camera example records every instant once and in order, whichever frames are dropped.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

test_every_instant_is_recorded() {
	local dropped late swept

	"$top_builddir/tools/examples/camera-join" >recorded 2>said
	grep -q ' and 0 are left$' said
	read -r dropped late swept _ < <(tail -n 1 said | tr -cs 0-9 ' ' && echo)
	((dropped > 100 && dropped < 200))

	# Each frame is under its own instant and camera, and only those that never came are missing.
	# A key that was swept held one to three of them.
	awk -v absent=$((dropped + late)) -v swept="$swept" '
		$1 != NR - 1 ":" { wrong++ }
		{
			for (i = 2; i <= 4; i++)
				if ($i == "-") absent--
				else if ($i != (NR - 1 + i - 2) % 256) wrong++
		}
		END { exit wrong || -absent < swept || -absent > 3 * swept || NR != 500 }' recorded

	# The viewer only goes forward, and holds nobody up.
	sed -n 's/^viewing //p' said >viewed
	sort -nuc viewed
	(($(wc -l <viewed) > 0 && $(wc -l <viewed) < 500))
}

tap_main "$@"
