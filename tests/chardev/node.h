/* The real node that port-node.c opens, and the servers behind nodes. */
#pragma once

#include "port.h"

struct port {
	int fd;
};

struct server {
	pid_t pid;
	char name[32], path[40];
};

/* The one that all cases share, since starting a program is slow in an emulator. */
extern struct server node;

/* Runs `stagectl serve --chardev`, and returns true once that is ready. */
bool node_start(struct server *server);
/* Returns its wait status. */
int node_stop(struct server *server, int signo);
