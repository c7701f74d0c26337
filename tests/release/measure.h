/* The vocabulary of frozen.h, as statements that print each line with its present values. */
#include <stddef.h>
#include <stdio.h>

#define CONSTANT(name) printf("CONSTANT(%s, %lld);\n", #name, (long long)(name))

#define SIZE(tag) printf("SIZE(%s, %zu);\n", #tag, sizeof(struct tag))

#define SIZE_AT_LEAST(tag) printf("SIZE_AT_LEAST(%s, %zu);\n", #tag, sizeof(struct tag))

#define MEMBER(tag, member)                                                                \
	printf("MEMBER(%s, %s, %zu, %zu);\n", #tag, #member, offsetof(struct tag, member), \
	       sizeof(((struct tag *)0)->member))
