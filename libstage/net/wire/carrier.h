/*
 * What moves a link's bytes: one table for each scheme. A carrier proves that both ends know the
 * secret, and then passes control messages, and data under tags that the link chooses.
 *
 * The callbacks that return no error report theirs with link_fail().
 */
#pragma once

#include "net/wire/control.h"
#include "net/wire/credentials.h"

struct link;

/* A group of sends or receives. It must last until they end or the link is closed. */
struct transfer {
	struct link *link;
	unsigned int pending;
	uint64_t received;
	void *channel, *request; /* the carrier's */
	bool discard;		 /* the data is unwanted, so truncation is no error */
	/* Optional. Runs when the last part ends, perhaps inside the call that began it. */
	void (*done)(struct transfer *transfer);
};

struct carrier {
	const char *scheme;
	/* If set, authenticate(), open() and prove() block, so each link gets its own thread. */
	bool blocks;
	/* If set, no request but a cancel passes another. 0.1.0 promised that of ucx://. */
	bool keeps_order;
	/*
	 * While fewer requests than this are unanswered, payloads are sent without being asked for.
	 * The carrier must then keep those that arrive before their receive is posted.
	 */
	unsigned int eager_requests;

	/* Before any link is made. May set @credentials->prepared, for release() to free. */
	int (*prepare)(struct credentials *credentials, bool is_server);
	void (*release)(struct credentials *credentials); /* optional */

	/* Sets the link's @peer and @peer_abilities. On -EAGAIN, call again when input arrives. */
	int (*authenticate)(struct link *link, const struct credentials *credentials,
			    const struct wait_limits *limits);
	/* Optional. Makes a way for data, once the link has a loop. May shorten @limits. */
	void (*open)(struct link *link, struct wait_limits *limits);
	/* Optional. Shows that frames get through that way. */
	void (*prove)(struct link *link, const struct wait_limits *limits);
	/* Optional. A thread enters before it takes a link over, and the one before it leaves. */
	void (*enter)(struct link *link);
	void (*leave)(void);
	/* Abandons what is under way. Harmless at any stage. */
	void (*close)(struct link *link);

	/* Sends a heartbeat or a refusal, if there is room for it. */
	void (*tell)(struct link *link, enum control_type type, const void *body, size_t len);
	/* The caller first raises @transfer->pending. Frames have even tags, and payloads odd. */
	void (*send)(struct link *link, uint64_t tag, const void *data, size_t size,
		     struct transfer *transfer);
	void (*recv)(struct link *link, uint64_t tag, void *data, size_t size,
		     struct transfer *transfer);
	/* Optional. Ends the send or the receive of @tag at once, if it is under way. */
	void (*cancel)(struct link *link, uint64_t tag, bool sending);
	/* Optional. Starts to move what send() has queued. */
	void (*flush)(struct link *link);

	/* Returns whether anything happened. */
	bool (*progress)(struct link *link);
	/* Prepares for a sleep in the link's loop. False if there is progress to make first. */
	bool (*arm)(struct link *link);
};

extern const struct carrier tls_carrier, ucx_carrier;

/*
 * Checks @url, finds the carrier of its scheme, and prepares credentials for it from @opts.
 * -EPROTONOSUPPORT if that carrier was not built.
 */
int carrier_prepare(const char *url, const struct stage_open_opts *opts, bool is_server,
		    const struct carrier **carrierp, struct credentials *credentials);
/* Frees and wipes the credentials. A link that is past its handshake does not need them. */
void carrier_release(const struct carrier *carrier, struct credentials *credentials);

static inline void transfer_end_part(struct transfer *transfer)
{
	if (!--transfer->pending && transfer->done)
		transfer->done(transfer);
}
