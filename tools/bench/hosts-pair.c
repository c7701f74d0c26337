#include "hosts-pair.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <sched.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

#define DEVICE "pair0"

#define RUN(...) run((char *[]){ __VA_ARGS__, NULL })

static void run(char **argv)
{
	char path[32];
	int status;
	pid_t pid;

	snprintf(path, sizeof(path), "/sbin/%s", argv[0]);
	/* An ordinary user's PATH lacks that folder. */
	errno = posix_spawnp(&pid, access(path, X_OK) ? argv[0] : path, NULL, NULL, argv, environ);
	if (errno)
		err(1, "%s, from iproute2", argv[0]);
	if (waitpid(pid, &status, 0) != pid || status)
		errx(1, "%s %s failed", argv[0], argv[1]);
}

static bool write_text(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY | O_CLOEXEC);
	bool done = fd >= 0 && dprintf(fd, "%s", text) > 0;

	if (fd >= 0)
		close(fd);
	return done;
}

static bool become_root(void)
{
	char uid_map[32], gid_map[32];

	snprintf(uid_map, sizeof(uid_map), "0 %u 1", geteuid());
	snprintf(gid_map, sizeof(gid_map), "0 %u 1", getegid());
	return !geteuid() ||
	       (!unshare(CLONE_NEWUSER) && write_text("/proc/self/uid_map", uid_map) &&
		write_text("/proc/self/setgroups", "deny") &&
		write_text("/proc/self/gid_map", gid_map));
}

/* UCX finds devices in /sys, which shows those of the namespace that mounted it. */
static bool try_to_show_own_devices(void)
{
	return !unshare(CLONE_NEWNS) && !mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) &&
	       !mount("sysfs", "/sys", "sysfs", 0, NULL);
}

static void show_own_devices(void)
{
	if (!try_to_show_own_devices())
		err(1, "cannot mount /sys anew");
}

static int own_namespace(void)
{
	int fd = open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		err(1, "/proc/self/ns/net");
	return fd;
}

static void enter(int namespace)
{
	if (setns(namespace, CLONE_NEWNET))
		err(1, "cannot enter a namespace");
}

static void bring_up(char *address)
{
	RUN("ip", "address", "add", address, "dev", DEVICE);
	RUN("ip", "link", "set", DEVICE, "up");
	RUN("ip", "link", "set", "lo", "up");
}

/* The kernel notes the carrier a little later, and UCX passes over a device that has none. */
static void await_carrier(void)
{
	struct ifreq request = { .ifr_name = DEVICE };
	int sock = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);

	while (!ioctl(sock, SIOCGIFFLAGS, &request) && !(request.ifr_flags & IFF_RUNNING))
		usleep(1000);
	close(sock);
}

int pair_create(void)
{
	char far_path[64];
	int near, far;

	if (!become_root() || unshare(CLONE_NEWNET))
		return -1;
	/* A container's /sys is often read-only or partly hidden, and then there is no other. */
	if (!try_to_show_own_devices()) {
		RUN("ip", "link", "set", "lo", "up");
		return -1;
	}
	far = own_namespace();
	if (unshare(CLONE_NEWNET))
		err(1, "cannot make a second namespace");
	near = own_namespace();
	snprintf(far_path, sizeof(far_path), "/proc/%d/fd/%d", getpid(), far);
	/* With the same index at both ends, the kernel takes up to a second over the carrier. */
	RUN("ip", "link", "add", DEVICE, "index", "10", "type", "veth", "peer", "name", DEVICE,
	    "index", "11", "netns", far_path);
	enter(far);
	bring_up(FAR_ADDRESS "/24");
	enter(near);
	bring_up(NEAR_ADDRESS "/24");
	await_carrier();
	close(near);
	show_own_devices();
	setenv("UCX_TLS", "tcp", 1);
	setenv("UCX_NET_DEVICES", DEVICE, 1);
	return far;
}

void pair_enter_far(int far)
{
	enter(far);
	await_carrier();
	show_own_devices();
}

void pair_cut(void)
{
	RUN("ip", "link", "set", DEVICE, "down");
}

void pair_mend(void)
{
	RUN("ip", "link", "set", DEVICE, "up");
}

/* By number, since a minimal system has no /etc/protocols. */
#define TCP "6"

void pair_cut_all_but(const char *port)
{
	RUN("ip", "rule", "add", "priority", "1", "ipproto", TCP, "sport", (char *)port, "table",
	    "main");
	RUN("ip", "rule", "add", "priority", "2", "to", FAR_ADDRESS, "ipproto", TCP, "blackhole");
}

void pair_throttle(const char *rate, unsigned int burst)
{
	char bytes[16];

	snprintf(bytes, sizeof(bytes), "%u", burst);
	RUN("tc", "qdisc", "add", "dev", DEVICE, "root", "tbf", "rate", (char *)rate, "burst",
	    bytes, "limit", "200000");
}
