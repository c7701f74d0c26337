# Reads preprocessed headers and their macros. Lists each constant, struct and member of libstage's
# in the vocabulary of frozen.h, without its value.

# Not include guards, macros with parameters, attributes, initialisers, or the release's number.
$1 == "#define" {
	if ($2 ~ /^STAGE_[A-Z0-9_]+$/ && $2 !~ /^STAGE_VERSION/ && NF > 2 && !/[{"]|__attribute__/)
		print "CONSTANT(" $2 ");"
	next
}

in_enum && match($0, /STAGE_[A-Z0-9_]+/) { print "CONSTANT(" substr($0, RSTART, RLENGTH) ");" }
/^enum .*\{$/ { in_enum = 1 }
/^struct stage_[a-z0-9_]+ \{$/ { tag = $2; nr_members = 0 }
/^\}/ { in_enum = 0; tag = "" }

tag && /[^}];$/ {
	gsub(/\[[^]]*\]|\)\(.*|;/, "")
	nr_names = split($0, names, ",")
	for (i = 1; i <= nr_names; i++) {
		sub(/.*[^A-Za-z0-9_]/, "", names[i])
		if (!nr_members++)
			print (names[i] == "size" ? "SIZE_AT_LEAST(" : "SIZE(") tag ");"
		print "MEMBER(" tag ", " names[i] ");"
	}
}
