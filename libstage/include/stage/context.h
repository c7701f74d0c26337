/**
 * DOC: Contexts
 *
 * A context is a process's connection to a server, which it may host itself.
 */
#ifndef STAGE_CONTEXT_H
#define STAGE_CONTEXT_H

#include <stage/threads.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * struct stage_ctx - A connection to a server, from stage_open().
 *
 * Any thread may use a context. A forked child may not: there its calls fail with -EBADF, and those
 * that close do nothing. The child opens stage_endpoint() anew. It keeps the tuples and buffers
 * that it inherited until it releases them. Do not pthread_cancel() a thread that is in a call:
 * give the call a deadline, or send a signal.
 */
struct stage_ctx;

/**
 * define STAGE_OPEN_LISTEN - The flags of struct stage_open_opts.
 * @STAGE_OPEN_LISTEN: Host the server in this process.
 * @STAGE_OPEN_WAIT: Wait for the server to appear.
 * @STAGE_OPEN_NO_SPIN: Always sleep at once: less CPU, more latency.
 * @STAGE_OPEN_RESTART: Carry on waiting after a signal, and never give -EINTR.
 * @STAGE_OPEN_RECONNECT: After a restart of the server or a cut link, connect again and reopen the
 *	handles. Waits carry on until their deadlines. Tensors are then copied between the server
 *	and a pool of this context's own, as they are from another host. A host ignores this.
 */
#define STAGE_OPEN_LISTEN    (1U << 0)
#define STAGE_OPEN_WAIT	     (1U << 1)
#define STAGE_OPEN_NO_SPIN   (1U << 2)
#define STAGE_OPEN_RESTART   (1U << 3)
#define STAGE_OPEN_RECONNECT (1U << 4)

/**
 * struct stage_quota - A bound on what the maps of one container may hold of a server's pool.
 * @container: Its name, without a slash.
 * @limit: Bytes, as the pool counts them: whole buffers, and the server's records.
 *
 * A put that would pass it fails at once with -EDQUOT. Fields that come with an ack may pass it,
 * and so may a pop that is undone.
 */
struct stage_quota {
	const char *container;
	uint64_t limit;
};

/**
 * typedef stage_snapshot_fn - Receive the progress of a save or a restore.
 * @status: Valid during the call.
 * @arg: As given with the function.
 *
 * A failed try to save a server's state is reported with @status's res and message, and without
 * STAGE_SNAPSHOT_ENDED. Another try follows after a pause, unless the function gives the maps up.
 *
 * Return: 0 to carry on. Anything else ends stage_save() or stage_restore() with -EINTR, and gives
 * up a server's state after a failed try. The work on a state cannot be ended otherwise.
 */
typedef int stage_snapshot_fn(const struct stage_snapshot_status *status, void *arg);

/**
 * struct stage_open_opts - How to open a context.
 * @size: sizeof(struct stage_open_opts).
 * @flags: STAGE_OPEN_LISTEN and the others.
 * @mode: Permissions of a hosted socket file; 0600 by default.
 * @deadline: When to stop waiting for the server to appear or to answer.
 * @pool_limit: Most bytes that a hosted server may have in use; by default half of the machine's
 *	memory or of the cgroup's limit. A client that is on another host or that
 *	reconnects has a pool too, and this bounds it.
 * @job: A hosted server's job, in the names of its devices; "localhost" by default.
 * @replica: Its replica.
 * @task: Its task.
 * @visible_devices: The CUDA ordinals of a hosted server's GPU:0, GPU:1 and so on, such as "2,0".
 *	They are checked at once, which initialises CUDA. NULL is every card, and "" is none.
 * @listen: Where a hosted server also serves other hosts: "tls://ADDRESS:PORT" or
 *	"ucx://ADDRESS:PORT", up to four of those with commas between them, a task of the cluster,
 *	or "self" for the one that the cluster's description names. Port 0 picks a free one.
 * @secret_file: Holds the secret that both hosts must know, of 16 to 4096 bytes. By default it is
 *	the file that STAGE_SECRET_FILE names.
 * @cluster_file: Describes the cluster, in the format of TF_CONFIG. By default that is the file
 *	that STAGE_CLUSTER_FILE names, or else TF_CONFIG itself. It gives a server that is
 *	hosted under a name, or that listens, its job and task, unless these options do.
 * @peer_timeout: After how many nanoseconds of silence another host is dead, and a call that does
 *	not wait gives up on another process. From 100 ms to a day; by default it is
 *	STAGE_PEER_TIMEOUT, or 10 seconds.
 * @grace: For how many nanoseconds past its deadline a call waits for the server's answer, and a
 *	close waits in all; 250 ms by default.
 * @quotas: Those of a hosted server. May be NULL.
 * @nr_quotas: Up to 255.
 * @state: A folder for a hosted server's maps, which is created if need be. stage_close() saves
 *	them there, and the next open restores them and removes the file. The open fails with -EBUSY
 *	while another server has the folder, or as stage_restore() does.
 * @state_progress: May be NULL. It is called on any thread with the progress of that restore or
 *	save, and with the save's result. It must not call the library. With it, a save that fails
 *	is tried again, and stage_close() waits for that. Without it, such a save loses the maps.
 * @state_progress_arg: Passed to it.
 */
struct stage_open_opts {
	size_t size;
	uint32_t flags;
	uint32_t mode;
	uint64_t deadline;
	uint64_t pool_limit;
	const char *job;
	int32_t replica;
	int32_t task;
	const char *visible_devices;
	const char *listen;
	const char *secret_file;
	const char *cluster_file;
	uint64_t peer_timeout;
	uint64_t grace;
	const struct stage_quota *quotas;
	uint64_t nr_quotas;
	const char *state;
	stage_snapshot_fn *state_progress;
	void *state_progress_arg;
};

/**
 * stage_open() - Host a server or connect to one.
 * @endpoint: NULL hosts a server under a generated name. A name such as "train" is private to
 *	this user and leaves no file. "tls://HOST:PORT" and "ucx://HOST:PORT" are on another host,
 *	and so is a task of the cluster such as "/job:worker/task:1". Anything else with a slash is
 *	the path of a socket file, or of a server's character device.
 * @opts: May be NULL.
 * @ctxp: Receives the context.
 *
 * Return: 0, -EINVAL for a bad endpoint or option, -E2BIG for one past its limit, -EADDRINUSE if
 * another server has the endpoint, -ECONNREFUSED if none has, -ECONNRESET if it ends meanwhile,
 * -EACCES without permission or the right secret, -EPROTO for another protocol version,
 * -EPROTONOSUPPORT without the network module or the carrier, -EIO if that cannot start,
 * -ENODEV for an absent card, -ETIMEDOUT at the deadline, -EINTR after a signal, or the system's
 * error for a file, memory or descriptors.
 */
STAGE_API int stage_open(const char *endpoint, const struct stage_open_opts *opts,
			 struct stage_ctx **ctxp);

/**
 * stage_close() - Close a context, with the rings and map handles that it still has.
 * @ctx: May be NULL. No other thread may be using it.
 *
 * A hosted server ends, and its maps with it. If popped tuples still wait for room in another
 * process's ring, it first lingers until they are through, or none has moved for five seconds.
 * For another process's server it waits no longer than the grace. If tuples are then still on their
 * way back to it, the context's thread carries on with those: see stage_prepare_exit().
 *
 * Tuples and buffers stay valid until released, at the same addresses. Their bytes may be copied
 * here, so no device may be reading or writing them.
 */
STAGE_API void stage_close(struct stage_ctx *ctx);

/**
 * stage_prepare_exit() - Wait as exit() does, so that the process's end loses nothing.
 *
 * It flushes all posted puts, and later puts wait for their answers. Then it waits for the tuples
 * that are going back from contexts that are on another host or that reconnect, closed ones
 * included, since those hold the only copies. A silent server gets the peer timeout. A signal's
 * handler does not end the wait.
 *
 * Call it before _exit() or an exec, or to learn the result.
 *
 * Return: 0, or -ETIMEDOUT if a tuple is still on its way, or a closed context has given up on one.
 */
STAGE_API int stage_prepare_exit(void);

/**
 * stage_endpoint() - Tell where other processes can reach this context's server.
 * @ctx: The context, which may be an inherited one.
 *
 * Return: An endpoint for stage_open(), which lasts as long as @ctx.
 */
STAGE_API const char *stage_endpoint(const struct stage_ctx *ctx);

/**
 * stage_listening() - Tell where other hosts can reach the server that this context hosts.
 * @ctx: The context, which may be an inherited one.
 *
 * Return: Its address, such as "tls://0.0.0.0:7000", with the port that was picked. Several have
 * commas between them. The text lasts as long as @ctx. NULL if it does not listen.
 */
STAGE_API const char *stage_listening(const struct stage_ctx *ctx);

/**
 * stage_adopt() - Serve a client that reached this process by another way than the endpoint.
 * @ctx: A context that hosts its server.
 * @sock: A connected SOCK_SEQPACKET Unix socket, whose peer the caller vouches for. The server
 *	takes a duplicate, so the caller closes its own, without shutdown().
 *
 * Return: 0, -EINVAL if @ctx hosts no server, -EBADF if @sock is not open, -EMFILE or -ENOMEM.
 */
STAGE_API int stage_adopt(struct stage_ctx *ctx, int sock);

/**
 * stage_open_proxy() - Open a context in which to make another party's requests.
 * @host: A context that hosts its server. Once that is closed, the proxy gives -ECONNRESET.
 * @ctxp: Receives a context on that server, with its own handles, leases and buffers. It never
 *	spins. See stage_prep_raw().
 *
 * Return: 0, -EINVAL if @host hosts no server, -EMFILE or -ENOMEM.
 */
STAGE_API int stage_open_proxy(struct stage_ctx *host, struct stage_ctx **ctxp);

/**
 * stage_features() - Tell what the server can do.
 * @ctx: The context.
 *
 * Return: STAGE_FEAT_LEASES and the other STAGE_FEAT_* bits.
 */
STAGE_API uint32_t stage_features(const struct stage_ctx *ctx);

/**
 * stage_threads() - Get the thread pool on which this context makes its large copies.
 * @ctx: The context.
 *
 * Return: The pool, for stage_parallel_for(), which lasts until @ctx is closed.
 */
STAGE_API struct stage_thread_pool *stage_threads(const struct stage_ctx *ctx);

/**
 * define STAGE_NOWAIT - The flags of struct stage_opts.
 * @STAGE_NOWAIT: A put or a read gives -EAGAIN instead of waiting.
 * @STAGE_WAIT: stage_map_open() waits for the map to appear. stage_buf_alloc() and a blocking
 *	put wait for pool memory.
 * @STAGE_WATCHED: stage_map_open() opens the map as a watched writer.
 * @STAGE_TO_HOST: A read copies a GPU map's tensors to the host.
 * @STAGE_AS_POP: Makes a pop that can be undone. See stage_lease() and stage_pop_many().
 * @STAGE_IMPORT_FIRST: A read on a ring takes nothing until this process has mapped the device
 *	memory that it lies in. See stage_cqe_take(). Blocking reads always do this.
 * @STAGE_NO_ASK: stage_buf_alloc() and the prep of a put give -EAGAIN instead of asking another
 *	process for a buffer. See stage_prep_buf_alloc().
 *
 * A call refuses a flag that does not apply to it with -EINVAL.
 */
#define STAGE_NOWAIT	   STAGE_SQE_NOWAIT
#define STAGE_WAIT	   STAGE_SQE_WAIT
#define STAGE_WATCHED	   STAGE_SQE_WATCHED
#define STAGE_TO_HOST	   STAGE_SQE_TO_HOST
#define STAGE_AS_POP	   STAGE_SQE_AS_POP
#define STAGE_IMPORT_FIRST STAGE_SQE_IMPORT_FIRST
#define STAGE_NO_ASK	   (1U << 16)

/**
 * struct stage_opts - Options of one request.
 * @size: sizeof(struct stage_opts).
 * @flags: Those that the call names, such as STAGE_NOWAIT.
 * @nr_fields: Length of @fields, at least 1 if that is given.
 * @fields: Strictly increasing indices of the fields to put or read, or NULL for all.
 * @deadline: When a request that still waits fails with -ETIMEDOUT.
 * @max_bytes: A read whose payload would be larger fails with -E2BIG; 0 is no bound.
 *
 * NULL in its place means all fields, no flags and no deadline.
 */
struct stage_opts {
	size_t size;
	uint32_t flags;
	uint32_t nr_fields;
	const int *fields;
	uint64_t deadline;
	uint64_t max_bytes;
};

/**
 * stage_grace() - Tell how long past a deadline this context waits for an answer.
 * @ctx: The context.
 *
 * Return: The nanoseconds that it was opened with, plus the round trip to another host.
 */
STAGE_API uint64_t stage_grace(const struct stage_ctx *ctx);

/**
 * stage_give_up_time() - Tell when a blocking call that began now would give up.
 * @ctx: The context.
 * @opts: The call's options. May be NULL.
 *
 * A program with its own ring calls stage_ring_give_up() at that time.
 *
 * Return: The deadline plus nine tenths of the grace, or the end of the peer timeout under
 * STAGE_NOWAIT, or 0 for never.
 */
STAGE_API uint64_t stage_give_up_time(const struct stage_ctx *ctx, const struct stage_opts *opts);

/**
 * define STAGE_CHECK_INTERVAL - The longest that a call sleeps between two interrupt checks.
 */
#define STAGE_CHECK_INTERVAL (100 * STAGE_MSEC)

/**
 * typedef stage_interrupt_fn - Say whether a blocking call is to stop waiting.
 * @arg: As given with the function.
 *
 * It runs on the waiting thread, with no check set. It may call the library, but must not close
 * what the waiting call uses.
 *
 * Return: 0 to carry on, and anything else to end the wait as a signal would.
 */
typedef int stage_interrupt_fn(void *arg);

/**
 * stage_set_interrupt_check() - Let a function decide what ends this thread's blocking calls.
 * @fn: Is called after each signal, and every STAGE_CHECK_INTERVAL, while a call sleeps. The
 *	request keeps its place meanwhile. With NULL, each signal ends a wait again.
 * @arg: Passed to it.
 *
 * A signal that comes just before a call sleeps, or that another thread takes, does not end the
 * sleep. A check that reads the handler's flag misses neither. It also lets one thread stop
 * another, and a language's runtime run its own handlers.
 *
 * It is not called in a context with STAGE_OPEN_RESTART, by the waits of a ring, or by a close, a
 * save or a restore.
 */
STAGE_API void stage_set_interrupt_check(stage_interrupt_fn *fn, void *arg);

/**
 * define STAGE_FIELDS - Choose fields in the initializer of a struct stage_opts.
 * @...: Their indices, as in STAGE_OPTS(stage_opts, STAGE_FIELDS(0, 2)). This is for C.
 */
#define STAGE_FIELDS(...)                       \
	.fields = (const int[]){ __VA_ARGS__ }, \
	.nr_fields = sizeof((const int[]){ __VA_ARGS__ }) / sizeof(int)

#ifdef __cplusplus
}
#endif

#endif
