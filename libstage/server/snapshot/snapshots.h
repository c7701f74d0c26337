/* What the rest of the server sees of snapshots. All of it is called without the lock. */
#pragma once

#include "server/state.h"

struct snapshots {
	struct worker *worker;
	bool stopped;	 /* also read without the lock */
	bool saves_soon; /* see state_expect_end() */
	bool restored;	 /* it began with the state of an earlier server */
	int io;
	struct state *state; /* NULL unless the server keeps one */
};

/* requests.c, which also has server_begin_snapshot(). */
int snapshots_init(struct server *server, int io);
/* Ends the jobs of clients, and refuses new ones. */
void snapshots_stop(struct server *server);

/*
 * state.c: the state that outlasts the server. Without one, these do nothing.
 */

/* Before any client is served. From then on the server saves its maps when it ends. */
int state_restore(struct server *server, const struct stage_open_opts *opts);
bool state_was_restored(const struct conn *conn);
/*
 * If @conn is the owner: from now on the leases of clients that go set no key aside, and no put of
 * a batch stops half way.
 */
void state_expect_end(struct conn *conn);
/* No request on a map starts after this. */
void state_hold_maps(struct server *server);
/* Under the lock, which it may give up. All that has been admitted is complete after this. */
void state_await_copies(struct server *server);
/* Once all rings are stopped, and before anything is cancelled. */
void state_capture(struct server *server);
/* While the GPUs are still open. */
void state_write(struct server *server);
