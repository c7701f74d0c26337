#include "text.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

#include "util.h"

#define NOT_UTF8	 (-1)
#define REPLACEMENT	 0xfffd
#define REPLACEMENT_UTF8 "\xef\xbf\xbd"
#define LONGEST_ESCAPE	 5 /* of one byte */

void text_init(void)
{
	if (!setlocale(LC_CTYPE, "C.UTF-8"))
		setlocale(LC_CTYPE, "");
}

/* Returns the first character's length. Stricter than mbrtowc(), which goes past U+10FFFF. */
static size_t decode(const char *text, int *code)
{
	static const int smallest[] = { 0, 0, 0x80, 0x800, 0x10000 };
	const unsigned char *bytes = (const unsigned char *)text;
	size_t len = bytes[0] >= 0xf0 ? 4 : bytes[0] >= 0xe0 ? 3 : 2;
	int value = bytes[0] & (0xff >> (len + 1));

	*code = bytes[0] < 0x80 ? bytes[0] : NOT_UTF8;
	if (bytes[0] < 0xc0 || bytes[0] >= 0xf8)
		return 1;
	for (size_t i = 1; i < len; i++) {
		if ((bytes[i] & 0xc0) != 0x80)
			return 1;
		value = value << 6 | (bytes[i] & 0x3f);
	}
	if (value < smallest[len] || value > 0x10ffff || (value >= 0xd800 && value <= 0xdfff))
		return 1;
	*code = value;
	return len;
}

/* Characters that show nothing, look like a space, or change the direction of their neighbours. */
static bool is_invisible(int code)
{
	static const int ranges[][2] = {
		{ 0xa0, 0xa0 },	    { 0xad, 0xad },	{ 0x34f, 0x34f },   { 0x61c, 0x61c },
		{ 0x180b, 0x180f }, { 0x2000, 0x200f }, { 0x2028, 0x202f }, { 0x205f, 0x206f },
		{ 0xfe00, 0xfe0f }, { 0xfeff, 0xfeff }, { 0xfff9, 0xfffb }, { 0xe0000, 0xe0fff },
	};

	for (size_t i = 0; i < ARRAY_SIZE(ranges); i++)
		if (code >= ranges[i][0] && code <= ranges[i][1])
			return true;
	return false;
}

static bool stays(int code, enum text_style style, bool at_edge)
{
	if (code == NOT_UTF8)
		return false;
	if (style == TEXT_UNICODE)
		return code != REPLACEMENT;
	if (code < ' ' || (code >= 0x7f && code < 0xa0) || is_invisible(code))
		return false;
	if (style == TEXT_LABEL)
		return code != REPLACEMENT;
	return code == ' ' ? !at_edge : iswprint(code);
}

/* The letter that follows a backslash to stand for @code, or 0. */
static char escape_letter(int code, enum text_style style)
{
	if (style == TEXT_UNICODE)
		return 0;
	if (code == '\\' || (code == '"' && style == TEXT_LABEL))
		return (char)code;
	if (code == '\t' && style == TEXT_TERMINAL)
		return 't';
	return code == '\n' ? 'n' : 0;
}

char *text_escape(const char *raw, enum text_style style)
{
	const char *mark = style == TEXT_TERMINAL ? "\\x" : REPLACEMENT_UTF8;
	char *text = must(malloc(strlen(raw) * LONGEST_ESCAPE + 1)), *end = text;

	for (const char *at = raw; *at;) {
		int code;
		size_t len = decode(at, &code);
		char letter = escape_letter(code, style);

		if (letter)
			end += sprintf(end, "\\%c", letter);
		else if (stays(code, style, at == raw || !at[len]))
			end = mempcpy(end, at, len);
		else
			for (size_t i = 0; i < len; i++)
				end += sprintf(end, "%s%02x", mark, (unsigned char)at[i]);
		at += len;
	}
	*end = '\0';
	return text;
}

/* Takes characters while they fit in *@columns, which it lowers. Returns their bytes. */
static size_t advance(const char *text, size_t *columns)
{
	size_t used = 0;

	while (text[used]) {
		int code;
		size_t len = decode(text + used, &code);
		size_t width = abs(wcwidth(code));

		if (width > *columns)
			break;
		*columns -= width;
		used += len;
	}
	return used;
}

size_t text_width(const char *text)
{
	size_t left = SIZE_MAX;

	advance(text, &left);
	return SIZE_MAX - left;
}

size_t text_fit(const char *text, size_t columns)
{
	return advance(text, &columns);
}
