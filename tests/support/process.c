#include "support/process.h"

#include <dirent.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

void *shared_zeros(TH_CASE, size_t size)
{
	void *mem = mmap(NULL, size, PROT_READ | PROT_WRITE,
			 MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	ASSERT_NE(MAP_FAILED, mem);
	return mem;
}

void child_linger(atomic_int *flag)
{
	if (flag)
		*flag = 1;
	for (;;)
		pause();
}

void child_stop(TH_CASE, pid_t pid)
{
	int status;

	ASSERT_EQ(0, kill(pid, SIGSTOP));
	ASSERT_EQ(pid, waitpid(pid, &status, WUNTRACED));
	ASSERT_TRUE(WIFSTOPPED(status));
}

pid_t clone_lingerer(TH_CASE)
{
	pid_t pid = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);

	/* No sanitizer knows of this child, so it keeps clear of their interceptors. */
	if (!pid)
		for (;;)
			syscall(SYS_ppoll, NULL, 0, NULL, NULL, 0);
	ASSERT_LT(0, pid);
	return pid;
}

void endpoint_make_up(char *endpoint, size_t size)
{
	snprintf(endpoint, size, "test-%d-%llx", getpid(), (unsigned long long)stage_deadline(0));
}

unsigned int count_entries(TH_CASE, const char *folder)
{
	DIR *dir = opendir(folder);
	unsigned int nr = 0;

	ASSERT_TRUE(dir);
	while (readdir(dir))
		nr++;
	closedir(dir);
	return nr - 2;
}

unsigned int count_fds(TH_CASE, pid_t pid)
{
	char path[64];

	snprintf(path, sizeof(path), "/proc/%d/fd", pid);
	return count_entries(_metadata, path) - (pid == getpid());
}

/* Counts the lines that contain @text. *@number, if given, is what follows it in the last. */
static unsigned int search_proc(TH_CASE, pid_t pid, const char *name, const char *text,
				uint64_t *number)
{
	unsigned int nr = 0;
	char line[512];
	FILE *file;

	snprintf(line, sizeof(line), "/proc/%d/%s", pid, name);
	file = fopen(line, "re");
	ASSERT_TRUE(file);
	while (fgets(line, sizeof(line), file)) {
		const char *match = strstr(line, text);

		nr += !!match;
		if (match && number)
			*number = strtoull(match + strlen(text), NULL, 10);
	}
	fclose(file);
	return nr;
}

unsigned int count_mappings(TH_CASE, pid_t pid, const char *text)
{
	return search_proc(_metadata, pid, "maps", text, NULL);
}

uint64_t private_rss(TH_CASE, pid_t pid)
{
	uint64_t kib = 0;

	ASSERT_EQ(1, search_proc(_metadata, pid, "status", "RssAnon:", &kib));
	return kib << 10;
}

__attribute__((weak)) void __sanitizer_set_death_callback(void (*callback)(void));

bool under_sanitizer(void)
{
	return __sanitizer_set_death_callback;
}

uint64_t number_from_env(const char *name, uint64_t fallback)
{
	const char *text = getenv(name);

	return text && *text ? strtoull(text, NULL, 10) : fallback;
}

uint64_t next_random(uint64_t *state)
{
	uint64_t mixed = *state += 0x9e3779b97f4a7c15;

	mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93;
	mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93;
	return mixed ^ mixed >> 32;
}

void refuse_syscall(TH_CASE, int number, int err)
{
	struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | err),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	ASSERT_EQ(0, prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	ASSERT_EQ(0, prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
			   &(struct sock_fprog){ sizeof(code) / sizeof(*code), code }));
}
