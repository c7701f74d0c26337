/**
 * DOC: Posted puts
 *
 * A blocking put waits for the server's answer. On a handle that posts its puts, stage_put(),
 * stage_append() and their batches return once they are queued, and enter the map in their order.
 *
 * The handle has a window of STAGE_MAX_POSTED puts and 8 MiB, or one larger put. A put's deadline
 * and STAGE_NOWAIT apply to the wait for room in that window. Once queued, it waits for the map for
 * as long as it takes. With STAGE_NO_ASK a put gives -EAGAIN instead of waiting for anything.
 *
 * If a queued put fails, the handle's next put, flush or finish returns that error and does nothing
 * else. Each late error is returned once.
 *
 * An append that asks for its key, a batch that asks for its keys or its count or has STAGE_WAIT,
 * and a put of device memory wait for their answers as usual.
 */
#ifndef STAGE_POSTED_H
#define STAGE_POSTED_H

#include <stage/ring.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * define STAGE_MAX_POSTED - The most puts that a handle has in flight.
 */
#define STAGE_MAX_POSTED 256

/**
 * define STAGE_PAST_BOUNDS - A flag of stage_flush(): the puts do not wait for room in the map.
 */
#define STAGE_PAST_BOUNDS (1U << 17)

/**
 * stage_post_puts() - Make a handle post its puts from now on.
 * @map: The handle. No other thread may be in a call on it.
 * @opts: A deadline for the server's answer. May be NULL.
 *
 * The handle's later blocking calls start after its earlier puts have. Finishing, clearing and
 * resetting through it, closing it or its context, and exit() first flush it with
 * STAGE_PAST_BOUNDS. A close or an exit waits up to the peer timeout for a silent server, and
 * reports no error. One that shares its pool with this process stores the puts when it runs again.
 * Puts that are not flushed may be lost if the process ends in any other way.
 *
 * On a server without STAGE_FEAT_POSTED, this does nothing and puts keep waiting.
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_post_puts(struct stage_map *map, const struct stage_opts *opts);

/**
 * stage_post_window() - Set how many puts a posting handle may have in flight.
 * @map: A handle that posts. No other thread may be in a call on it.
 * @nr: From 1 to STAGE_MAX_POSTED. A batch counts as one.
 *
 * A narrow window keeps a producer from running far ahead of a small map.
 *
 * Return: 0 or -EINVAL.
 */
STAGE_API int stage_post_window(struct stage_map *map, unsigned int nr);

/**
 * stage_flush() - Wait until a handle's posted puts have ended.
 * @map: The handle. If it does not post, there is nothing to wait for.
 * @opts: A deadline, STAGE_NOWAIT, or either of STAGE_NO_ASK and STAGE_PAST_BOUNDS. May be NULL.
 *
 * A flush that times out or is interrupted withdraws nothing, and can be repeated.
 *
 * Return: 0 if they are all stored, the oldest late error, or a common error.
 */
STAGE_API int stage_flush(struct stage_map *map, const struct stage_opts *opts);

/**
 * stage_catch_up() - Wait until the server has started a handle's posted puts.
 * @map: The handle. If it does not post, there is nothing to wait for.
 * @opts: A deadline or STAGE_NOWAIT, which bound the wait for a silent server. With STAGE_NO_ASK
 *	this gives -EAGAIN instead of waiting for another process. With STAGE_PAST_BOUNDS the puts
 *	that wait for room are admitted too. May be NULL.
 *
 * Blocking calls do this themselves. Call it before a request on a ring that must not pass the
 * puts. It leaves late errors for the next put or flush.
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_catch_up(struct stage_map *map, const struct stage_opts *opts);

/**
 * stage_prep_catch_up() - Prepare a stage_catch_up(), which holds back the ring's later requests.
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_prep_catch_up(struct stage_sqe *sqe, struct stage_map *map);

/**
 * enum stage_late - Whose error a call has returned.
 * @STAGE_NOT_LATE: Its own.
 * @STAGE_LATE_PUT: That of an earlier posted put.
 * @STAGE_LATE_APPEND: That of an earlier posted append, which never got a key.
 */
enum stage_late {
	STAGE_NOT_LATE = 0,
	STAGE_LATE_PUT = 1,
	STAGE_LATE_APPEND = 2,
};

/**
 * stage_late_error() - Say whether stage_last_error() is about an earlier posted put.
 * @keyp: Receives that put's key with STAGE_LATE_PUT, or that of a batch's first row that was not
 *	stored. May be NULL.
 *
 * If the server is gone, it is about the oldest of the puts that were never answered.
 *
 * Return: An enum stage_late.
 */
STAGE_API int stage_late_error(int64_t *keyp);

#ifdef __cplusplus
}
#endif

#endif
