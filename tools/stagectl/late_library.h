/*
 * Libraries that are loaded only for the command that uses them. Some bring TLS libraries with
 * them, which would more than double the memory of every server.
 */
#pragma once

#include "util.h"

/* Returns an enum status. A NULL @soname stands for a library that was linked after all. */
int late_library_open(const char *feature, const char *soname, void **libraryp);
/* Ends the program if there is no such function. */
void *late_library_find(void *library, const char *name);

/* The function @name of @library, with the type that its header declares. */
#define LATE(library, name) ((__typeof__(&(name)))late_library_find(library, #name))
