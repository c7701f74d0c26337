/* Runs a command under a seccomp filter that refuses some system calls, as a sandbox would. */
#include <err.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

struct word {
	const char *name;
	unsigned int value;
};

static const struct word calls[] = {
	{ "connect", SYS_connect },
	{ "io_uring_enter", SYS_io_uring_enter },
	{ "io_uring_register", SYS_io_uring_register },
	{ "io_uring_setup", SYS_io_uring_setup },
	{ "pidfd_open", SYS_pidfd_open },
	{ NULL },
};

static const struct word actions[] = {
	{ "EPERM", SECCOMP_RET_ERRNO | EPERM },
	{ "ENOSYS", SECCOMP_RET_ERRNO | ENOSYS },
	{ "kill", SECCOMP_RET_KILL_PROCESS },
	{ NULL },
};

static unsigned int look_up(const struct word *words, const char *name)
{
	for (; words->name; words++)
		if (strcmp(words->name, name) == 0)
			return words->value;
	errx(2, "unknown word \"%s\"", name);
}

static void refuse(unsigned int call, unsigned int action)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, action),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog program = { sizeof(filter) / sizeof(*filter), filter };

	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
	    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program))
		err(2, "seccomp");
}

int main(int argc, char **argv)
{
	if (argc < 4)
		errx(2, "usage: refuse EPERM|ENOSYS|kill CALL[,CALL]... COMMAND...");
	while (argv[2])
		refuse(look_up(calls, strsep(&argv[2], ",")), look_up(actions, argv[1]));
	execvp(argv[3], argv + 3);
	err(2, "%s", argv[3]);
}
