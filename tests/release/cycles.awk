# usage: nm -A -g OBJECT... | awk -v most=N -f cycles.awk
# Names each set of more than N objects that all depend on each other, and fails if there is one.

{
	object = $1
	sub(/:.*/, "", object)
	objects[object] = 1
	if ($(NF - 1) == "U")
		needs[object, $NF] = 1
	else
		home[$NF] = object
}

END {
	for (pair in needs) {
		split(pair, parts, SUBSEP)
		if (parts[2] in home)
			reaches[parts[1], home[parts[2]]] = 1
	}
	for (via in objects)
		for (from in objects)
			if ((from, via) in reaches)
				for (to in objects)
					if ((via, to) in reaches)
						reaches[from, to] = 1
	for (first in objects) {
		if (first in counted)
			continue
		size = 0
		members = ""
		for (other in objects)
			if ((first, other) in reaches && (other, first) in reaches) {
				counted[other] = 1
				size++
				members = members " " other
			}
		if (size > most) {
			print "a cycle of " size ":" members
			failed = 1
		}
	}
	exit failed
}
