/* The tickets, and the socket that takes them. */
#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include "../../tools/stagectl/chardev/ticket_socket.h"
#include "present.h"

#define NOW (100 * STAGE_SEC)

FIXTURE(book)
{
	struct tickets tickets;
	struct stage_ticket ticket;
};

FIXTURE_SETUP(book)
{
	ASSERT_EQ(0, tickets_init(&self->tickets));
	ASSERT_EQ(0, ticket_issue(&self->tickets, 1, 1000, NOW, &self->ticket));
}

#define REDEEM(pid, uid, now) ticket_redeem(&self->tickets, self->ticket.secret, pid, uid, now)
#define ISSUE(pid, now)	      ticket_issue(&self->tickets, pid, 1000, now, &self->ticket)

TEST_F(book, good_once_and_only_for_its_holder)
{
	EXPECT_FALSE(REDEEM(2, 1000, NOW));
	EXPECT_FALSE(REDEEM(1, 1001, NOW));
	self->ticket.secret[31] ^= 1;
	EXPECT_FALSE(REDEEM(1, 1000, NOW));
	self->ticket.secret[31] ^= 1;
	EXPECT_TRUE(REDEEM(1, 1000, NOW));
	EXPECT_FALSE(REDEEM(1, 1000, NOW));
}

TEST_F(book, expires)
{
	EXPECT_FALSE(REDEEM(1, 1000, NOW + TICKET_LIFETIME));
	EXPECT_TRUE(REDEEM(1, 1000, NOW + TICKET_LIFETIME - 1));
}

TEST_F(book, secrets_differ)
{
	struct stage_ticket first = self->ticket;

	ASSERT_EQ(0, ISSUE(1, NOW));
	EXPECT_NE(0, memcmp(first.secret, self->ticket.secret, sizeof(first.secret)));
}

TEST_F(book, bounded_for_each_process_and_in_all)
{
	for (int i = 1; i < MAX_TICKETS_PER_PROCESS; i++)
		ASSERT_EQ(0, ISSUE(1, NOW));
	EXPECT_EQ(-EAGAIN, ISSUE(1, NOW));
	for (int pid = MAX_TICKETS_PER_PROCESS; pid < MAX_TICKETS; pid++)
		ASSERT_EQ(0, ISSUE(pid, NOW));
	EXPECT_EQ(-EAGAIN, ISSUE(2, NOW));
	EXPECT_EQ(0, ISSUE(1, NOW + TICKET_LIFETIME));
}

TEST_F(book, none_for_a_process_without_an_id)
{
	EXPECT_EQ(-EACCES, ISSUE(0, NOW));
}

static void *find_own_process(void *pid)
{
	*(pid_t *)pid = process_of(gettid());
	return NULL;
}

TEST(a_thread_stands_for_its_process)
{
	pthread_t thread;
	pid_t pid = 0;

	ASSERT_EQ(0, pthread_create(&thread, NULL, find_own_process, &pid));
	pthread_join(thread, NULL);
	EXPECT_EQ(getpid(), pid);
}

FIXTURE(redeem)
{
	struct stage_ctx *ctx;
	int epoll_fd;
	struct ticket_socket ticket_socket;
	struct stage_ticket ticket;
};

FIXTURE_SETUP(redeem)
{
	ASSERT_OK(stage_open(NULL, NULL, &self->ctx));
	self->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	ASSERT_EQ(0, ticket_socket_open(&self->ticket_socket, self->ctx, self->epoll_fd));
	ASSERT_EQ(0, ticket_issue(&self->ticket_socket.tickets, getpid(), geteuid(),
				  stage_deadline(0), &self->ticket));
}

FIXTURE_TEARDOWN(redeem)
{
	ticket_socket_close(&self->ticket_socket);
	close(self->epoll_fd);
	stage_close(self->ctx);
}

static int verdict(TH_CASE, FIXTURE_DATA(redeem) *self, int sock)
{
	while (!poll(&(struct pollfd){ sock, POLLIN }, 1, 0))
		ASSERT_EQ(0, events_wait(self->epoll_fd, stage_deadline(STAGE_MSEC)));
	return present_reply(_metadata, sock);
}

static int present(TH_CASE, FIXTURE_DATA(redeem) *self, size_t len)
{
	int sock = present_connect(_metadata, &self->ticket);

	present_send(sock, &self->ticket, len);
	return verdict(_metadata, self, sock);
}

TEST_F(redeem, admits_the_whole_secret_once)
{
	EXPECT_EQ(-EACCES, present(_metadata, self, TICKET_SECRET_SIZE - 1));
	EXPECT_EQ(-EACCES, present(_metadata, self, TICKET_SECRET_SIZE + 1));
	EXPECT_EQ(0, present(_metadata, self, TICKET_SECRET_SIZE));
	EXPECT_EQ(-EACCES, present(_metadata, self, TICKET_SECRET_SIZE));
	EXPECT_EQ(0, ticket_socket_tick(&self->ticket_socket, stage_deadline(0)));
}

TEST_F(redeem, keeps_one_silent_connection_a_ticket_for_a_while)
{
	int first = present_connect(_metadata, &self->ticket);
	uint64_t expiry;

	EXPECT_EQ(-EACCES, verdict(_metadata, self, present_connect(_metadata, &self->ticket)));
	expiry = ticket_socket_tick(&self->ticket_socket, 1);
	ASSERT_NE(0, expiry);
	EXPECT_EQ(0, ticket_socket_tick(&self->ticket_socket, expiry));
	EXPECT_EQ(-ETIMEDOUT, present_reply(_metadata, first));
}

TEST_HARNESS_MAIN
