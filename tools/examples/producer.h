/* The processes that decode the data set, and what they and the consumer agree on. */
#pragma once

#include <stage.h>
#include <sys/types.h>

#define NR_CLASSES 10
#define MAX_PIXELS (512 * 512)

/* Each set has a map. A sample's key is its position in the set, and each field has a producer. */
enum set {
	TRAIN,
	TEST,
	NR_SETS
};
enum field {
	IMAGE,
	LABEL,
	NR_FIELDS
};

static const char *const set_names[NR_SETS] = { "train", "test" };
static const char *const field_names[NR_FIELDS] = { "image", "label" };

/*
 * Forks a producer for each field, for the maps of the server at @endpoint. Returns 0 once the
 * server watches them all, or -1 after printing why not. One that was not forked has a pid of -1.
 */
int producers_start(const char *endpoint, const char *folder, pid_t pids[NR_FIELDS]);
/* Becomes one producer, for a consumer that may be on another host, and ends with its status. */
__attribute__((noreturn)) void producer_run(const char *endpoint, const char *folder,
					    enum field field);
