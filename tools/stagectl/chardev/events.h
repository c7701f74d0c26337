/* The device's event loop: io_uring, or epoll in its place. One thread waits in it. */
#ifndef CHARDEV_EVENTS_H
#define CHARDEV_EVENTS_H

#include <stage.h>

#define container_of(ptr, type, member) ((type *)((char *)(ptr)-offsetof(type, member)))

/* @ready is called while @fd is readable. It may add and remove any source, itself too. */
struct event_source {
	int fd;
	void (*ready)(struct event_source *source);
	uint64_t key; /* private; 0 unless it is in a loop */
};

struct events;

/* These three return 0 or a negative errno. */
int events_new(enum stage_io io, struct events **eventsp);
int events_add(struct events *events, struct event_source *source);
/* Runs what is ready, first waiting for that until @deadline, if it is not 0. */
int events_wait(struct events *events, uint64_t deadline);

/* Does nothing to a source that is not in the loop. Call it before closing the descriptor. */
void events_del(struct events *events, struct event_source *source);
void events_free(struct events *events);

#endif
