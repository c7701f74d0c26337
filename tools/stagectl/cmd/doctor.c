/* stagectl doctor: what this machine allows, what follows from it, and how to mend it. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../command.h"
#include "../monitor/sample.h"
#include "../table.h"
#include "../units.h"

/* The headers of old C libraries lack it. */
#ifndef SYS_io_uring_setup
#define SYS_io_uring_setup 425
#endif

#define SMALL_POOL	(1ULL << 30)
#define FEW_DESCRIPTORS 4096

#define CUDA_ERROR_STUB_LIBRARY 34
#define CUDA_ERROR_NO_DEVICE	100

/* Prints a finding. Unless it is "ok", advise() follows. */
static __printf(3, 4) void report(const char *topic, const char *grade, const char *fmt, ...)
{
	va_list args;
	char *text;

	va_start(args, fmt);
	text = vformat_escaped(fmt, args);
	va_end(args);
	printf("%-12s %-8s %s\n", topic, grade, text);
	free(text);
}

static void advise(const char *consequence, const char *cure)
{
	printf("  consequence: %s\n  cure: %s\n", consequence, cure);
}

/* Returns 0, or why the kernel refuses. */
static int try_io_uring(void)
{
	struct io_uring_params params = { 0 };
	int fd = syscall(SYS_io_uring_setup, 1, &params);

	return fd < 0 ? errno : close(fd);
}

static void check_io_uring(const struct sample *trial)
{
	static const char consequence[] = "servers and clients wait in epoll; all else is the same";
	const char *forced = getenv("STAGE_IO");
	int err = try_io_uring();

	if (err) {
		report("io_uring", "warning", "the kernel refuses it: %s", strerror(err));
		advise(consequence,
		       err == ENOMEM ?
			       "raise the limit on locked memory (ulimit -l)" :
			       "allow io_uring_setup, io_uring_enter and io_uring_register in "
			       "the container's seccomp profile; sysctl kernel.io_uring_disabled=0");
	} else if (forced && strcmp(forced, "epoll") == 0) {
		report("io_uring", "warning", "it is there, but STAGE_IO=epoll turns it off");
		advise(consequence, "unset STAGE_IO");
	} else if (trial->server.io == STAGE_IO_EPOLL) {
		report("io_uring", "warning", "it lacks a feature that libstage needs");
		advise(consequence, "use a newer kernel");
	} else {
		report("io_uring", "ok", "available");
	}
}

static void check_cuse(void)
{
	static const char consequence[] = "serve --chardev fails; names and socket files work";
#ifdef HAVE_FUSE
	int fd = open("/dev/cuse", O_RDWR | O_CLOEXEC), err = errno;

	if (fd >= 0) {
		close(fd);
		report("CUSE", "ok", "/dev/cuse can be opened");
		return;
	}
	report("CUSE", "warning", "/dev/cuse: %s", strerror(err));
	advise(consequence, err == EACCES ?
				    "serve as root, or give your group /dev/cuse with a udev rule" :
				    "modprobe cuse; give a container --device /dev/cuse");
#else
	report("CUSE", "warning", "stagectl was built without libfuse3");
	advise(consequence, "install libfuse3-dev, and build it with make");
#endif
}

/* Asks the driver why the server found no card. */
static void explain_no_gpu(void)
{
	static const char consequence[] = "GPU maps fail, or with soft placement land on the CPU";
	void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
	int (*init)(unsigned int flags) = driver ? dlsym(driver, "cuInit") : NULL;
	int result;

	if (!init) {
		report("CUDA", "warning", "no driver: libcuda.so.1 cannot be loaded");
		advise(consequence, "install NVIDIA's driver; give a container --gpus all");
		return;
	}
	result = init(0);
	if (result == CUDA_ERROR_STUB_LIBRARY) {
		report("CUDA", "warning", "libcuda.so.1 is the Toolkit's stub");
		advise(consequence, "take the stubs folder off LD_LIBRARY_PATH");
	} else if (result == CUDA_ERROR_NO_DEVICE) {
		report("CUDA", "warning", "the driver sees no card");
		advise(consequence, "check CUDA_VISIBLE_DEVICES, and that nvidia-smi lists one");
	} else if (result) {
		report("CUDA", "warning", "the driver fails to start, with error %d", result);
		advise(consequence, "run nvidia-smi; after an upgrade of the driver, reboot");
	} else {
		report("CUDA", "warning", "the driver starts, but libstage finds no card to use");
		advise(consequence, "build libstage with the CUDA Toolkit, or update the driver");
	}
}

static void check_cuda(const struct sample *trial)
{
	size_t nr = 0;

	for (size_t i = 0; i < trial->nr_devices; i++)
		nr += trial->devices[i].cuda_ordinal >= 0;
	if (nr)
		report("CUDA", "ok", "%zu GPU%s", nr, nr == 1 ? "" : "s");
	else
		explain_no_gpu();
}

static void check_memory(const struct sample *trial)
{
	uint64_t limit = trial->nr_pools ? trial->pools[0].limit : 0;
	struct rlimit space = { RLIM_INFINITY };

	getrlimit(RLIMIT_AS, &space);
	if (space.rlim_cur != RLIM_INFINITY) {
		report("memory", "warning", "address space is limited to %s",
		       size_text(space.rlim_cur).text);
		advise("pools shrink to fit, and a server with a large one cannot be reached",
		       "ulimit -v unlimited");
	} else if (limit < SMALL_POOL) {
		report("memory", "warning", "a pool is limited to %s by default",
		       size_text(limit).text);
		advise("past that, puts fail with ENOMEM",
		       "raise the cgroup's memory limit, or give maps bounds that fit");
	} else {
		report("memory", "ok", "a pool is limited to %s by default", size_text(limit).text);
	}
}

static void check_descriptors(void)
{
	struct rlimit limit = { 0 };

	getrlimit(RLIMIT_NOFILE, &limit);
	report("descriptors", limit.rlim_cur < FEW_DESCRIPTORS ? "warning" : "ok",
	       "%llu may be open; the hard limit is %llu", (unsigned long long)limit.rlim_cur,
	       (unsigned long long)limit.rlim_max);
	if (limit.rlim_cur < FEW_DESCRIPTORS)
		advise("each client and each ring costs its server some; at the limit it refuses them",
		       "ulimit -n 65536, or LimitNOFILE=65536 in a systemd unit");
}

/* Runs a private server and connects to it, which tests all that a job would need. */
static int run_trial(struct sample *trial)
{
	struct stage_ctx *host = NULL, *client = NULL;
	int ret = stage_open(NULL, NULL, &host);

	ret = ret ?: stage_open(stage_endpoint(host), NULL, &client);
	ret = ret ?: sample_take(trial, client, SAMPLE_POOLS | SAMPLE_DEVICES);
	if (ret) {
		report("server", "failed", "%s", stage_last_error());
		advise("libstage cannot be used here",
		       "mend that cause; what follows may explain it");
	} else {
		report("server", "ok", "a trial server starts and answers");
	}
	stage_close(client);
	stage_close(host);
	return ret ? STATUS_FAILED : STATUS_DONE;
}

static int doctor(char **operands)
{
	struct sample trial = { 0 };
	int status = run_trial(&trial);

	check_io_uring(&trial);
	check_cuse();
	if (!status) {
		check_cuda(&trial);
		check_memory(&trial);
	}
	check_descriptors();
	sample_free(&trial);
	return status;
}

const struct command doctor_command = {
	.name = "doctor",
	.summary = "check what this machine allows, and say how to mend it",
	.details =
		"It starts a private server and talks to no other. It exits with status 1 only if\n"
		"that fails: a warning means that one feature is missing or limited.\n",
	.run = doctor,
};
