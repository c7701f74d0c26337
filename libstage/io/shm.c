#include "io/shm.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "core/error.h"
#include "io/fd.h"

static int size_and_seal(int fd, uint64_t size, int seals)
{
	struct rlimit limit;

	/* Check RLIMIT_FSIZE first, since ftruncate() would raise SIGXFSZ. */
	if (!getrlimit(RLIMIT_FSIZE, &limit) && size > limit.rlim_cur)
		return fail(-EFBIG, "%" PRIu64 " bytes of sparse shared memory are past ulimit -f",
			    size);
	/* Sealed, because shrinking it would raise SIGBUS in every other process. */
	if (ftruncate(fd, (off_t)size) ||
	    fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | seals))
		return fail_errno("cannot size shared memory to %" PRIu64 " bytes", size);
	return 0;
}

int shm_create_file(const char *label, uint64_t size, int seals)
{
	int fd = fd_own(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING));
	int ret;

	if (fd < 0)
		return fail_errno("cannot create shared memory");
	ret = size_and_seal(fd, size, seals);
	if (ret)
		fd_close(fd);
	return ret ?: fd;
}

int shm_create_partly_mapped(struct shm *shm, const char *label, uint64_t size, uint64_t mapped)
{
	int fd = shm_create_file(label, size, F_SEAL_SEAL), ret;

	if (fd < 0)
		return fd;
	ret = shm_map(shm, fd, mapped);
	if (ret)
		fd_close(fd);
	return ret ?: fd;
}

int shm_create(struct shm *shm, const char *label, uint64_t size)
{
	return shm_create_partly_mapped(shm, label, size, size);
}

int shm_map(struct shm *shm, int fd, uint64_t size)
{
	return shm_map_at(shm, fd, size, NULL);
}

int shm_map_at(struct shm *shm, int fd, uint64_t size, void *start)
{
	void *base;

	/* Hold off fork() until MADV_DONTFORK is set, or a child would keep the memory. */
	fd_lock();
	base = mmap(start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
	/* Undo a misplaced one before it can be in another thread's way. */
	if (base != MAP_FAILED && start && base != start) {
		munmap(base, size);
		fd_unlock();
		return -EEXIST;
	}
	if (base != MAP_FAILED)
		madvise(base, size, MADV_DONTFORK);
	fd_unlock();
	if (base == MAP_FAILED)
		return fail_errno("cannot map %" PRIu64 " bytes of sparse shared memory", size);
	/* Keep the memory out of core dumps, which would fault in every hole. */
	madvise(base, size, MADV_DONTDUMP);
	*shm = (struct shm){ base, size };
	return 0;
}

void shm_keep_in_children(struct shm *shm)
{
	madvise(shm->base, shm->size, MADV_DOFORK);
}

int shm_remap(struct shm *shm, uint64_t size)
{
	void *base = mremap(shm->base, shm->size, size, MREMAP_MAYMOVE);

	if (base == MAP_FAILED)
		return fail_errno("cannot map %" PRIu64 " bytes of sparse shared memory", size);
	*shm = (struct shm){ base, size };
	return 0;
}

void shm_unmap(struct shm *shm)
{
	if (shm->base)
		munmap(shm->base, shm->size);
	shm->base = NULL;
}
