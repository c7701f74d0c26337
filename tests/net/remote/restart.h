/* A fixture: a context that reconnects, here or from another host, and two servers in turn. */
#pragma once

#include <stdio.h>
#include <sys/socket.h>

#include "net/pair.h"
#include "support/process.h"

#define CTX (self->pair.ctx)

/* A child that hosts a server from one byte on its socket to the next. */
struct host {
	pid_t pid;
	int sock;
};

FIXTURE(restart)
{
	struct pair pair;
	char name[64];
	struct host hosts[2];
	struct stage_map *map;
	struct stage_ring *ring;
};

ON_EACH_CARRIER(restart);

FIXTURE_VARIANT_ADD(restart, local){ NULL };

/* The second gets the first one's address, with the port that it picked. */
static void run_host(TH_CASE, FIXTURE_DATA(restart) *self, int sock)
{
	struct pair *pair = &self->pair;
	char byte;

	ASSERT_LT(0, read(sock, pair->url, sizeof(pair->url)));
	ASSERT_OK(stage_open(
		self->name,
		OPEN(.flags = STAGE_OPEN_LISTEN, .listen = pair->scheme ? pair->url : NULL),
		&pair->host));
	snprintf(pair->url, sizeof(pair->url), "%s", stage_listening(pair->host) ?: self->name);
	pair_invite(_metadata, pair, sock);
	ASSERT_EQ(1, read(sock, &byte, 1));
	stage_close(pair->host);
	child_exit();
}

static void start(TH_CASE, FIXTURE_DATA(restart) *self, int which)
{
	pair_invite(_metadata, &self->pair, self->hosts[which].sock);
	ASSERT_LT(0, read(self->hosts[which].sock, self->pair.url, sizeof(self->pair.url)));
}

static void stop(TH_CASE, struct host *host, bool orderly)
{
	if (orderly) {
		ASSERT_EQ(1, write(host->sock, "", 1));
		child_wait(_metadata, host->pid);
	} else if (host->pid) {
		child_kill(_metadata, host->pid);
	}
	host->pid = 0;
}

#define START_SECOND()	    start(_metadata, self, 1)
#define STOP_FIRST(orderly) stop(_metadata, &self->hosts[0], orderly)

FIXTURE_SETUP(restart)
{
	pair_begin(_metadata, &self->pair, variant->scheme);
	endpoint_make_up(self->name, sizeof(self->name));
	for (int i = 0; i < 2; i++) {
		int socks[2];

		ASSERT_EQ(0, socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, socks));
		self->hosts[i] = (struct host){ child_fork(_metadata), socks[0] };
		if (!self->hosts[i].pid)
			run_host(_metadata, self, socks[1]);
		close(socks[1]);
	}
	snprintf(self->pair.url, sizeof(self->pair.url), "%s://%s:0", variant->scheme ?: "",
		 self->pair.near_address);
	start(_metadata, self, 0);
	CTX = pair_connect(_metadata, &self->pair, OPEN(.flags = STAGE_OPEN_RECONNECT));
	self->map = BYTES(CTX, "m", .capacity = 2);
	self->ring = ring_new(_metadata, CTX, 8);
}

FIXTURE_TEARDOWN(restart)
{
	pair_end(_metadata, &self->pair);
	for (int i = 0; i < 2; i++)
		stop(_metadata, &self->hosts[i], false);
}
