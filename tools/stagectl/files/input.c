#include "input.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../util.h"

static int read_fd(struct input *input, void *dst, size_t len, size_t *got)
{
	ssize_t nr;

	while ((nr = read(input->fd, dst, len)) < 0) {
		if (errno == EAGAIN)
			poll(&(struct pollfd){ input->fd, POLLIN }, 1, -1);
		else if (errno != EINTR)
			return failure("%s: %s", input->name, strerror(errno));
	}
	*got = nr;
	return STATUS_DONE;
}

int input_open(struct input *input, const char *path)
{
	struct stat st;

	*input = (struct input){ "standard input", STDIN_FILENO, .left = -1, .read_some = read_fd };
	if (strcmp(path, "-") == 0)
		return STATUS_DONE;
	input->name = path;
	input->fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
	if (input->fd < 0)
		return failure("%s: %s", path, strerror(errno));
	/* Files in /proc and /sys have no blocks, and their sizes mean nothing. */
	if (!fstat(input->fd, &st) && S_ISREG(st.st_mode) && (st.st_blocks || st.st_size > 65536))
		input->left = st.st_size;
	return STATUS_DONE;
}

void input_close(struct input *input)
{
	if (input->fd > STDIN_FILENO)
		close(input->fd);
}

int input_read(struct input *input, void *dst, size_t len, size_t *got)
{
	*got = len < input->nr_peeked ? len : input->nr_peeked;
	if (*got) {
		memcpy(dst, input->peeked, *got);
		input->nr_peeked -= *got;
		memmove(input->peeked, input->peeked + *got, input->nr_peeked);
	}
	for (size_t nr = 1; nr && *got < len; *got += nr) {
		int status = input->read_some(input, (char *)dst + *got, len - *got, &nr);

		if (status)
			return status;
	}
	input->left -= (int64_t)*got;
	return STATUS_DONE;
}

int input_sniff(struct input *input, bool *is_npy)
{
	size_t got;
	int status = input_read(input, input->peeked, sizeof(input->peeked), &got);

	if (status)
		return status;
	input->nr_peeked = got;
	input->left += (int64_t)got;
	*is_npy = got == NPY_MAGIC_LEN && memcmp(input->peeked, NPY_MAGIC, got) == 0;
	return STATUS_DONE;
}

int input_read_exactly(struct input *input, void *dst, size_t len)
{
	size_t got;
	int status = input_read(input, dst, len, &got);

	if (!status && got < len)
		return failure("%s: it is cut off: the data end too soon", input->name);
	return status;
}

int input_slurp(struct input *input, char **bytes, size_t *len)
{
	*bytes = NULL;
	*len = 0;
	for (size_t room = 65536;; room *= 2) {
		size_t got;
		int status;

		*bytes = must(realloc(*bytes, room));
		status = input_read(input, *bytes + *len, room - *len, &got);
		*len += got;
		if (status || *len < room)
			return status;
	}
}
