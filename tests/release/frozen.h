/* The vocabulary of the .frozen files, as asserts. Sizes and offsets are in bytes. */
#include <stddef.h>

/* Behind the builtin, a compiler folds the cast of a pointer too. */
#define CONSTANT(name, value)                                                         \
	_Static_assert(__builtin_constant_p(name) ? (long long)(name) == (value) : 0, \
		       #name " has changed")

#define SIZE(tag, size) _Static_assert(sizeof(struct tag) == (size), #tag " has changed its size")

/* For a struct that starts with its size, and so may grow at its end. */
#define SIZE_AT_LEAST(tag, size) _Static_assert(sizeof(struct tag) >= (size), #tag " has shrunk")

#define MEMBER(tag, member, offset, size)                                   \
	_Static_assert(offsetof(struct tag, member) == (offset) &&          \
			       sizeof(((struct tag *)0)->member) == (size), \
		       #tag "." #member " has moved or changed its size")
