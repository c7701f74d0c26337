/*
 * Two hosts for a case. It runs on the near one, with a secret in STAGE_SECRET_FILE. Where network
 * namespaces are refused, both are loopback.
 */
#pragma once

#include "core/util.h"
#include "support/rig.h"

#define MIB (1 << 20)

/* Runs each of the fixture's cases over each carrier that was built. */
#define ON_EACH_CARRIER(fixture)    \
	FIXTURE_VARIANT(fixture)    \
	{                           \
		const char *scheme; \
	};                          \
	ON_TLS(fixture)             \
	ON_UCX(fixture)             \
	FIXTURE_VARIANT(fixture)

#ifdef HAVE_OPENSSL
#define ON_TLS(fixture) FIXTURE_VARIANT_ADD(fixture, tls){ "tls" };
#define ANY_SCHEME	"tls"
#else
#define ON_TLS(fixture)
#define ANY_SCHEME "ucx"
#endif
#ifdef HAVE_UCX
#define ON_UCX(fixture) FIXTURE_VARIANT_ADD(fixture, ucx){ "ucx" };
#else
#define ON_UCX(fixture)
#endif

struct pair {
	int far; /* -1 on loopback */
	const char *near_address, *far_address;
	const char *scheme;
	char url[STAGE_MAX_ENDPOINT + 1]; /* of the server */
	struct stage_ctx *host;		  /* if this process hosts it */
	struct stage_ctx *ctx;		  /* a remote one */
	pid_t server;			  /* if a child hosts it */
};

/* First of all, while the process has one thread. */
void pair_begin(TH_CASE, struct pair *pair, const char *scheme);
/* Closes the contexts, and kills a server in a child. */
void pair_end(TH_CASE, struct pair *pair);

#define OPEN(...) STAGE_OPTS(stage_open_opts, __VA_ARGS__)

/* A server on the near host, in this process; or on the far one, in a child. @opts may be NULL. */
void pair_host(TH_CASE, struct pair *pair, const struct stage_open_opts *opts);
void pair_host_far(TH_CASE, struct pair *pair, const struct stage_open_opts *opts);
struct stage_ctx *pair_connect(TH_CASE, const struct pair *pair,
			       const struct stage_open_opts *opts);

/*
 * Forks a client on the far host, before the server starts its threads here. In the child, it
 * returns 0 once the parent has called pair_invite() with the same @gate.
 */
pid_t pair_fork_far(TH_CASE, struct pair *pair, int *gate);
void pair_invite(TH_CASE, const struct pair *pair, int gate);

/* In a child whose parent has connected. Where ThreadSanitizer rules UCX out, it ends the child. */
void pair_expect_ucx_in_child(TH_CASE, const struct pair *pair);

/* Sets this process's soft limit, and returns the old one. */
uint64_t limit_descriptors(TH_CASE, uint64_t nr);

/* A file in memory, whose path other processes can open for as long as this one lives. */
const char *scratch_file(TH_CASE, char path[64], const char *text);
/* @nanoseconds, stretched for a slow build as the cases' timeouts are. */
uint64_t scaled(uint64_t nanoseconds);

/* A map of one uint8 field, and tensors in which every byte depends on the seed and its place. */
struct stage_map *bytes_open(TH_CASE, struct stage_ctx *ctx, const char *name,
			     struct stage_map_desc desc);
#define BYTES(ctx, name, ...) \
	bytes_open(_metadata, ctx, name, (struct stage_map_desc){ __VA_ARGS__ })
int bytes_put(struct stage_map *map, int64_t key, size_t size, const struct stage_opts *opts);
/* The key is the user_data and the seed. With STAGE_SQE_ANY_KEY, it is only those. */
void bytes_queue(TH_CASE, struct stage_ring *ring, struct stage_map *map, int64_t key, size_t size,
		 bool any_key, const struct stage_opts *opts);
void bytes_expect(TH_CASE, const struct stage_tensor *tensor, size_t size, int64_t seed);
void bytes_pop(TH_CASE, struct stage_map *map, int64_t key, size_t size);
