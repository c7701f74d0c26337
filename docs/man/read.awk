# Reads the kernel-doc comments of headers into entries, for write.awk. Both are POSIX awk.
#
# A comment starts with one of these lines, and covers the code up to the next blank line:
#
#	NAME() - brief		struct NAME - brief	enum NAME - brief
#	DOC: title		typedef NAME - brief	define NAME - brief
#
# "@name: text" lines follow, then paragraphs, of which one may start with "Return:". A define's
# page also serves the macros that follow it. A header's first DOC introduces it in the index, and
# its "DOC: Common errors" goes to each function that returns "a common error", or "As" another.
#
# Entry E has kind[E], name[E], brief[E], header[E], code[E], returns[E], the arguments
# arg_name[E, 1..nr_args[E]] and arg_text[E, ...], and the paragraphs para[E, 1..nr_paras[E]].
# entry_of[WORD] is the entry that declares a name.

function complain(where, text) {
	print where ": " text >"/dev/stderr"
	failed = 1
}

function begin_entry(line,    dash, subject, words) {
	e = ++nr_entries
	place[e] = FILENAME ":" FNR
	header[e] = FILENAME
	sub(/.*\//, "stage/", header[e])
	if (sub(/^DOC: /, "", line)) {
		kind[e] = "DOC"
		name[e] = line
		if (line == "Common errors")
			common_errors[header[e]] = e
		return
	}
	dash = index(line, " - ")
	subject = substr(line, 1, dash - 1)
	brief[e] = substr(line, dash + 3)
	if (subject ~ /^[a-z0-9_]+\(\)$/)
		subject = "function " substr(subject, 1, length(subject) - 2)
	if (subject !~ /^(function|struct|enum|typedef|define) [A-Za-z0-9_]+$/)
		complain(place[e], "expected a name, a dash and a brief description")
	split(subject, words, " ")
	kind[e] = words[1]
	name[e] = words[2]
	entry_of[name[e]] = e
}

function add_text(line) {
	if (line == "") {
		part = "none"
	} else if (part == "args" && match(line, /^@[A-Za-z0-9_.]+: /)) {
		arg_name[e, ++nr_args[e]] = substr(line, 2, RLENGTH - 3)
		arg_text[e, nr_args[e]] = substr(line, RLENGTH + 1)
	} else if (part == "args") {
		arg_text[e, nr_args[e]] = arg_text[e, nr_args[e]] " " line
	} else if (sub(/^Return: /, "", line)) {
		part = "return"
		returns[e] = line
	} else if (part == "return") {
		returns[e] = returns[e] " " line
	} else if (part == "para") {
		para[e, nr_paras[e]] = para[e, nr_paras[e]] " " line
	} else {
		part = "para"
		para[e, ++nr_paras[e]] = line
	}
}

function add_code(line) {
	code[e] = code[e] (code[e] == "" ? "" : "\n") line
	if (line ~ /^(#define |\t)STAGE_/ && kind[e] ~ /define|enum/) {
		match(line, /STAGE_[A-Z0-9_]+/)
		entry_of[substr(line, RSTART, RLENGTH)] = e
		aliases[e] = aliases[e] " " substr(line, RSTART, RLENGTH)
	}
}

# The name that a parameter, a member or an enumerator declares.
function declared(text) {
	sub(/ *(\[|=).*/, "", text)
	sub(/.*[^A-Za-z0-9_]/, "", text)
	return text
}

# Splits what stands between an entry's parentheses or braces into list[], and returns how many.
function inner_parts(e, list,    text, nr) {
	text = code[e]
	gsub(/\/\*([^*]|\*[^\/])*\*\//, "", text)
	gsub(/[ \t\n]+/, " ", text)
	if (!sub(/^[^({]*[({] ?/, "", text))
		return 0
	sub(/[;,]? ?[)}];$/, "", text)
	nr = split(text, list, /[;,] /)
	return text == "void" ? 0 : nr
}

# The comment names the same things as the code, in the same order.
function check_args(e,    list, nr, i, wanted, given) {
	nr = inner_parts(e, list)
	for (i = 1; i <= nr; i++)
		wanted = wanted " @" declared(list[i])
	for (i = 1; i <= nr_args[e]; i++)
		given = given " @" arg_name[e, i]
	if (wanted != given)
		complain(place[e], name[e] " has" wanted ", but its comment has" given)
}

function check_entry(e) {
	if (code[e] !~ "[ *]" name[e] "([^A-Za-z0-9_]|$)")
		complain(place[e], "the code after this comment does not declare " name[e])
	if (kind[e] == "function" && (returns[e] == "") != (code[e] ~ /^STAGE_API void [a-z]/))
		complain(place[e], name[e] " needs a Return: exactly if it returns something")
	# The binary contract describes its members beside them.
	if (kind[e] != "define" && header[e] != "stage/uapi.h")
		check_args(e)
}

/^\/\*\*$/ {
	state = "title"
	next
}

state == "title" {
	begin_entry(substr($0, 4))
	state = "comment"
	part = "args"
	next
}

state == "comment" && /^ \*\/$/ {
	state = kind[e] == "DOC" ? "" : "code"
	next
}

state == "comment" {
	sub(/^ \*[ \t]*/, "")
	add_text($0)
	next
}

state == "code" && /^(STAGE_ASSERT_SIZE|$)/ {
	check_entry(e)
	state = ""
}

/^STAGE_API / && (state != "code" || code[e] != "") {
	complain(FILENAME ":" FNR, "this function has no comment of its own")
}

state == "code" {
	add_code($0)
	next
}

FILENAME !~ /uapi\.h$/ && /^(struct|enum|typedef|#define) / && $2 !~ /^STAGE_(API|.*_H)$/ {
	complain(FILENAME ":" FNR, "this declaration has no comment")
}
