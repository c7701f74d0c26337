#include "server/sched/chore.h"

bool chores_run(struct server *server)
{
	struct chore *chore;

	server_assert_locked(server);
	slice_begin(&server->slice);
	while ((chore = list_first(&server->chores, struct chore, link)) &&
	       !slice_is_over(&server->slice)) {
		chore_del(chore);
		chore->run(chore);
		slice_spend(&server->slice, 1);
	}
	return chore;
}

void chores_run_urgent(struct server *server)
{
	struct chore *chore;

	while ((chore = list_first(&server->urgent_chores, struct chore, link))) {
		chore_del(chore);
		chore->run(chore);
	}
}
