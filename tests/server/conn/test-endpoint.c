/* Who may reach an endpoint, and what a server does to the file system. */
#include <fcntl.h>
#include <grp.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include "core/util.h"
#include "io/endpoint.h"
#include "io/socket.h"
#include "support/raw.h"
#include "support/site.h"

#define STRANGER 65534

FIXTURE(endpoint)
{
	struct site file;
	char name[64];
};

FIXTURE_SETUP(endpoint)
{
	site_make(_metadata, &self->file, true);
	endpoint_make_up(self->name, sizeof(self->name));
}

FIXTURE_TEARDOWN_PARENT(endpoint)
{
	site_remove(_metadata, &self->file);
}

#define NEED_ROOT()    \
	if (geteuid()) \
	SKIP(return, "only root can act as a second user")

static pid_t fork_stranger(TH_CASE)
{
	pid_t pid = child_fork(_metadata);

	if (!pid) {
		ASSERT_EQ(0, setgroups(0, NULL));
		ASSERT_EQ(0, setgid(STRANGER));
		ASSERT_EQ(0, setuid(STRANGER));
	}
	return pid;
}

static mode_t mode_of(TH_CASE, const char *path)
{
	struct stat st;

	ASSERT_EQ(0, lstat(path, &st));
	return st.st_mode;
}

/* A stand-in for a server, which gives its first client @len bytes of @reply and lingers. */
static void pose_as_server(TH_CASE, const struct endpoint *endpoint, atomic_int *ready,
			   const struct stage_reply *reply, size_t len)
{
	struct listener listener;

	ASSERT_OK(listener_open(&listener, endpoint, 0600));
	*ready = 1;
	ASSERT_EQ(1, poll(&(struct pollfd){ listener.sock, POLLIN }, 1, -1));
	socket_send(accept(listener.sock, NULL, NULL), reply, len, NULL);
	child_linger(NULL);
}

TEST_F(endpoint, another_user_cannot_connect_to_a_name)
{
	struct endpoint ours;
	struct stage_ctx *ctx;
	struct rig rig;
	pid_t pid;

	NEED_ROOT();
	rig_open(_metadata, &rig, true, NULL);
	ASSERT_OK(endpoint_parse(&ours, rig.endpoint));
	pid = fork_stranger(_metadata);
	if (!pid) {
		/* To them the name means another address. At ours, the server turns them away. */
		struct raw raw = { .sock = endpoint_connect(&ours) };

		EXPECT_EQ(-ECONNREFUSED, stage_open(rig.endpoint, NULL, &ctx));
		ASSERT_OK(raw.sock);
		EXPECT_EQ(-EACCES,
			  raw_ask(&raw, &RAW_MSG(STAGE_MSG_HELLO, 0), sizeof(struct stage_msg)));
		EXPECT_TRUE(strstr(raw.reply.message, "another user"));
		EXPECT_NULL(raw.pool.base);
		child_exit();
	}
	child_wait(_metadata, pid);
	EXPECT_EQ(1, server_stats(_metadata, rig.ctx).refused);
	rig_close(_metadata, &rig);
}

TEST_F(endpoint, another_user_cannot_pose_as_the_server_of_a_name)
{
	const struct stage_reply welcome = { STAGE_MAGIC, STAGE_PROTOCOL_VERSION };
	atomic_int *ready = SHARED(atomic_int);
	struct endpoint ours;
	struct stage_ctx *ctx;

	NEED_ROOT();
	ASSERT_OK(endpoint_parse(&ours, self->name));
	if (!fork_stranger(_metadata))
		pose_as_server(_metadata, &ours, ready, &welcome, sizeof(welcome));
	WAIT_UNTIL(*ready);
	EXPECT_ERROR(-EACCES, "another user (uid 65534)", stage_open(self->name, NULL, &ctx));
}

/* ThreadSanitizer has a thread of its own, and a process with threads cannot unshare its users. */
#if !HAVE_THREAD_SANITIZER
static bool namespaces_are_allowed(TH_CASE)
{
	atomic_bool *allowed = SHARED(atomic_bool);
	pid_t pid = fork_stranger(_metadata);

	if (!pid) {
		*allowed = !unshare(CLONE_NEWUSER);
		child_exit();
	}
	child_wait(_metadata, pid);
	return *allowed;
}

/* The child is user @uid, and sees itself and all other users as STRANGER. */
static pid_t fork_into_namespace(TH_CASE, uid_t uid)
{
	pid_t pid = child_fork(_metadata);
	int fd;

	if (pid)
		return pid;
	ASSERT_EQ(0, setuid(uid));
	ASSERT_EQ(0, prctl(PR_SET_DUMPABLE, 1));
	ASSERT_EQ(0, unshare(CLONE_NEWUSER));
	fd = open("/proc/self/uid_map", O_WRONLY | O_CLOEXEC);
	ASSERT_LT(0, dprintf(fd, "%d %u 1\n", STRANGER, uid));
	close(fd);
	return 0;
}

TEST_F(endpoint, users_who_are_both_nobody_in_their_namespaces_are_told_apart)
{
	atomic_int *ready = SHARED(atomic_int);
	struct stage_ctx *ctx;
	pid_t pid;

	NEED_ROOT();
	if (!namespaces_are_allowed(_metadata))
		SKIP(return, "users may not make user namespaces here");
	if (!fork_into_namespace(_metadata, 60001)) {
		ASSERT_OK(stage_open(
			self->name, STAGE_OPTS(stage_open_opts, .flags = STAGE_OPEN_LISTEN), &ctx));
		child_linger(ready);
	}
	WAIT_UNTIL(*ready);
	pid = fork_into_namespace(_metadata, 60002);
	if (!pid) {
		struct raw raw;

		EXPECT_ERROR(-EACCES, "held by another user", stage_open(self->name, NULL, &ctx));
		ASSERT_OK(raw_dial(&raw, self->name));
		EXPECT_EQ(-EACCES,
			  raw_ask(&raw, &RAW_MSG(STAGE_MSG_HELLO, 0), sizeof(struct stage_msg)));
		child_exit();
	}
	child_wait(_metadata, pid);
	pid = fork_into_namespace(_metadata, 60001);
	if (!pid) {
		EXPECT_EQ(0, stage_open(self->name, NULL, &ctx));
		child_exit();
	}
	child_wait(_metadata, pid);
}
#endif

TEST_F(endpoint, mode_of_a_file_decides_who_connects)
{
	struct stage_ctx *host, *ctx;

	NEED_ROOT();
	for (int shared = 0; shared < 2; shared++) {
		pid_t pid;

		ASSERT_OK(stage_open(self->file.endpoint, LISTEN(.mode = shared * 0666), &host));
		pid = fork_stranger(_metadata);
		if (!pid) {
			EXPECT_EQ(shared ? 0 : -EACCES,
				  stage_open(self->file.endpoint, NULL, &ctx));
			child_exit();
		}
		child_wait(_metadata, pid);
		stage_close(host);
	}
}

TEST_F(endpoint, file_has_its_mode_whatever_the_umask)
{
	const char *path = self->file.endpoint;
	struct stage_ctx *ctx;

	umask(0);
	ctx = site_host(_metadata, &self->file);
	EXPECT_EQ(S_IFSOCK | 0600, mode_of(_metadata, path));
	stage_close(ctx);
	umask(0077);
	ASSERT_OK(stage_open(path, LISTEN(.mode = 0660), &ctx));
	EXPECT_EQ(S_IFSOCK | 0660, mode_of(_metadata, path));
	stage_close(ctx);
	EXPECT_ERROR(-EINVAL, "mode", stage_open(path, LISTEN(.mode = 04600), &ctx));
	EXPECT_ERROR(-EINVAL, "mode", stage_open(self->name, LISTEN(.mode = 0600), &ctx));
}

static void expect_left_alone(TH_CASE, const char *path)
{
	mode_t before = mode_of(_metadata, path);
	struct stage_ctx *ctx;

	EXPECT_ERROR(-EADDRINUSE, path, stage_open(path, LISTEN(), &ctx));
	EXPECT_EQ(before, mode_of(_metadata, path));
	ASSERT_EQ(0, remove(path));
}

TEST_F(endpoint, what_is_no_stale_socket_is_never_removed)
{
	const char *path = self->file.endpoint;
	int sock = socket(AF_UNIX, SOCK_STREAM, 0);
	struct endpoint endpoint;

	ASSERT_EQ(0, close(creat(path, 0644)));
	expect_left_alone(_metadata, path);
	ASSERT_EQ(0, mkdir(path, 0755));
	expect_left_alone(_metadata, path);
	ASSERT_EQ(0, mkfifo(path, 0644));
	expect_left_alone(_metadata, path);
	ASSERT_EQ(0, symlink("nowhere", path));
	expect_left_alone(_metadata, path);

	ASSERT_OK(endpoint_parse(&endpoint, path));
	ASSERT_EQ(0, bind(sock, (const void *)&endpoint.addr, endpoint.addr_len));
	ASSERT_EQ(0, listen(sock, 1));
	expect_left_alone(_metadata, path);
}

TEST_F(endpoint, closing_spares_a_successor_at_the_same_path)
{
	struct stage_ctx *first = site_host(_metadata, &self->file), *second;

	ASSERT_EQ(0, unlink(self->file.endpoint));
	second = site_host(_metadata, &self->file);
	stage_close(first);
	stage_close(site_connect(_metadata, &self->file));
	stage_close(second);
}

TEST_F(endpoint, client_names_what_is_wrong_with_a_server)
{
	static const struct {
		struct stage_reply reply;
		size_t len;
		const char *text;
	} faults[] = {
		{ { 0, STAGE_PROTOCOL_VERSION },
		  sizeof(struct stage_reply),
		  "not a libstage server" },
		{ { STAGE_MAGIC, STAGE_PROTOCOL_VERSION }, 8, "not a libstage server" },
		{ { STAGE_MAGIC, STAGE_PROTOCOL_VERSION }, 0, "not a libstage server" },
		{ { STAGE_MAGIC, STAGE_PROTOCOL_VERSION }, 260, "cut short" },
		{ { STAGE_MAGIC, 99 }, sizeof(struct stage_reply), "protocol version 99" },
	};
	struct endpoint endpoint;
	struct stage_ctx *ctx;

	ASSERT_OK(endpoint_parse(&endpoint, self->name));
	for (size_t i = 0; i < ARRAY_SIZE(faults); i++) {
		atomic_int *ready = SHARED(atomic_int);
		pid_t pid = child_fork(_metadata);

		if (!pid)
			pose_as_server(_metadata, &endpoint, ready, &faults[i].reply,
				       faults[i].len);
		WAIT_UNTIL(*ready);
		EXPECT_ERROR(-EPROTO, faults[i].text, stage_open(self->name, NULL, &ctx));
		child_kill(_metadata, pid);
	}
}

TEST_HARNESS_MAIN
