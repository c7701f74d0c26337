/*
 * Keeping buffers for a client's forked children once the client is gone. Until then the client
 * keeps them itself: see client/hand/fork.c.
 */
#include "server/conn/heirs.h"
#include "io/fd.h"
#include "io/heir.h"
#include "server/sched/lock.h"

struct estate {
	struct heir heir;
	const struct conn *parent; /* NULL once it is gone */
	struct buffer *buffers[];  /* from then on, by the parent's references */
};

void heirs_add(struct conn *conn, int fd)
{
	struct estate *estate;
	struct heir heir;

	if (fd < 0 || heir_adopt(&heir, fd)) {
		fd_close(fd);
		return;
	}
	server_lock(conn->server);
	/* Ids count from 1, and none is above the table's size. */
	estate = heir.nr_refs > conn->refs.size + 1 || heir_has_ended(&heir) ?
			 NULL :
			 calloc(1, sizeof(*estate) + heir.nr_refs * sizeof(struct buffer *));
	if (estate) {
		estate->heir = heir;
		estate->parent = conn;
		list_add_tail(&conn->server->heirs, &estate->heir.link);
	}
	server_unlock(conn->server);
	if (!estate)
		heir_destroy(&heir);
}

static void estate_free(struct estate *estate)
{
	for (uint32_t ref = 0; !estate->parent && ref < estate->heir.nr_refs; ref++)
		if (estate->buffers[ref])
			buffer_unref(estate->buffers[ref]);
	list_del(&estate->heir.link);
	heir_destroy(&estate->heir);
	free(estate);
}

void heirs_bequeath(struct conn *conn)
{
	struct estate *estate, *next;

	server_assert_locked(conn->server);
	list_for_each_safe(estate, next, &conn->server->heirs, heir.link) {
		if (estate->parent != conn)
			continue;
		if (heir_has_ended(&estate->heir)) {
			estate_free(estate);
			continue;
		}
		estate->parent = NULL;
		for (uint32_t ref = 0; ref < estate->heir.nr_refs; ref++) {
			struct buffer *buffer = id_table_get(&conn->refs, ref);

			if (!buffer || !buffer->zone || !heir_holds(&estate->heir, ref))
				continue;
			buffer_ref(buffer);
			estate->buffers[ref] = buffer;
		}
	}
}

void heirs_collect(struct server *server)
{
	struct estate *estate, *next;

	server_assert_locked(server);
	list_for_each_safe(estate, next, &server->heirs, heir.link) {
		if (heir_has_ended(&estate->heir)) {
			estate_free(estate);
			continue;
		}
		for (uint32_t ref = 0; !estate->parent && ref < estate->heir.nr_refs; ref++) {
			if (!estate->buffers[ref] || heir_holds(&estate->heir, ref))
				continue;
			buffer_unref(estate->buffers[ref]);
			estate->buffers[ref] = NULL;
		}
	}
}

void heirs_drop_all(struct server *server)
{
	struct estate *estate, *next;

	list_for_each_safe(estate, next, &server->heirs, heir.link)
		estate_free(estate);
}
