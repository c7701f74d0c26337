#include "io/heir.h"

#include <fcntl.h>
#include <stage/uapi.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "core/error.h"
#include "io/barrier.h"
#include "io/fd.h"

int heir_adopt(struct heir *heir, int fd)
{
	int seals = fcntl(fd, F_GET_SEALS);
	struct stat st;
	uint32_t nr;
	void *view;

	/* A file that could shrink could raise SIGBUS. */
	if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &st))
		return fail(-EINVAL, "a forked child's record is not a sealed memfd");
	nr = min_u64(st.st_size / sizeof(uint32_t), STAGE_MAX_REFS + 1);
	/* A private mapping shows the file's changes, as long as it is not written to. */
	view = mmap(NULL, nr * sizeof(uint32_t), PROT_READ, MAP_PRIVATE, fd, 0);
	if (view == MAP_FAILED)
		return fail_errno("cannot map a forked child's record");
	madvise(view, nr * sizeof(uint32_t), MADV_DONTFORK);
	*heir = (struct heir){ .fd = fd, .holders = view, .nr_refs = nr };
	return 0;
}

int heir_create(struct heir *heir, uint32_t nr_refs, struct shm *holders)
{
	uint64_t size = nr_refs * sizeof(uint32_t);
	int fd = shm_create_file("libstage-heir", size, 0), ret;

	if (fd < 0)
		return fd;
	ret = shm_map(holders, fd, size);
	if (!ret)
		ret = heir_adopt(heir, fd);
	if (ret) {
		shm_unmap(holders);
		fd_close(fd);
		return ret;
	}
	shm_keep_in_children(holders);
	return 0;
}

void heir_destroy(struct heir *heir)
{
	munmap((void *)heir->holders, heir->nr_refs * sizeof(uint32_t));
	fd_close(heir->fd);
}

bool heir_has_ended(const struct heir *heir)
{
	return !fcntl(heir->fd, F_ADD_SEALS, F_SEAL_WRITE);
}

bool heir_holds(const struct heir *heir, uint32_t ref)
{
	/* Acquires the holders' last accesses to the buffer. */
	return ref < heir->nr_refs && load_acquire(&heir->holders[ref]);
}
