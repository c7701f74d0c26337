#include <stdlib.h>
#include <unistd.h>

#include "direct.h"

static struct tickets tickets;
static struct file_shared shared = { .tickets = &tickets };

struct stage_ctx *port_context(TH_CASE)
{
	ASSERT_EQ(0, tickets_init(&tickets));
	ASSERT_OK(stage_open(NULL, NULL, &shared.ctx));
	return shared.ctx;
}

static void count_notification(void *arg)
{
	((struct port *)arg)->notifications++;
}

struct port *port_open(TH_CASE, int flags)
{
	struct port *port = calloc(1, sizeof(*port));

	ASSERT_TRUE(port);
	ASSERT_EQ(0, file_open(&shared, flags, count_notification, port, &port->file));
	return port;
}

void port_close(struct port *port)
{
	file_release(port->file);
	free(port);
}

static bool record_answer(struct file_call *call, ssize_t res, const void *data)
{
	struct test_call *own = (struct test_call *)call;

	own->answered = true;
	own->res = res;
	if (data && res > 0)
		memcpy(own->dst, data, res);
	return !own->vanished;
}

bool start_read(struct port *port, struct test_call *call, void *dst, size_t size)
{
	call->dst = dst;
	return start_write(port, call, NULL, size);
}

bool start_write(struct port *port, struct test_call *call, const void *data, size_t size)
{
	call->call.data = data;
	call->call.size = size;
	call->call.answer = record_answer;
	return file_start(port->file, &call->call);
}

ssize_t port_write(struct port *port, const void *data, size_t size)
{
	struct test_call call = { .call.nonblock = true };

	start_write(port, &call, data, size);
	return call.res;
}

ssize_t port_read(struct port *port, void *data, size_t size)
{
	struct test_call call = { .call.nonblock = true };

	start_read(port, &call, data, size);
	return call.res;
}

int port_ioctl(struct port *port, unsigned int cmd, void *arg)
{
	union ioctl_arg copy;
	int ret;

	memcpy(&copy, arg, _IOC_SIZE(cmd));
	ret = file_ioctl(port->file, cmd, &copy, &(struct caller){ gettid(), geteuid() });
	memcpy(arg, &copy, _IOC_SIZE(cmd));
	return ret;
}

int port_poll(struct port *port)
{
	return (int)file_poll(port->file) & (POLLIN | POLLOUT);
}

void port_await_input(struct port *port)
{
	while (!(port_poll(port) & POLLIN))
		poll(&(struct pollfd){ file_fd(port->file), POLLIN }, 1, -1);
}
