/* What only a real node shows of reads and writes: sleeping, signals, death, and event loops. */
#include <liburing.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <unistd.h>

#include "node.h"
#include "talk.h"

TALK_FIXTURE(blocking, 0)

#define POP_KEY(handle, k) SQE(POP, .map = (handle), .key = (k), .fields = 1)

static struct completion done;

/* True while @pid sleeps in a call on the node, and the device has that call. */
static bool sleeps_in_call(struct talk *talk, pid_t pid)
{
	char path[32], where[64] = "";
	int fd;

	snprintf(path, sizeof(path), "/proc/%d/wchan", pid);
	fd = open(path, O_RDONLY | O_CLOEXEC);
	if (read(fd, where, sizeof(where) - 1) < 0)
		perror(path);
	close(fd);
	/* The kernel hands over requests in order, so this ioctl follows that call. */
	return (strstr(where, "request_wait_answer") || strstr(where, "fuse_")) &&
	       !port_ioctl(talk->port, STAGE_IOC_INFO, &talk->info);
}

/* Starts a process that opens the node and blocks for key 1, and returns once it does. */
static pid_t start_reader(TH_CASE, struct talk *talk)
{
	pid_t pid = child_fork(_metadata);

	if (!pid) {
		struct port *port = port_open(_metadata, O_RDWR);

		SEND(port, POP_KEY(open_by_name(_metadata, port, "m"), 1));
		EXPECT_LT(0, port_read(port, &done, sizeof(done)));
		EXPECT_EQ(1, done.cqe.key);
		EXPECT_EQ(0, done.cqe.res);
		child_exit();
	}
	WAIT_UNTIL(map_stats(_metadata, talk->map).parked_reads && sleeps_in_call(talk, pid));
	/* That call may have been the write, which has been answered by now. */
	WAIT_UNTIL(sleeps_in_call(talk, pid));
	return pid;
}

TEST_F(blocking, a_pop_blocks_until_another_process_puts)
{
	struct number_put put = number_put(HANDLE, 1, 10);
	pid_t reader = start_reader(_metadata, &self->talk);

	EXPECT_EQ(0, ASK_WITH(PORT, put.sqe, &put.args, sizeof(put.args))->cqe.res);
	child_wait(_metadata, reader);
	EXPECT_EQ(0, stage_size(MAP));
}

TEST_F(blocking, a_process_killed_in_read_loses_no_later_tuple)
{
	for (int round = 0; round < 5; round++) {
		child_kill(_metadata, start_reader(_metadata, &self->talk));
		ASSERT_OK(stage_put(MAP, 1, &NUMBER(round), 1, NULL));
		EXPECT_EQ(round, number_pop(_metadata, MAP, 1, NOWAIT));
	}
	EXPECT_EQ(2, map_stats(_metadata, MAP).handles);
}

static void ignore(int signo)
{
}

/* Repeats, since a signal that comes before the call has begun interrupts nothing. */
static void signal_every(suseconds_t usec)
{
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore }, NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, usec }, { 0, usec } }, NULL);
}

TEST_F(blocking, a_signal_ends_a_read_and_leaves_the_request)
{
	SEND(PORT, POP_KEY(HANDLE, 1));
	signal_every(20000);
	EXPECT_EQ(-EINTR, port_read(PORT, &done, sizeof(done)));
	signal_every(0);
	ASSERT_OK(stage_put(MAP, 1, &NUMBER(10), 1, NULL));
	EXPECT_EQ(1, RECEIVE(PORT)->cqe.key);
}

TEST_F(blocking, a_write_waits_for_room_or_a_signal)
{
	struct number_put put = number_put(HANDLE, 1, 10);
	pid_t writer;

	for (uint32_t i = 0; i < self->talk.info.entries; i++)
		SEND(PORT, SQE(NOP));
	signal_every(20000);
	EXPECT_EQ(-EINTR, port_write(PORT, &put, sizeof(put)));
	signal_every(0);
	writer = child_fork(_metadata);
	if (!writer) {
		EXPECT_EQ(sizeof(put), port_write(PORT, &put, sizeof(put)));
		child_exit();
	}
	WAIT_UNTIL(sleeps_in_call(&self->talk, writer));
	EXPECT_EQ(0, stage_size(MAP));
	EXPECT_NEXT(PORT, 0, 0);
	child_wait(_metadata, writer);
	EXPECT_EQ(1, stage_size(MAP));
}

TEST_F(blocking, the_flag_can_change_and_the_file_cannot_be_mapped)
{
	ASSERT_EQ(0, fcntl(PORT->fd, F_SETFL, O_NONBLOCK));
	EXPECT_EQ(-EAGAIN, port_read(PORT, &done, sizeof(done)));
	EXPECT_EQ(MAP_FAILED, mmap(NULL, 4096, PROT_READ, MAP_SHARED, PORT->fd, 0));
	EXPECT_EQ(ENODEV, errno);
}

/* The kernel splits a call after 32 pages. Here that falls inside entries and between them. */
TEST_F(blocking, long_calls_move_whole_entries)
{
	const size_t entry = 64 << 10, head = sizeof(struct stage_sqe) + 48, total = 5 * entry;
	const size_t nr = (entry - head) / sizeof(int64_t);
	char *pages = aligned_alloc(4096, total + 4096);

	NUMBERS(self->talk.ctx, "long");
	HANDLE = open_by_name(_metadata, PORT, "long");
	for (size_t shift = 0; shift <= 64; shift += 64) {
		char *data = pages + shift;

		for (size_t at = 0; at < total; at += entry)
			*(struct stage_sqe *)(data + at) = SQE(
				PUT, .map = HANDLE, .fields = 1, .flags = STAGE_SQE_ANY_KEY,
				.arg_len = vector_args(data + at + sizeof(struct stage_sqe), nr));
		for (ssize_t at = 0, len; at < (ssize_t)total; at += len) {
			len = port_write(PORT, data + at, total - at);
			ASSERT_LT(0, len);
			ASSERT_EQ(0, len % entry);
		}
		for (int i = 0; i < 5; i++)
			EXPECT_NEXT(PORT, 0, 0);
	}

	/* Two completions that fill the first piece exactly: the second piece must not block. */
	ASSERT_OK(stage_put(MAP, 1, &ZEROS((entry - sizeof(done.cqe) - 48) / 8), 1, NULL));
	HANDLE = open_by_name(_metadata, PORT, "m");
	for (int i = 0; i < 2; i++)
		SEND(PORT, SQE(GET, .map = HANDLE, .key = 1, .fields = 1));
	EXPECT_EQ(2 * entry, port_read(PORT, pages, total));
	free(pages);
}

TEST_F(blocking, an_entry_may_be_gathered_from_parts)
{
	struct number_put put = number_put(HANDLE, 1, 10);
	const struct iovec parts[] = { { &put.sqe, sizeof(put.sqe) },
				       { &put.args, sizeof(put.args) } };

	EXPECT_EQ(sizeof(put), writev(PORT->fd, parts, 2));
	EXPECT_EQ(10, number_pop(_metadata, MAP, 1, NOWAIT));
}

TEST_F(blocking, edge_triggered_epoll_sees_each_completion)
{
	struct epoll_event event = { EPOLLIN | EPOLLET };
	int epoll = epoll_create1(EPOLL_CLOEXEC);

	ASSERT_EQ(0, epoll_ctl(epoll, EPOLL_CTL_ADD, PORT->fd, &event));
	for (int key = 0; key < 3; key++) {
		SEND(PORT, POP_KEY(HANDLE, key));
		EXPECT_EQ(0, epoll_wait(epoll, &event, 1, 0));
		ASSERT_OK(stage_put(MAP, key, &NUMBER(10), 1, NULL));
		EXPECT_EQ(1, epoll_wait(epoll, &event, 1, -1));
		EXPECT_EQ(key, RECEIVE(PORT)->cqe.key);
	}
	close(epoll);
}

static int next_result(TH_CASE, struct io_uring *uring)
{
	struct io_uring_cqe *cqe;
	int res;

	ASSERT_EQ(0, io_uring_wait_cqe(uring, &cqe));
	res = cqe->res;
	io_uring_cqe_seen(uring, cqe);
	return res;
}

TEST_F(blocking, driven_from_the_clients_io_uring)
{
	const struct stage_sqe pop = POP_KEY(HANDLE, 1);
	struct io_uring_sqe *sqe;
	struct io_uring uring;

	if (io_uring_queue_init(4, &uring, 0))
		SKIP(return, "io_uring is refused here");
	/* First a read that blocks in a kernel worker, then one that follows a poll. */
	for (int polled = 0; polled < 2; polled++) {
		ASSERT_EQ(0, fcntl(PORT->fd, F_SETFL, polled ? O_NONBLOCK : 0));
		io_uring_prep_write(io_uring_get_sqe(&uring), PORT->fd, &pop, sizeof(pop), 0);
		ASSERT_EQ(1, io_uring_submit(&uring));
		EXPECT_EQ(sizeof(pop), next_result(_metadata, &uring));
		if (polled) {
			sqe = io_uring_get_sqe(&uring);
			io_uring_prep_poll_add(sqe, PORT->fd, POLLIN);
			sqe->flags |= IOSQE_IO_LINK;
		}
		sqe = io_uring_get_sqe(&uring);
		io_uring_prep_read(sqe, PORT->fd, &done, sizeof(done), 0);
		sqe->flags |= polled ? 0 : IOSQE_ASYNC;
		ASSERT_EQ(1 + polled, io_uring_submit(&uring));
		EXPECT_EQ(0, io_uring_cq_ready(&uring));

		rig_zeros[0] = 10 + polled;
		ASSERT_OK(stage_put(MAP, 1, &ZEROS(1), 1, NULL));
		if (polled)
			EXPECT_TRUE(next_result(_metadata, &uring) & POLLIN);
		EXPECT_EQ(sizeof(done.cqe) + sizeof(done.number), next_result(_metadata, &uring));
		EXPECT_EQ(10 + polled, done.number.values[0]);
	}
	io_uring_queue_exit(&uring);
}

FIXTURE(ending)
{
	struct talk talk;
};

FIXTURE_VARIANT(ending)
{
	int signo, status;
};

FIXTURE_VARIANT_ADD(ending, stopped){ SIGTERM, 0 };
FIXTURE_VARIANT_ADD(ending, killed){ SIGKILL, SIGKILL };

TEST_F(ending, a_server_takes_its_node_along_and_ends_the_reads)
{
	pid_t reader;

	ASSERT_TRUE(node_start(&node));
	PORT = port_open(_metadata, O_RDWR);
	reader = child_fork(_metadata);
	if (!reader) {
		EXPECT_EQ(variant->status ? -ECONNABORTED : -ECONNRESET,
			  port_read(PORT, &done, sizeof(done)));
		child_exit();
	}
	WAIT_UNTIL(sleeps_in_call(&self->talk, reader));
	EXPECT_EQ(variant->status, node_stop(&node, variant->signo));
	child_wait(_metadata, reader);
	/* The kernel lets go of a dead process's io_uring, and what it polled, in its own time. */
	if (variant->status)
		WAIT_UNTIL(access(node.path, F_OK));
	EXPECT_EQ(-1, access(node.path, F_OK));
	EXPECT_TRUE(port_poll(PORT) & POLLERR);
	EXPECT_EQ(-ENOTCONN, port_read(PORT, &done, sizeof(done)));
	port_close(PORT);
}
