/* Reads device strings from left to right, and words errors that point at the bad part. */
#pragma once

#include "core/error.h"

struct scanner {
	const char *what; /* such as "device name" */
	const char *text;
	const char *at;	  /* the next byte to read */
	const char *part; /* the stretch of @text that an error quotes */
	const char *part_end;
};

/* Until scan_part() is called, an error quotes all of @text. */
struct scanner scan_start(const char *what, const char *text);

/* Marks the next @len bytes as the part that an error quotes. */
void scan_part(struct scanner *scan, size_t len);

/* Like fail(), with a message that points at the next byte. */
#define scan_fail(scan, err, ...) (error_set(__VA_ARGS__), scan_locate_error(scan), (err))
void scan_locate_error(const struct scanner *scan);

/* Steps over @literal if it comes next. */
bool scan_literal(struct scanner *scan, const char *literal);

/* These return 0 or -EINVAL. @field, such as "job", is for the message. */
int scan_word(struct scanner *scan, const char *field, char *word, size_t size);
int scan_number(struct scanner *scan, const char *field, int *number);
int scan_part_end(const struct scanner *scan);

/* Checks that the first @size bytes of @word hold a whole job or type name. 0 or -EINVAL. */
int check_device_word(const char *field, const char *word, size_t size);
