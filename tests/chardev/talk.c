#include "talk.h"

#include <stdio.h>

void talk_begin(TH_CASE, struct talk *talk, int flags)
{
	talk->ctx = port_context(_metadata);
	stage_map_remove(talk->ctx, "m");
	talk->map = NUMBERS(talk->ctx, "m", .capacity = 2);
	talk->port = port_open(_metadata, O_RDWR | flags);
	talk->handle = open_by_name(_metadata, talk->port, "m");
	ASSERT_EQ(0, port_ioctl(talk->port, STAGE_IOC_INFO, &talk->info));
}

void talk_end(struct talk *talk)
{
	if (talk->port)
		port_close(talk->port);
	stage_close(talk->ctx);
}

static size_t padded(size_t len)
{
	return (len + STAGE_ARG_ALIGN - 1) / STAGE_ARG_ALIGN * STAGE_ARG_ALIGN;
}

size_t vector_args(void *dst, size_t nr)
{
	const size_t head = offsetof(struct number_args, values);
	int64_t *values = (void *)((char *)dst + head);

	*(struct number_args *)dst = (struct number_args){
		.record = { .dtype = STAGE_INT64, .ndim = 1, .nbytes = nr * sizeof(int64_t) },
		.shape = { (int64_t)nr },
	};
	for (size_t i = 0; i < nr; i++)
		values[i] = (int64_t)i;
	return head + padded(nr * sizeof(int64_t));
}

struct number_put number_put(uint32_t handle, int64_t key, int64_t value)
{
	struct number_put put = { SQE(PUT, .map = handle, .key = key, .fields = 1) };

	put.sqe.arg_len = vector_args(&put.args, 1);
	put.args.values[0] = value;
	return put;
}

void send_entry(TH_CASE, struct port *port, struct stage_sqe sqe, const void *args, size_t len)
{
	static struct {
		struct stage_sqe sqe;
		char args[96 << 10];
	} entry;
	size_t size = sizeof(sqe) + padded(len);

	entry.sqe = sqe;
	entry.sqe.arg_len = len;
	if (len)
		memcpy(entry.args, args, len);
	ASSERT_EQ(size, port_write(port, &entry, size));
}

/* A buffer that grows by a CQE at a time never takes two. A long completion must be the last. */
const struct completion *receive(TH_CASE, struct port *port)
{
	static struct completion done;
	size_t size = sizeof(done.cqe);
	ssize_t len;

	port_await_input(port);
	while ((len = port_read(port, &done, size)) == -EMSGSIZE && size < sizeof(done))
		size = size < 1024 ? size + sizeof(done.cqe) : sizeof(done);
	ASSERT_EQ(sizeof(done.cqe) + padded(done.cqe.arg_len), len);
	EXPECT_EQ(0, done.cqe.arg_off);
	return &done;
}

void send_open(TH_CASE, struct port *port, const char *name, struct stage_sqe sqe)
{
	struct stage_map_record record = { 0 };

	snprintf(record.name, sizeof(record.name), "%s", name);
	send_entry(_metadata, port, sqe, &record, sizeof(record));
}

uint32_t open_by_name(TH_CASE, struct port *port, const char *name)
{
	const struct completion *done;

	send_open(_metadata, port, name, SQE(OPEN));
	done = RECEIVE(port);
	ASSERT_EQ(0, done->cqe.res);
	return done->cqe.value;
}
