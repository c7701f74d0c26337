/* Included ahead of every file: a process that ends with _exit() would take its counts with it. */
#include <stdlib.h>
#include <unistd.h>

void __gcov_dump(void);

#define _exit(status) (__gcov_dump(), _Exit(status))
