/**
 * DOC: Snapshots
 *
 * A snapshot is a file that holds maps as they were at one instant: their descriptions, their keys
 * in order, and the state of their streams. Leased keys come back ready.
 *
 * The caller opens the file, with its own permissions, and the server reads or writes it. So both
 * must be on one host.
 */
#ifndef STAGE_SNAPSHOT_H
#define STAGE_SNAPSHOT_H

#include <stage/context.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * struct stage_snapshot_opts - Options of a save or a restore.
 * @size: sizeof(struct stage_snapshot_opts).
 * @maps: The names of the maps to save, or NULL for all. A restore takes none.
 * @nr_maps: Length of @maps, at least 1 if that is given.
 * @deadline: When to give up with -ETIMEDOUT.
 * @progress: May be NULL. It is called on the caller's thread about ten times a second, after each
 *	signal, and once after success. With it, a signal alone does not end the call.
 * @progress_arg: Passed to @progress.
 */
struct stage_snapshot_opts {
	size_t size;
	const char *const *maps;
	uint64_t nr_maps;
	uint64_t deadline;
	stage_snapshot_fn *progress;
	void *progress_arg;
};

/**
 * stage_save() - Write maps to a file, while the server carries on.
 * @ctx: The context. Flush its posted puts first, if they are to be in the file.
 * @path: Replaced only once the whole snapshot is on the disk. A new file has mode 0600.
 * @opts: May be NULL.
 *
 * Return: 0, -ENOENT for an absent map, -EINVAL if @path is not a regular file, -EOPNOTSUPP for a
 * server that is too old or on another host, -ETIMEDOUT, -EINTR, -ECONNRESET, -ENOMEM, or the
 * system's error for the file, such as -ENOSPC.
 */
STAGE_API int stage_save(struct stage_ctx *ctx, const char *path,
			 const struct stage_snapshot_opts *opts);

/**
 * stage_restore() - Bring back all the maps of a file, or none.
 * @ctx: The context.
 * @path: A snapshot.
 * @opts: May be NULL.
 *
 * A map may exist already, if it has the same description and is as a reset leaves it. Its waiting
 * readers are then served.
 *
 * Return: 0, -EBADMSG for a file that is damaged, cut off or no snapshot, -EPROTONOSUPPORT for a
 * later version of the format, -EEXIST for a map that is in use, -EINVAL for one with another
 * description, -ENODEV for an absent GPU, -ENOMEM if the pool is too small, -EINPROGRESS if the
 * server fell silent and may yet restore it, or an error of stage_save().
 */
STAGE_API int stage_restore(struct stage_ctx *ctx, const char *path,
			    const struct stage_snapshot_opts *opts);

#ifdef __cplusplus
}
#endif

#endif
