/**
 * DOC: Rings
 *
 * A ring keeps many requests in flight from one thread. Get an SQE, prep it and set its user_data;
 * repeat; submit; then wait for or peek at CQEs and mark them seen. Requests start in the order of
 * submission and complete in any order. A CQE's res is what the blocking call of the same name
 * would return, or -ECANCELED.
 */
#ifndef STAGE_RING_H
#define STAGE_RING_H

#include <stage/map.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * DOC: Common errors
 *
 * A prep that fails queues nothing. It gives -EBUSY if the SQE is NULL, and -EINVAL if the SQE was
 * already prepared, the map is another context's or the options are bad. The request's own errors
 * come in its CQE.
 */

/**
 * struct stage_ring - A submission and a completion queue, used by one thread at a time.
 */
struct stage_ring;

/**
 * stage_ring_new() - Create a ring.
 * @ctx: The context.
 * @entries: How many requests may be in flight, from prep until their CQE is seen.
 * @ringp: Receives the ring.
 *
 * Return: 0, -EINVAL for no entries, -E2BIG past STAGE_MAX_ENTRIES or STAGE_MAX_RINGS, -ENOMEM,
 * -EMFILE, -EBADF in a forked child, -ETIMEDOUT after the peer timeout, or -ECONNRESET if the
 * server is gone.
 */
STAGE_API int stage_ring_new(struct stage_ctx *ctx, unsigned int entries,
			     struct stage_ring **ringp);

/**
 * stage_ring_new_opts() - Create a ring, waiting for the server until a deadline.
 * @ctx: The context.
 * @entries: As for stage_ring_new().
 * @opts: A deadline, which takes the place of the peer timeout. May be NULL.
 * @ringp: Receives the ring.
 *
 * Freeing such a ring loses no popped tuple: see stage_ring_free().
 *
 * Return: As stage_ring_new(), or -EINTR after a signal.
 */
STAGE_API int stage_ring_new_opts(struct stage_ctx *ctx, unsigned int entries,
				  const struct stage_opts *opts, struct stage_ring **ringp);

/**
 * stage_ring_free() - Cancel what is in flight and free a ring.
 * @ring: May be NULL.
 *
 * Requests that were never submitted do not run, and the rest are given up, as by
 * stage_ring_give_up(). It waits for the server no longer than the grace. A ring from
 * stage_ring_new() drops the pops that have completed and are unseen; one from
 * stage_ring_new_opts() puts those back too.
 */
STAGE_API void stage_ring_free(struct stage_ring *ring);

/**
 * stage_ring_get_sqe() - Begin the next request.
 * @ring: The ring.
 *
 * The SQE is good until the next one is asked for or the ring is submitted. It is queued only if
 * a prep of it succeeds. Any prep of a NULL one fails with -EBUSY. Set its user_data, before or
 * after the prep, and leave its other members alone.
 *
 * Return: A blank SQE, or NULL while the ring has all its requests in flight.
 */
STAGE_API struct stage_sqe *stage_ring_get_sqe(struct stage_ring *ring);

/**
 * stage_prep_put() - Prepare a stage_put().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @key: The key.
 * @tensors: Copied or referenced here, so the caller may reuse or release its own at once. For one
 *	in device memory, this waits for its stream.
 * @nr: How many.
 * @opts: The fields, a deadline, STAGE_NOWAIT or STAGE_NO_ASK. May be NULL.
 *
 * The CQE carries the key. A copy may have to ask the server for a buffer, which waits, and gives
 * -ETIMEDOUT or -EINTR, as a blocking call with these options does.
 *
 * Return: 0, -EINVAL for a bad tensor, -E2BIG for one that is too large, -ENOMEM if the pool has no
 * room for a copy, -EIO if a copy from a GPU fails, -ECONNRESET if the server is gone, or a common
 * error. After -ENOBUFS the ring's argument area is full: submit, wait for a completion if it is
 * still full, and prepare the request again.
 */
STAGE_API int stage_prep_put(struct stage_sqe *sqe, struct stage_map *map, int64_t key,
			     const struct stage_tensor *tensors, unsigned int nr,
			     const struct stage_opts *opts);

/**
 * stage_prep_append() - Prepare a stage_append().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @tensors: As for stage_prep_put().
 * @nr: How many.
 * @opts: As for stage_prep_put().
 *
 * The CQE carries the key that the map picked.
 *
 * Return: As stage_prep_put().
 */
STAGE_API int stage_prep_append(struct stage_sqe *sqe, struct stage_map *map,
				const struct stage_tensor *tensors, unsigned int nr,
				const struct stage_opts *opts);

/**
 * stage_prep_get() - Prepare a stage_get().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @key: The key.
 * @opts: As for stage_get(), and STAGE_IMPORT_FIRST.
 *
 * The CQE carries the key. Get the tensors with stage_cqe_take() or stage_cqe_view().
 *
 * Return: 0, -ENODEV if this process cannot use the map's card, or a common error.
 */
STAGE_API int stage_prep_get(struct stage_sqe *sqe, struct stage_map *map, int64_t key,
			     const struct stage_opts *opts);

/**
 * stage_prep_pop() - Prepare a stage_pop().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @key: The key.
 * @opts: As for stage_pop(), and STAGE_IMPORT_FIRST.
 *
 * The CQE carries the key. Get the tensors with stage_cqe_take() or stage_cqe_view().
 *
 * Return: 0, -ENODEV if this process cannot use the map's card, or a common error.
 */
STAGE_API int stage_prep_pop(struct stage_sqe *sqe, struct stage_map *map, int64_t key,
			     const struct stage_opts *opts);

/**
 * stage_prep_popitem() - Prepare a stage_popitem().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @opts: As for stage_popitem(), and STAGE_IMPORT_FIRST.
 *
 * The CQE carries the key. Get the tensors with stage_cqe_take() or stage_cqe_view().
 *
 * Return: 0, -ENODEV if this process cannot use the map's card, or a common error.
 */
STAGE_API int stage_prep_popitem(struct stage_sqe *sqe, struct stage_map *map,
				 const struct stage_opts *opts);

/**
 * stage_prep_lease() - Prepare a stage_lease().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @key: The key.
 * @opts: As for stage_lease(), and STAGE_IMPORT_FIRST.
 *
 * The CQE carries the key. Get the tuple and its token with stage_cqe_take().
 *
 * Return: 0, -ENODEV if this process cannot use the map's card, or a common error.
 */
STAGE_API int stage_prep_lease(struct stage_sqe *sqe, struct stage_map *map, int64_t key,
			       const struct stage_opts *opts);

/**
 * stage_prep_leaseitem() - Prepare a stage_leaseitem().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @opts: As for stage_leaseitem(), and STAGE_IMPORT_FIRST.
 *
 * The CQE carries the key. Get the tuple and its token with stage_cqe_take().
 *
 * Return: 0, -ENODEV if this process cannot use the map's card, or a common error.
 */
STAGE_API int stage_prep_leaseitem(struct stage_sqe *sqe, struct stage_map *map,
				   const struct stage_opts *opts);

/**
 * stage_prep_ack() - Prepare a stage_ack().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @token: From the leased tuple.
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_prep_ack(struct stage_sqe *sqe, struct stage_map *map, uint64_t token);

/**
 * stage_prep_nack() - Prepare a stage_nack().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @token: From the leased tuple.
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_prep_nack(struct stage_sqe *sqe, struct stage_map *map, uint64_t token);

/**
 * stage_prep_return() - Prepare a stage_return().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @tuple: As for stage_return(). The caller may release it at once.
 *
 * Return: 0, -ENOMEM, -ENOBUFS as stage_prep_put(), or a common error.
 */
STAGE_API int stage_prep_return(struct stage_sqe *sqe, struct stage_map *map,
				const struct stage_tuple *tuple);

/**
 * stage_prep_buf_alloc() - Prepare a stage_buf_alloc() that does not wait for memory.
 * @sqe: From stage_ring_get_sqe().
 * @size: Bytes.
 *
 * This is for an event loop, after -EAGAIN under STAGE_NO_ASK. Take the buffer with
 * stage_cqe_take_buf(), or it stays allocated until the context closes.
 *
 * Return: 0, -EOPNOTSUPP if the server lacks STAGE_FEAT_GIVE_UP, or a common error.
 */
STAGE_API int stage_prep_buf_alloc(struct stage_sqe *sqe, size_t size);

/**
 * stage_prep_clear() - Prepare a stage_clear().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_prep_clear(struct stage_sqe *sqe, struct stage_map *map);

/**
 * stage_prep_finish() - Prepare a stage_finish().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_prep_finish(struct stage_sqe *sqe, struct stage_map *map);

/**
 * stage_prep_reset() - Prepare a stage_reset().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_prep_reset(struct stage_sqe *sqe, struct stage_map *map);

/**
 * stage_prep_map_control() - Prepare a stage_map_control().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @opcode: As for stage_map_control().
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_prep_map_control(struct stage_sqe *sqe, struct stage_map *map,
				     enum stage_op opcode);

/**
 * stage_prep_map_open() - Prepare a stage_map_open(), so as to wait for a map without a thread.
 * @sqe: From stage_ring_get_sqe().
 * @name: As for stage_map_open().
 * @desc: As for stage_map_open().
 * @opts: As for stage_map_open().
 *
 * Take the handle with stage_cqe_take_map(), or it stays open until the context closes. Outside
 * the server's process, a device given as cuda:N is looked up here, which initialises CUDA.
 *
 * Return: 0, -EINVAL for a bad description, -E2BIG for one past a limit, -ENODEV for an absent
 * card, -ENOBUFS as stage_prep_put(), or a common error.
 */
STAGE_API int stage_prep_map_open(struct stage_sqe *sqe, const char *name,
				  const struct stage_map_desc *desc, const struct stage_opts *opts);

/**
 * stage_prep_nop() - Prepare a request that does nothing.
 * @sqe: From stage_ring_get_sqe().
 *
 * Its completion shows that every earlier request of the ring has completed or is parked.
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_prep_nop(struct stage_sqe *sqe);

/**
 * stage_prep_raw() - Prepare a request that came in the format of <stage/uapi.h>, to pass it on.
 * @sqe: From stage_ring_get_sqe(). It keeps its user_data.
 * @raw: Any request but STAGE_OP_ALLOC, with an arg_off of 0. The server checks it.
 * @args: Its arg_len bytes of arguments, aligned to 8 bytes, and copied here. If @raw chooses
 *	fields they are tensor records, which name no buffer and carry payloads of any size.
 * @max_payload: The most bytes that the request may put or read; at least 1.
 *
 * A read is made with STAGE_TO_HOST, so that stage_cqe_copy_args() can copy its result. The request
 * may name any handle of the context, so give each party its own with stage_open_proxy(). Under
 * STAGE_SQE_WATCHED it is this process that is watched.
 *
 * Return: 0, -EINVAL for a bad record or reserved member, -E2BIG past @max_payload or the ring's
 * argument area, -ENOMEM or -ENOBUFS as stage_prep_put(), or a common error.
 */
STAGE_API int stage_prep_raw(struct stage_sqe *sqe, const struct stage_sqe *raw, const void *args,
			     uint64_t max_payload);

/**
 * stage_ring_cancel() - Queue a request that ends parked ones with -ECANCELED.
 * @ring: The ring, which may be full: it keeps room to cancel each request in flight.
 * @target: The user_data of the requests to end.
 * @user_data: For the cancel's own CQE, whose res is how many it ended, or -ENOENT if they had
 *	already completed.
 *
 * Return: 0, -EBUSY if as many cancels as the ring has entries are still unseen, or -EBADF in a
 * forked child.
 */
STAGE_API int stage_ring_cancel(struct stage_ring *ring, uint64_t target, uint64_t user_data);

/**
 * stage_ring_cancel_all() - Queue a request that ends all parked ones of this ring.
 * @ring: The ring.
 * @user_data: As for stage_ring_cancel().
 *
 * Return: 0, or an error of stage_ring_cancel().
 */
STAGE_API int stage_ring_cancel_all(struct stage_ring *ring, uint64_t user_data);

/**
 * stage_ring_give_up() - Give up a request without waiting for the server, and submit.
 * @ring: The ring, which may be full.
 * @target: The request's user_data, which no other in flight on this ring may have.
 * @user_data: As for stage_ring_cancel().
 *
 * A read, an open or an allocation takes nothing, even if it has completed, unless its result is
 * already taken or seen. The server puts a tuple back in its old position by itself, and does not
 * count a lease as a delivery. The request still gets its CQE, which is -ECANCELED if it has
 * changed nothing. The ring shows no new completion until the server has seen the give-up.
 *
 * If the server lacks STAGE_FEAT_GIVE_UP, a read can still succeed. Pass its tuple to
 * stage_prep_return().
 *
 * Return: 1 if the server had not begun the request and never will, 0 if it may have, or an error
 * of stage_ring_cancel() or stage_ring_submit().
 */
STAGE_API int stage_ring_give_up(struct stage_ring *ring, uint64_t target, uint64_t user_data);

/**
 * stage_ring_submit() - Hand the queued requests to the server. Never waits for them.
 * @ring: The ring.
 *
 * Return: How many there were, -ECONNRESET if the server is gone, or -EBADF in a forked child.
 */
STAGE_API int stage_ring_submit(struct stage_ring *ring);

/**
 * stage_ring_submit_and_wait() - Submit, then wait for completions.
 * @ring: The ring.
 * @nr: How many to wait for. Fewer will do if fewer are in flight, or no more fit in the ring.
 * @deadline: When to stop waiting. The requests stay in flight.
 *
 * Return: How many are ready, -ETIMEDOUT at @deadline, -EINTR after a signal, -EBADF in a forked
 * child, or -ECONNRESET once none is left and the server is gone. Requests that were in flight then
 * get no CQE.
 */
STAGE_API int stage_ring_submit_and_wait(struct stage_ring *ring, unsigned int nr,
					 uint64_t deadline);

/**
 * stage_ring_wait_cqe() - Get the oldest unseen completion; if there is none, submit and wait.
 * @ring: The ring.
 * @deadline: When to stop waiting.
 * @cqep: Receives the CQE, which is good until it is marked seen.
 *
 * Return: 0, -ENOENT if nothing is in flight, or an error of stage_ring_submit_and_wait().
 */
STAGE_API int stage_ring_wait_cqe(struct stage_ring *ring, uint64_t deadline,
				  const struct stage_cqe **cqep);

/**
 * stage_ring_peek_cqe() - Get the oldest unseen completion without waiting.
 * @ring: The ring.
 *
 * Return: The CQE, which is good until it is marked seen, or NULL.
 */
STAGE_API const struct stage_cqe *stage_ring_peek_cqe(struct stage_ring *ring);

/**
 * stage_ring_cqe_seen() - Be done with the oldest completion, and drop what was not taken of it.
 * @ring: The ring.
 *
 * Take a lease first. Without its token, it lasts until the context closes.
 */
STAGE_API void stage_ring_cqe_seen(struct stage_ring *ring);

/**
 * stage_ring_in_flight() - Count the requests that are prepared and whose CQE is not yet seen.
 * @ring: The ring.
 *
 * Return: The count.
 */
STAGE_API unsigned int stage_ring_in_flight(const struct stage_ring *ring);

/**
 * stage_cqe_take() - Take the result of a read, to keep after its CQE is seen.
 * @ring: The ring.
 * @cqe: Its oldest unseen completion.
 * @tuplep: Receives the tuple, for stage_tuple_release().
 *
 * The first read of each part of another process's GPU memory maps that part here. This can fail,
 * and a pop has by then left the map. With STAGE_IMPORT_FIRST such a read takes nothing and
 * completes with -EREMOTE instead. This call then maps the memory, and returns -EREMOTE to say that
 * the read can be prepared again.
 *
 * Return: 0, the request's own error with its message, -EINVAL if it was no read or is already
 * taken, or -ENOMEM or an error in mapping device memory, after which the result is still there.
 */
STAGE_API int stage_cqe_take(struct stage_ring *ring, const struct stage_cqe *cqe,
			     struct stage_tuple **tuplep);

/**
 * stage_cqe_take_map() - Take the result of an open.
 * @ring: The ring.
 * @cqe: Its oldest unseen completion.
 * @mapp: Receives the handle, for stage_map_close().
 *
 * Return: 0, the request's own error with its message, -EINVAL if it was no open or is already
 * taken, or -ENOMEM, after which the result is still there.
 */
STAGE_API int stage_cqe_take_map(struct stage_ring *ring, const struct stage_cqe *cqe,
				 struct stage_map **mapp);

/**
 * stage_cqe_take_buf() - Take the result of an allocation.
 * @ring: The ring.
 * @cqe: Its oldest unseen completion.
 * @bufp: Receives the buffer, for stage_buf_release().
 *
 * Return: 0, the request's own error with its message, -EINVAL if it was no allocation or is
 * already taken, or -ENOMEM, after which the result is still there.
 */
STAGE_API int stage_cqe_take_buf(struct stage_ring *ring, const struct stage_cqe *cqe,
				 struct stage_buf **bufp);

/**
 * stage_cqe_view() - Look at the result of a read in place, allocating nothing.
 * @ring: The ring.
 * @cqe: Its oldest unseen completion.
 * @tensors: Receives tensors that are good until @cqe is seen. They name no buffer, and small
 *	ones are aligned only to 16 bytes.
 * @nr: Room at @tensors.
 *
 * Return: How many there are, the request's own error with its message, or -EINVAL if it was no get
 * or pop, is already taken or has more than @nr.
 */
STAGE_API int stage_cqe_view(struct stage_ring *ring, const struct stage_cqe *cqe,
			     struct stage_tensor *tensors, unsigned int nr);

/**
 * stage_cqe_copy_args() - Copy a completion's arguments, in the form that stage_prep_raw() takes.
 * @ring: The ring.
 * @cqe: Its oldest unseen completion. If that failed, its arguments are the message.
 * @dst: Receives them if they fit, with every payload inline. It is aligned to 8 bytes.
 * @size: Room at @dst. With 0, this only measures.
 *
 * Return: Their size, -EINVAL if the result is already taken, or -ENODEV if it is in device memory.
 */
STAGE_API int64_t stage_cqe_copy_args(struct stage_ring *ring, const struct stage_cqe *cqe,
				      void *dst, size_t size);

/**
 * stage_cqe_result() - Get a request's result, and its message if it failed.
 * @ring: The ring.
 * @cqe: Its oldest unseen completion.
 *
 * Return: @cqe->res. If that is negative, stage_last_error() says why.
 */
STAGE_API int stage_cqe_result(struct stage_ring *ring, const struct stage_cqe *cqe);

/**
 * stage_ring_fd() - Get a descriptor to wait on in poll(), epoll or io_uring.
 * @ring: The ring, which owns the descriptor.
 *
 * After stage_ring_arm() returns 0, it becomes readable at the next completion or when the server
 * is gone. It may also be readable for no reason. Do not read from it.
 *
 * Return: The descriptor, -EMFILE or -ENOMEM.
 */
STAGE_API int stage_ring_fd(struct stage_ring *ring);

/**
 * stage_ring_arm() - Submit, and ask to be woken through stage_ring_fd(). Call before each sleep.
 * @ring: The ring.
 *
 * Return: 0 if the caller may sleep, how many completions are ready, or an error of
 * stage_ring_submit().
 */
STAGE_API int stage_ring_arm(struct stage_ring *ring);

#ifdef __cplusplus
}
#endif

#endif
