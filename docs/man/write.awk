# Writes the entries of read.awk as manual pages, and fills in the overviews.
#
#	awk -v out=FOLDER -v srcdir=TOP -v version=V -f read.awk -f write.awk HEADER...
#
# FOLDER must hold man3, man4 and man7. In an overview's source, @VERSION@ is the version, a line
# @INDEX@ lists the pages, and a line "@EXAMPLE@ FILE" shows a file of the tree.

function put(line) {
	print line >page
}

function section(e) {
	return kind[e] == "function" ? "3" : kind[e] == "define" ? "3const" : "3type"
}

# Makes text appear as it is, so that it can be pasted into a program.
function literal(text,    result, i, c) {
	for (i = 1; i <= length(text); i++) {
		c = substr(text, i, 1)
		result = result (c in escapes ? escapes[c] : c)
	}
	return (result ~ /^\./ ? "\\&" : "") result
}

function expand_tabs(line,    at) {
	while ((at = index(line, "\t")))
		line = substr(line, 1, at - 1) substr("        ", 1, 8 - (at - 1) % 8) \
			substr(line, at + 1)
	return line
}

# Remembers a page for SEE ALSO.
function refer(e) {
	if (e != current && !((current, e) in referred)) {
		referred[current, e] = 1
		see_also = see_also ".BR " name[e] " (" section(e) "),\n"
	}
}

function mark_word(word,    is_call) {
	if (sub(/^@/, "", word))
		return "\\fI" word "\\fP"
	sub(/^%/, "", word)
	is_call = sub(/\(\)$/, "", word)
	if (word in entry_of)
		refer(entry_of[word])
	else if (is_call)
		complain(place[current], "there is no function " word)
	return "\\fB" literal(word) "\\fP" (is_call ? "()" : "")
}

function prose(text,    result, word) {
	while (match(text, /@[a-z_]+|%?STAGE_[A-Z0-9_]+|stage_[a-z0-9_]+(\(\))?|-E[A-Z0-9]+/)) {
		word = substr(text, RSTART, RLENGTH)
		result = result literal(substr(text, 1, RSTART - 1))
		text = substr(text, RSTART + RLENGTH)
		result = result mark_word(word)
	}
	return result literal(text)
}

function put_paras(e,    i) {
	for (i = 1; i <= nr_paras[e]; i++)
		put(".PP\n" prose(para[e, i]))
}

function put_prototype(e,    list, nr, i, line, width, indent, arg, at) {
	line = substr(code[e], 1, index(code[e], "("))
	sub(/^STAGE_API /, "", line)
	gsub(/\n[ \t]*/, " ", line)
	width = length(line)
	indent = sprintf("%" (width > 28 ? 8 : width) "s", "")
	nr = inner_parts(e, list)
	for (i = 1; i <= nr; i++) {
		if (width + length(list[i]) > 68) {
			put("\\fB" line "\\fR")
			line = indent
			width = length(indent)
		} else if (i > 1) {
			line = line " "
		}
		arg = arg_name[e, i]
		at = match(list[i], "[ *]" arg "($|\\[)")
		line = line substr(list[i], 1, at) "\\fI" arg "\\fB" \
			substr(list[i], at + 1 + length(arg)) (i < nr ? "," : "")
		width += length(list[i]) + 2
	}
	put("\\fB" line (nr ? "" : "void") ");\\fR")
}

function put_synopsis(e,    lines, nr, i) {
	put(".SH SYNOPSIS\n.nf")
	put(".B #include <" (header[e] == "stage/uapi.h" ? header[e] : "stage.h") ">\n.PP")
	if (kind[e] == "function") {
		put_prototype(e)
	} else {
		nr = split(code[e], lines, "\n")
		for (i = 1; i <= nr; i++)
			put(literal(expand_tabs(lines[i])))
	}
	put(".fi")
}

function refer_to_types(e,    words, nr, i) {
	nr = split(code[e], words, /[^A-Za-z0-9_]+/)
	for (i = 1; i <= nr; i++)
		if (words[i] in entry_of && section(entry_of[words[i]]) == "3type")
			refer(entry_of[words[i]])
}

function write_page(e,    summary, i) {
	page = out "/man3/" name[e] "." section(e)
	see_also = ""
	summary = tolower(substr(brief[e], 1, 1)) substr(brief[e], 2)
	sub(/\.( .*)?$/, "", summary)
	put(".\\\" Made from <" header[e] ">.")
	put(".TH " name[e] " " section(e) " \"\" \"libstage " version "\" libstage\n.nh\n.ad l")
	put(".SH NAME\n" name[e] " \\- " literal(summary))
	if (kind[e] == "function")
		put(".SH LIBRARY\nlibstage (\\fIpkg\\-config \\-\\-cflags \\-\\-libs libstage\\fP)")
	put_synopsis(e)
	put(".SH DESCRIPTION\n" prose(brief[e]))
	for (i = 1; i <= nr_args[e]; i++)
		put(".TP\n\\fI" arg_name[e, i] "\\fP\n" prose(arg_text[e, i]))
	put_paras(e)
	if (returns[e] != "")
		put(".SH RETURN VALUE\n" prose(returns[e]))
	if (header[e] in common_errors && returns[e] ~ /^As |a common error/) {
		put(".SH COMMON ERRORS")
		put_paras(common_errors[header[e]])
	}
	refer_to_types(e)
	put(".SH SEE ALSO\n" see_also (header[e] == "stage/uapi.h" ? ".BR stage (4),\n" : "") \
		".BR libstage (7)")
	close(page)
}

function write_aliases(e,    list, nr, i) {
	nr = split(aliases[e], list, " ")
	for (i = 1; i <= nr; i++) {
		if (list[i] == name[e] || kind[e] != "define")
			continue
		page = out "/man3/" list[i] ".3const"
		put(".so man3/" name[e] "." section(e))
		close(page)
	}
}

function put_index(    e) {
	for (e = 1; e <= nr_entries; e++) {
		current = e
		if (kind[e] != "DOC") {
			put(".TP\n.BR " name[e] " (" section(e) ")\n" prose(brief[e]))
		} else if (name[e] != "Common errors") {
			put(".SS " name[e])
			put_paras(e)
		}
	}
}

function put_example(file,    line, status) {
	put(".EX")
	while ((status = getline line <file) > 0)
		put(literal(expand_tabs(line)))
	if (status < 0)
		complain(file, "cannot be read")
	close(file)
	put(".EE\n.nh")
}

function write_overview(title, number,    source, line, status) {
	source = srcdir "/docs/man/" title "." number ".in"
	page = out "/man" number "/" title "." number
	while ((status = getline line <source) > 0) {
		sub(/@VERSION@/, version, line)
		if (line == "@INDEX@")
			put_index()
		else if (sub(/^@EXAMPLE@ /, "", line))
			put_example(srcdir "/" line)
		else
			put(line)
	}
	if (status < 0)
		complain(source, "cannot be read")
	close(page)
}

BEGIN {
	escapes["\\"] = "\\e"
	escapes["-"] = "\\-"
	escapes["'"] = "\\(aq"
	escapes["`"] = "\\(ga"
	escapes["^"] = "\\(ha"
	escapes["~"] = "\\(ti"
}

END {
	if (failed)
		exit 1
	for (current = 1; current <= nr_entries; current++) {
		if (kind[current] != "DOC") {
			write_page(current)
			write_aliases(current)
		}
	}
	write_overview("libstage", 7)
	write_overview("stage", 4)
	exit failed
}
