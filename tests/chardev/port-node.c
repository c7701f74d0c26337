#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "node.h"

struct server node;

bool node_start(struct server *server)
{
	char line[256] = "";
	int out[2];

	snprintf(server->name, sizeof(server->name), "stage-test-%d", getpid());
	snprintf(server->path, sizeof(server->path), "/dev/%s", server->name);
	if (pipe2(out, O_CLOEXEC))
		return false;
	server->pid = fork();
	if (!server->pid) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		dup2(out[1], STDOUT_FILENO);
		execlp("stagectl", "stagectl", "serve", "-e", server->name, "--chardev",
		       server->name, NULL);
		_exit(127);
	}
	close(out[1]);
	if (read(out[0], line, sizeof(line) - 1) < 0)
		perror("read");
	close(out[0]);
	return strstr(line, "ready:");
}

int node_stop(struct server *server, int signo)
{
	int status = -1;

	if (server->pid > 0 && !kill(server->pid, signo))
		waitpid(server->pid, &status, 0);
	return status;
}

struct stage_ctx *port_context(TH_CASE)
{
	struct stage_ctx *ctx = NULL;

	ASSERT_OK(stage_open(node.path, NULL, &ctx));
	return ctx;
}

struct port *port_open(TH_CASE, int flags)
{
	struct port *port = calloc(1, sizeof(*port));

	ASSERT_TRUE(port);
	port->fd = open(node.path, flags | O_CLOEXEC);
	ASSERT_LE(0, port->fd);
	return port;
}

void port_close(struct port *port)
{
	close(port->fd);
	free(port);
}

static ssize_t result(ssize_t ret)
{
	return ret < 0 ? -errno : ret;
}

ssize_t port_write(struct port *port, const void *data, size_t size)
{
	return result(write(port->fd, data, size));
}

ssize_t port_read(struct port *port, void *data, size_t size)
{
	return result(read(port->fd, data, size));
}

int port_ioctl(struct port *port, unsigned int cmd, void *arg)
{
	return (int)result(ioctl(port->fd, cmd, arg));
}

int port_poll(struct port *port)
{
	struct pollfd state = { port->fd, POLLIN | POLLOUT };

	poll(&state, 1, 0);
	return state.revents;
}

void port_await_input(struct port *port)
{
	poll(&(struct pollfd){ port->fd, POLLIN }, 1, -1);
}

int main(int argc, char **argv)
{
	int ret, status;

	if (!node_start(&node)) {
		puts("Bail out! stagectl serve --chardev did not start");
		return 1;
	}
	ret = th_main(argc, argv);
	/* A sanitizer's report on the server, of a leak too, shows here. */
	status = node_stop(&node, SIGTERM);
	if (status)
		printf("# the server ended with wait status %#x\n", status);
	return status ? 1 : ret;
}
