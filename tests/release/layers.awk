# usage: awk -f layers.awk docs/architecture.md FILE...
# Run from the root. Names each #include that points up the table of layers, or from a folder that
# is held to the public headers to a private one. Folders of one row may lean on each other one way.

function folder_of(path,   folder) {
	for (folder in row)
		if (index(path, folder) == 1)
			return folder
}

function tidy(path) {
	while (sub(/[^\/.][^\/]*\/\.\.\//, "", path) || sub(/\/\.\//, "/", path))
		continue
	return path
}

# The file of ours that NAME stands for, if any.
function resolve(name,   beside, places, i, path) {
	beside = FILENAME
	sub(/[^\/]*$/, "", beside)
	split(beside " libstage/include/ uapi/ libstage/ tests/", places, " ")
	for (i = 1; i in places; i++)
		if ((path = tidy(places[i] name)) in known)
			return path
	return name in known ? name : ""
}

function complain(why) {
	print FILENAME ":" FNR ": " why
	failed = 1
}

BEGIN { for (i = 2; i < ARGC; i++) known[ARGV[i]] = 1 }

NR == FNR {
	if (/^## /)
		in_table = $0 == "## Layers"
	if (in_table && /^\| `/) {
		split($0, cells, "|")
		nr_rows++
		for (i = split(cells[2], words, "`") - 1; i > 0; i -= 2) {
			row[words[i]] = nr_rows
			public_only[words[i]] = /Public headers only/
		}
	}
	next
}

# Tests are read only so that an include of one of their files is known for what it is.
FILENAME ~ /^tests\// { next }

FNR == 1 && !(from = folder_of(FILENAME)) { complain("its folder is not in the table") }

from && /^[ \t]*#[ \t]*include/ && match($0, /["<][^">]+/) {
	if (!(path = resolve(substr($0, RSTART + 1, RLENGTH - 1))))
		next
	if ((to = folder_of(path)) == from)
		next
	uses[from, to] = 1
	if (!to || row[to] < row[from])
		complain(path " lies above " from)
	else if (public_only[from] && row[to] != nr_rows)
		complain(path " is not a public header")
	else if (row[to] == row[from] && (to, from) in uses)
		complain(from " and " to " include each other")
}

END { exit failed }
