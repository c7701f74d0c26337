/*
 * A peer's transport between a producer process and a consumer process. An item carries a tag in
 * its first and last byte. The producer writes no more of it than the transport makes it.
 */
#pragma once

#include "../measure.h"

enum link_tag {
	TAG_MORE,
	TAG_LAST,
	NR_TAGS
};

struct link_spec {
	size_t bytes;
	int depth;  /* items that may be on their way */
	bool ping;  /* one item at a time, there and back */
	bool sleep; /* for a transport that would otherwise poll */
};

struct link {
	struct link_spec spec;
	bool consumer;
	uint8_t *payloads[NR_TAGS]; /* ready items */
	int64_t sent, received;
};

/* Each peer defines these. A send or a receive may move several items, and counts them. */
void link_open(const struct link *link);
void link_send(struct link *link, enum link_tag tag);
enum link_tag link_receive(struct link *link);
void link_close(const struct link *link);

/* A case, whose argument is a struct link_spec. */
void run_link(const void *spec);
#define LINK(...) run_link, (&(const struct link_spec){ __VA_ARGS__ })

static inline enum link_tag link_touch(struct link *link, const void *item)
{
	const uint8_t *bytes = item;

	require(bytes[0] == bytes[link->spec.bytes - 1], "an item arrived damaged");
	link->received++;
	return bytes[0];
}
