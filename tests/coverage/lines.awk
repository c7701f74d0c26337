# Sums up the output of "gcov --stdout" for the library. A line of a header counts once, and has
# run if it has in any file that includes it. The lines that have not are written to $missed.
BEGIN { FS = ":" }

$2 + 0 == 0 && $3 == "Source" { file = $4; next }
file !~ /^libstage\// || file ~ /^libstage\/python\// || $2 + 0 == 0 || $1 ~ /-$/ { next }

{
	place = file ":" $2 + 0
	ran[place] += $1 !~ /[#=]/
	text[place] = substr($0, length($1 $2) + 3)
}

END {
	sorted = "sort -t: -k1,1 -k2,2n >" missed
	printf "" | sorted
	for (place in ran) {
		split(place, path, "/")
		lines[path[2]]++
		covered[path[2]] += ran[place] > 0
		if (!ran[place])
			print place ":" text[place] | sorted
	}
	close(sorted)
	for (folder in lines) {
		print row(folder, covered[folder], lines[folder]) | "sort"
		all_covered += covered[folder]
		all_lines += lines[folder]
	}
	close("sort")
	if (!all_lines)
		exit 1
	print row("total", all_covered, all_lines)
}

function row(name, part, whole) {
	return sprintf("%-8s %5d of %5d lines  %5.1f%%", name, part, whole, 100 * part / whole)
}
