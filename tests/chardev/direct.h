/* What lies behind the ports of port-direct.c. */
#pragma once

#include "../../tools/stagectl/chardev/file.h"
#include "port.h"

struct port {
	struct file *file;
	unsigned int notifications;
};

/* A call that records its answer. */
struct test_call {
	struct file_call call;
	bool answered;
	bool vanished; /* the caller is gone, so the answer does not arrive */
	ssize_t res;
	void *dst;
};

/* Both return true if the call waits. */
bool start_read(struct port *port, struct test_call *call, void *dst, size_t size);
bool start_write(struct port *port, struct test_call *call, const void *data, size_t size);
