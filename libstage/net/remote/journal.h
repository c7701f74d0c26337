/*
 * What a context that reconnects remembers: its unanswered requests, and its handles.
 *
 * The server only ever gets copies of the requests. After a cut they are sent again, and the
 * gateway drops those that it has (gateway/session.c). A new server first gets an open for each
 * handle. Everything here is under the remote's lock.
 */
#pragma once

#include "net/wire/message.h"

struct remote;
struct remote_ring;

enum journal_state {
	JOURNAL_DOWN,
	JOURNAL_REOPENING, /* the client's requests wait for its handles */
	JOURNAL_UP,
};

/* What has become of the unanswered requests that a lost server may have seen. */
enum fate {
	FATE_UNDONE,   /* it has ended in order, having answered all that took effect */
	FATE_REPLACED, /* it has ended, and may have stored part of a batch */
	FATE_UNKNOWN,  /* it or its maps live on, but it cannot tell this context any more */
};

struct journal {
	enum journal_state state;
	bool was_lost;	/* ever */
	bool resuming;	/* ENTRY_RESUMED is due */
	uint32_t epoch; /* counts the servers */
	struct list sent, unsent;
	struct hash by_serial;
	uint32_t last_serial;

	struct hash handles;
	struct list open_handles, stale_handles;
	struct list closed_handles; /* those among them that are kept only for returns */
	uint32_t last_handle;
	/* The open of the first stale handle, while it awaits its answer. */
	struct {
		struct remote_ring *ring;
		uint32_t serial;
		bool sent;
	} reopening;
};

/* journal.c */
void journal_init(struct journal *journal);
void journal_destroy(struct journal *journal);
uint32_t journal_new_serial(struct journal *journal);
void journal_add(struct journal *journal, struct message *request);
/* While the server is away, carries out here what it can of the cancel that was just added. */
void journal_try_cancel(struct remote *remote);
/* Times out the requests that no server has seen. Returns the earliest deadline that is left. */
uint64_t journal_expire(struct remote *remote);
/* Adds copies of what is due to @out. */
void journal_take(struct remote *remote, struct list *out);
/* Forgets the result's request. 1 if that was the journal's own, 0 if not, or an error. */
int journal_note_result(struct remote *remote, struct message *result);

/* The connection is lost. Then comes one of the last two, and before a restart the fate. */
void journal_lose(struct journal *journal);
void journal_learn_fate(struct remote *remote, enum fate fate);
void journal_resume(struct remote *remote);
void journal_restart(struct remote *remote);

static inline bool journal_has_news(const struct journal *journal)
{
	return journal->state == JOURNAL_UP && !list_empty(&journal->unsent);
}

/* handles.c. Remembers the handle that @request has opened, and gives @result the client's id. */
int handle_add(struct journal *journal, const struct stage_sqe *request, struct message *result);
/* Harmless for an unknown id. */
void handle_forget(struct journal *journal, uint32_t id);
/* After its close. Keeps it for as long as tuples may go back through it. */
void handle_retire(struct remote *remote, uint32_t id);
/* Forgets the closed handles through which none can any more. */
void handles_sweep(struct remote *remote);
/* How many returns a server must expect through a handle that it closes now. */
uint32_t handle_returns_due(const struct remote *remote, uint32_t id);
/* Gives @sqe the current server's id for its map, or says why the request must fail. */
int handle_translate(const struct journal *journal, struct stage_sqe *sqe);
void handle_note_removed(struct journal *journal, uint32_t id);
/* For a new server: all have to be opened again, but for those whose maps were removed. */
void handles_go_stale(struct journal *journal);
/* An open for the first stale handle, or NULL without memory; and its result. */
struct message *handle_reopen(const struct journal *journal);
void handle_reopened(struct journal *journal, const struct message *result);
void handles_destroy(struct journal *journal);
