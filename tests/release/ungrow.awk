# usage: awk -f ungrow.awk OLD.abi NEW.abi
# Prints NEW without what its size-led structs have gained past their ends in OLD. A suppression
# rule of abidiff's would also hide any other change to such a struct.

function attribute(name) {
	if (!match($0, " " name "='[^']*'"))
		return ""
	return substr($0, RSTART + length(name) + 3, RLENGTH - length(name) - 4)
}

/<class-decl / { tag = attribute("name"); bits = attribute("size-in-bits") + 0 }
/<union-decl / { tag = "" }
/<data-member / { offset = attribute("layout-offset-in-bits") + 0 }

NR == FNR {
	if (/<var-decl name='size'/ && tag && !offset)
		old_bits[tag] = bits
	next
}

tag in old_bits && bits > old_bits[tag] {
	if (/<class-decl /)
		sub(/size-in-bits='[0-9]+'/, "size-in-bits='" old_bits[tag] "'")
	else if (/data-member|<var-decl / && offset >= old_bits[tag])
		next
}
/<\/class-decl>/ { tag = "" }
{ print }
