/* Map handles, and telling them when a watched writer dies. */
#include "server/handle.h"
#include "server/ring/park.h"

int handle_open(struct conn *conn, struct named_map *named, bool watched, struct handle **handlep)
{
	struct handle *handle;

	server_assert_locked(conn->server);
	if (conn->handles.count == STAGE_MAX_HANDLES)
		return fail(-E2BIG, "a context is limited to %d map handles (STAGE_MAX_HANDLES)",
			    STAGE_MAX_HANDLES);
	/* Allocate the log now, since reporting a death must not fail. */
	if (watched && !named->dead_writers)
		named->dead_writers = calloc(REMEMBERED_DEATHS, sizeof(*named->dead_writers));
	if ((watched && !named->dead_writers) || id_table_reserve(&conn->handles, 1))
		return fail_nomem();
	handle = malloc(sizeof(*handle));
	if (!handle)
		return fail_nomem();

	*handle = (struct handle){
		.id = id_table_add(&conn->handles, handle) | conn->handle_serial++
								     << HANDLE_INDEX_BITS,
		.watched = watched,
		.named = named,
		.conn = conn,
		.deaths_reported = named->nr_deaths,
	};
	list_init(&handle->requests);
	list_add_tail(&named->handles, &handle->link);
	named->nr_handles++;
	named->refs++;
	*handlep = handle;
	return 0;
}

void handle_close(struct handle *handle)
{
	struct request *req;

	server_assert_locked(handle->conn->server);
	while ((req = list_last(&handle->requests, struct request, by_handle)))
		request_cancel(req, -ECANCELED);
	id_table_del(&handle->conn->handles, handle->id & low_bits(HANDLE_INDEX_BITS));
	list_del(&handle->link);
	handle->named->nr_handles--;
	named_map_unref(handle->named);
	free(handle);
}

const struct peer *handle_take_death(struct handle *handle)
{
	const struct named_map *named = handle->named;

	if (named->nr_deaths - handle->deaths_reported > REMEMBERED_DEATHS)
		handle->deaths_reported = named->nr_deaths - REMEMBERED_DEATHS;
	return &named->dead_writers[handle->deaths_reported++ % REMEMBERED_DEATHS];
}

static struct request *first_parked_read(struct handle *handle)
{
	struct request *req;

	list_for_each(req, &handle->requests, by_handle)
		if (req->map.op != MAP_PUT)
			return req;
	return NULL;
}

static void report_death(struct named_map *named, const struct conn *conn)
{
	struct handle *handle;

	named->dead_writers[named->nr_deaths++ % REMEMBERED_DEATHS] = conn->peer;
	list_for_each(handle, &named->handles, link) {
		struct request *req = first_parked_read(handle);

		if (req)
			request_cancel(req, -EOWNERDEAD);
	}
}

void handle_report_failure(struct handle *handle)
{
	if (handle->watched)
		report_death(handle->named, handle->conn);
}

/* A process dies only once, however many watched handles it has of the map. */
static void unwatch_all(struct named_map *named, const struct conn *conn)
{
	struct handle *handle;

	list_for_each(handle, &named->handles, link)
		if (handle->conn == conn)
			handle->watched = false;
}

bool handles_close_slice(struct conn *conn)
{
	while (conn->handles.count && slice_step(&conn->server->slice)) {
		struct handle *handle = id_table_next(&conn->handles, &conn->next_closed);

		if (handle->watched && !conn->orderly) {
			report_death(handle->named, conn);
			unwatch_all(handle->named, conn);
		}
		handle_close(handle);
	}
	return !conn->handles.count;
}
