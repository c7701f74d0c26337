/* Who gets in through a real node, and the programs that are run against one. */
#include <grp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "node.h"
#include "present.h"
#include "talk.h"

#define GUEST_ID 65534

TALK_FIXTURE(access, 0)

static int present(TH_CASE, const struct stage_ticket *ticket)
{
	int sock = present_connect(_metadata, ticket);

	present_send(sock, ticket, sizeof(ticket->secret));
	return present_reply(_metadata, sock);
}

TEST_F(access, a_ticket_is_good_once_and_only_for_its_holder)
{
	struct stage_ticket ticket, spare;
	pid_t other;

	ASSERT_EQ(0, port_ioctl(PORT, STAGE_IOC_TICKET, &ticket));
	EXPECT_EQ(geteuid(), ticket.uid);
	EXPECT_NE(0, strncmp("libstage/", ticket.socket, 9));
	other = child_fork(_metadata);
	if (!other) {
		EXPECT_EQ(-EACCES, present(_metadata, &ticket));
		ASSERT_EQ(0, port_ioctl(PORT, STAGE_IOC_TICKET, &spare));
		EXPECT_EQ(-EACCES, present(_metadata, &ticket));
		EXPECT_EQ(0, present(_metadata, &spare));
		child_exit();
	}
	child_wait(_metadata, other);
	ASSERT_EQ(0, port_ioctl(PORT, STAGE_IOC_TICKET, &spare));
	EXPECT_EQ(0, present(_metadata, &ticket));
	EXPECT_EQ(-EACCES, present(_metadata, &ticket));
}

static void *fetch_ticket(void *port)
{
	static struct stage_ticket ticket;

	return port_ioctl(port, STAGE_IOC_TICKET, &ticket) ? NULL : &ticket;
}

TEST_F(access, a_ticket_outlives_the_thread_that_asked)
{
	pthread_t thread;
	void *ticket;

	ASSERT_EQ(0, pthread_create(&thread, NULL, fetch_ticket, PORT));
	pthread_join(thread, &ticket);
	ASSERT_TRUE(ticket);
	EXPECT_EQ(0, present(_metadata, ticket));
}

static void become_guest(TH_CASE)
{
	ASSERT_EQ(0, setgroups(0, NULL));
	ASSERT_EQ(0, setgid(GUEST_ID));
	ASSERT_EQ(0, setuid(GUEST_ID));
}

/* As another user, opens the node with the library and, if that works, puts key 1. */
static void expect_guest_to_get(TH_CASE, int expected, gid_t group, mode_t mode)
{
	struct stage_ctx *ctx = NULL;
	pid_t guest;

	ASSERT_EQ(0, chown(node.path, 0, group));
	ASSERT_EQ(0, chmod(node.path, mode));
	guest = child_fork(_metadata);
	if (guest) {
		child_wait(_metadata, guest);
		EXPECT_EQ(0, chmod(node.path, 0600));
		return;
	}
	become_guest(_metadata);
	EXPECT_EQ(expected, stage_open(node.path, NULL, &ctx));
	if (ctx)
		ASSERT_OK(stage_put(NUMBERS(ctx, "m", .capacity = 2), 1, &ZEROS(8192), 1, NULL));
	stage_close(ctx);
	child_exit();
}

TEST_F(access, the_nodes_permissions_decide_who_gets_in)
{
	expect_guest_to_get(_metadata, -EACCES, 0, 0660);
	expect_guest_to_get(_metadata, -EACCES, GUEST_ID, 0640);
	EXPECT_EQ(0, stage_size(MAP));
	expect_guest_to_get(_metadata, 0, GUEST_ID, 0660);
	EXPECT_EQ(1, stage_size(MAP));
}

/* Runs one function of commands.sh on the shared node. */
static void run_commands(TH_CASE, const char *function)
{
	pid_t shell = child_fork(_metadata);

	if (!shell) {
		execl("/bin/sh", "sh", "-c",
		      "exec sh \"$top_srcdir/tests/chardev/commands.sh\" \"$@\"", "sh", function,
		      node.name, NULL);
		_exit(127);
	}
	child_wait(_metadata, shell);
}

TEST_TIMEOUT(the_manuals_commands_work_as_written, 60)
{
	run_commands(_metadata, "manual");
}

TEST(the_example_needs_no_library)
{
	run_commands(_metadata, "example");
}

TEST_TIMEOUT(a_server_that_cannot_start_says_what_to_do, 60)
{
	run_commands(_metadata, "advice");
}
