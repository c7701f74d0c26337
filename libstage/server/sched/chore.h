/*
 * Work that did not fit in its slice. The server's thread does it, turn about with its other jobs.
 */
#pragma once

#include "server/state.h"

struct chore {
	struct list link;
	/* Works until the server's slice is over, and adds the chore again if work is left. */
	void (*run)(struct chore *chore);
};

/* Works on the chores for one slice. True if any is left. */
bool chores_run(struct server *server);
void chores_run_urgent(struct server *server);

/* For a server that is ending, and keeps nobody's deadlines any more. */
static inline void chores_finish(struct server *server)
{
	while (chores_run(server))
		;
}

static inline void chore_init(struct chore *chore)
{
	list_init(&chore->link);
}

static inline bool chore_is_due(const struct chore *chore)
{
	return !list_empty(&chore->link);
}

static inline void chore_add(struct server *server, struct chore *chore,
			     void (*run)(struct chore *chore))
{
	server_assert_locked(server);
	if (chore_is_due(chore))
		return;
	chore->run = run;
	list_add_tail(&server->chores, &chore->link);
	server->wake_thread = true;
}

/* For work that only an engine's callback cannot do. It runs before the lock is given up. */
static inline void chore_add_urgent(struct server *server, struct chore *chore,
				    void (*run)(struct chore *chore))
{
	chore->run = run;
	list_add_tail(&server->urgent_chores, &chore->link);
}

static inline void chore_del(struct chore *chore)
{
	list_del(&chore->link);
}
