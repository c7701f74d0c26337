#include "io/new_file.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/clock.h"
#include "core/error.h"
#include "io/fd.h"

#define MAX_LINKS 40 /* as in the kernel */

/* @path is a copy that this may change. */
static int open_folder(struct new_file *file, char *path)
{
	char *slash = strrchr(path, '/');
	const char *name = slash ? slash + 1 : path;

	if (!*name || strlen(name) > NAME_MAX)
		return fail(-EINVAL, "\"%s\" is not the name of a file", file->path);
	memcpy(file->name, name, strlen(name) + 1);
	if (slash)
		slash[1] = '\0';
	file->folder = fd_own(open(slash ? path : ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
	return file->folder < 0 ? fail_errno("cannot write \"%s\"", file->path) : 0;
}

static const char *name_draft(struct new_file *file)
{
	snprintf(file->draft, sizeof(file->draft), ".stage-%x-%" PRIx64, getpid(), clock_now());
	return file->draft;
}

/* A file without a name leaves nothing behind after a kill. Not every file system has those. */
static int open_draft(struct new_file *file)
{
	const int flags = O_RDWR | O_CLOEXEC;

	if (!access("/proc/self/fd", X_OK))
		file->fd = fd_own(openat(file->folder, ".", flags | O_TMPFILE, 0600));
	if (file->fd < 0)
		file->fd = fd_own(
			openat(file->folder, name_draft(file), flags | O_CREAT | O_EXCL, 0600));
	if (file->fd >= 0)
		return 0;
	file->draft[0] = '\0';
	return fail_errno("cannot write \"%s\"", file->path);
}

/* Where a file that does not exist is to be made: at @path, or where its links lead. */
static char *follow_links(const char *path)
{
	char *at = strdup(path), link[PATH_MAX];

	for (int nr = 0; at && nr < MAX_LINKS; nr++) {
		ssize_t len = readlink(at, link, sizeof(link));
		const char *slash = strrchr(at, '/');
		char *next;

		if (len <= 0)
			break;
		if (asprintf(&next, "%.*s%.*s", slash && link[0] != '/' ? (int)(slash + 1 - at) : 0,
			     at, (int)len, link) < 0)
			next = NULL;
		free(at);
		at = next;
	}
	return at;
}

int new_file_open(struct new_file *file, const char *path)
{
	struct stat old;
	bool replaces = !stat(path, &old);
	char *target;
	int ret;

	*file = (struct new_file){ -1, -1, path };
	if (!replaces && errno != ENOENT)
		return fail_errno("cannot write \"%s\"", path);
	if (replaces && !S_ISREG(old.st_mode))
		return fail(-EINVAL, "\"%s\" is not a regular file", path);
	target = replaces ? realpath(path, NULL) : follow_links(path);
	if (!target)
		return fail_errno("cannot write \"%s\"", path);
	ret = open_folder(file, target);
	free(target);
	if (!ret)
		ret = open_draft(file);
	/* Where the owner or the mode cannot be set, the file stays this user's. */
	if (!ret && replaces) {
		(void)!fchown(file->fd, old.st_uid, old.st_gid);
		fchmod(file->fd, old.st_mode & 0777);
	}
	return ret;
}

static int link_draft(struct new_file *file)
{
	char source[32];

	snprintf(source, sizeof(source), "/proc/self/fd/%d", file->fd);
	return linkat(AT_FDCWD, source, file->folder, name_draft(file), AT_SYMLINK_FOLLOW);
}

int new_file_commit(struct new_file *file)
{
	if (fsync(file->fd) || (!file->draft[0] && link_draft(file)) ||
	    renameat(file->folder, file->draft, file->folder, file->name))
		return fail_errno("cannot write \"%s\"", file->path);
	file->draft[0] = '\0';
	/* EINVAL is from a file system that cannot flush a folder. */
	if (fsync(file->folder) && errno != EINVAL)
		return fail_errno("cannot flush the folder of \"%s\"", file->path);
	return 0;
}

void new_file_close(struct new_file *file)
{
	if (file->draft[0])
		unlinkat(file->folder, file->draft, 0);
	fd_close(file->fd);
	fd_close(file->folder);
}
