#include "output.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#define LONGEST_PAUSE_MS 64

static int output_error(const struct output *output)
{
	return failure("%s: %s", output->name, strerror(errno));
}

/* The name includes the time, since processes in different containers may have one id. */
static char *temporary_name(const struct output *output)
{
	return format("%s/.stagectl-%d-%d-%" PRIx64, output->folder, getpid(), output->fd,
		      stage_deadline(0));
}

/* Follows symbolic links, so that the file is replaced and not the link. */
static bool locate(struct output *output, const char *path)
{
	char *resolved = realpath(path, NULL) ?: format("%s", path);
	const char *slash = strrchr(resolved, '/');
	char *base = format("%s", slash ? slash + 1 : resolved);

	output->folder = realpath(dirname(resolved), NULL);
	if (output->folder)
		output->target = format("%s/%s", output->folder, base);
	free(base);
	free(resolved);
	return output->folder;
}

/* Prefers a file without a name, which leaves nothing behind if this process is killed. */
static int open_temporary(struct output *output)
{
	int fd = -1;

	if (!access("/proc/self/fd", X_OK))
		fd = open(output->folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
	if (fd >= 0)
		return fd;
	output->temporary = temporary_name(output);
	return open(output->temporary, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
}

static bool names_descriptor(const char *path)
{
	return strcmp(path, "/dev/stderr") == 0 || strncmp(path, "/dev/fd/", 8) == 0 ||
	       strncmp(path, "/proc/self/fd/", 14) == 0;
}

int output_open(struct output *output, const char *path)
{
	struct stat st;
	bool exists;

	*output = (struct output){ .name = "standard output", .fd = STDOUT_FILENO };
	if (strcmp(path, "-") == 0 || strcmp(path, "/dev/stdout") == 0) {
		if (isatty(output->fd))
			return failure(
				"standard output is a terminal: redirect it, or name a file");
		return STATUS_DONE;
	}
	*output = (struct output){ .name = path, .fd = -1 };
	exists = !stat(path, &st);
	if (!exists && errno != ENOENT)
		return output_error(output);
	if (exists && (!S_ISREG(st.st_mode) || names_descriptor(path)))
		output->fd = open(path, O_WRONLY | O_APPEND | O_CLOEXEC | O_NOCTTY);
	else if ((!exists || !access(path, W_OK)) && locate(output, path))
		output->fd = open_temporary(output);
	if (output->fd < 0)
		return output_error(output);
	/* Copy the old file's owner and mode, where this user and the file system allow it. */
	if (exists && output->target) {
		(void)!fchown(output->fd, st.st_uid, st.st_gid);
		fchmod(output->fd, st.st_mode & 0777);
	}
	return STATUS_DONE;
}

int output_write(struct output *output, const void *bytes, size_t len)
{
	for (size_t done = 0; done < len;) {
		ssize_t nr = write(output->fd, (const char *)bytes + done, len - done);

		if (nr >= 0)
			done += nr;
		else if (errno == EAGAIN)
			poll(&(struct pollfd){ output->fd, POLLOUT }, 1, -1);
		else if (errno != EINTR)
			return output_error(output);
	}
	return STATUS_DONE;
}

/* Also succeeds for pipes and devices that have nothing to sync. */
static bool sync_fd(int fd)
{
	return !fsync(fd) || errno == EINVAL;
}

int output_flush(struct output *output)
{
	char self[32];

	if (!sync_fd(output->fd))
		return output_error(output);
	if (!output->target || output->temporary)
		return STATUS_DONE;
	output->temporary = temporary_name(output);
	snprintf(self, sizeof(self), "/proc/self/fd/%d", output->fd);
	if (linkat(AT_FDCWD, self, AT_FDCWD, output->temporary, AT_SYMLINK_FOLLOW))
		return output_error(output);
	return STATUS_DONE;
}

int output_publish(struct output *output)
{
	int folder, status;

	if (!output->target)
		return STATUS_DONE;
	if (rename(output->temporary, output->target))
		return output_error(output);
	free(output->temporary);
	output->temporary = NULL;

	folder = open(output->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	/* A folder that may be written but not read can be synced only with its file system. */
	if (folder < 0)
		return syncfs(output->fd) ? output_error(output) : STATUS_DONE;
	status = sync_fd(folder) ? STATUS_DONE : output_error(output);
	close(folder);
	return status;
}

int output_await_reader(struct output *output)
{
	struct pollfd gone = { output->fd };
	struct stat st;
	int unread;

	if (fstat(output->fd, &st) || !S_ISFIFO(st.st_mode))
		return STATUS_DONE;
	/* Poll, since no event says that a pipe has become empty. */
	for (int pause = 1; !ioctl(output->fd, FIONREAD, &unread) && unread;) {
		if (gone.revents)
			return failure("%s: the pipe was closed with %d bytes unread", output->name,
				       unread);
		poll(&gone, 1, pause);
		pause += pause < LONGEST_PAUSE_MS ? pause : 0;
	}
	return STATUS_DONE;
}

bool output_collides(const struct output *a, const struct output *b)
{
	return a->target && b->target && strcmp(a->target, b->target) == 0;
}

bool output_is_stdout(const struct output *output)
{
	return output->fd == STDOUT_FILENO;
}

void output_close(struct output *output)
{
	if (output->fd > STDERR_FILENO) {
		close(output->fd);
		if (output->temporary)
			unlink(output->temporary);
	}
	free(output->temporary);
	free(output->target);
	free(output->folder);
}
