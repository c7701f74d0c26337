/* Names are any bytes. These functions make text of them, and keep distinct names distinct. */
#pragma once

#include <stddef.h>

enum text_style {
	/* A backslash, and whatever does not show as itself, become \\, \n, \t or \xNN. */
	TEXT_TERMINAL,
	/* Valid UTF-8 stays. Each other byte, and each of a U+FFFD, becomes U+FFFD and its hex. */
	TEXT_UNICODE,
	/* The same, for controls too, and with the escapes of a Prometheus label's value. */
	TEXT_LABEL,
};

/* Output is UTF-8 whatever the user's locale says, so widths are looked up in one that is. */
void text_init(void);

/* Returns a string to free. */
char *text_escape(const char *raw, enum text_style style);

/* These take escaped text. text_fit() returns how many bytes of it fill at most @columns. */
size_t text_width(const char *text);
size_t text_fit(const char *text, size_t columns);
