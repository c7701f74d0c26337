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
	return &named->dead_writers[handle->deaths_reported++ % REMEMBERED_DEATHS].writer;
}

static struct request *first_parked_read(struct handle *handle)
{
	struct request *req;

	list_for_each(req, &handle->requests, by_handle) {
		if (req->map.op != MAP_PUT)
			return req;
		slice_spend(&handle->conn->server->slice, 1);
	}
	return NULL;
}

/* Each death ends one parked read. A handle with none hears of it when a read would wait. */
static void tell_handles(struct chore *chore)
{
	struct named_map *named = container_of(chore, struct named_map, telling);
	struct handle *handle;

	while (named->nr_untold && (handle = list_first(&named->handles, struct handle, link))) {
		struct request *req;

		if (!slice_step(&named->server->slice)) {
			chore_add(named->server, chore, tell_handles);
			return;
		}
		req = handle_has_unreported_deaths(handle) ? first_parked_read(handle) : NULL;
		if (req) {
			request_cancel(req, -EOWNERDEAD);
			continue;
		}
		list_del(&handle->link);
		list_add_tail(&named->handles, &handle->link);
		named->nr_untold--;
	}
	named_map_unref(named);
}

static void report_death(struct named_map *named, struct death death)
{
	named->dead_writers[named->nr_deaths++ % REMEMBERED_DEATHS] = death;
	named->nr_untold = named->nr_handles;
	if (chore_is_due(&named->telling))
		return;
	named->refs++;
	tell_handles(&named->telling);
}

void handle_report_failure(struct handle *handle)
{
	if (handle->watched)
		report_death(handle->named, (struct death){ handle->conn->peer });
}

/* A process dies only once, however many watched handles it has of the map. */
static bool death_is_known(const struct named_map *named, const struct conn *conn)
{
	for (uint64_t age = 1; age <= min_u64(named->nr_deaths, REMEMBERED_DEATHS); age++)
		if (named->dead_writers[(named->nr_deaths - age) % REMEMBERED_DEATHS].conn ==
		    conn->serial)
			return true;
	return false;
}

bool handles_close_slice(struct conn *conn)
{
	while (conn->handles.count && slice_step(&conn->server->slice)) {
		struct handle *handle = id_table_next(&conn->handles, &conn->next_closed);

		if (handle->watched && !conn->orderly && !death_is_known(handle->named, conn))
			report_death(handle->named, (struct death){ conn->peer, conn->serial });
		handle_close(handle);
	}
	return !conn->handles.count;
}
