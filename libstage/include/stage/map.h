/**
 * DOC: Maps
 *
 * A map is a bounded table from a key to a tuple of tensors. These are the blocking calls on it,
 * which any thread may make.
 */
#ifndef STAGE_MAP_H
#define STAGE_MAP_H

#include <stage/tensor.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * DOC: Common errors
 *
 * A call that fails changes nothing. Besides the errors that it lists, each can give -EINVAL for
 * bad arguments, -EIDRM if the map was removed, -ECONNRESET if the server is gone, -EBADF in a
 * forked child, and -ENOMEM or -EMFILE.
 *
 * One that waits can give -EAGAIN under STAGE_NOWAIT, -ETIMEDOUT at its deadline, and -EINTR when
 * the thread handles a signal or is stopped and continued. On a GPU map, a copy that fails gives
 * -EIO, and a read gives -ENODEV if this process cannot use the card.
 *
 * If the server is silent, any call gives -ETIMEDOUT once the grace after its deadline has passed,
 * or the peer timeout if it does not wait, and a signal ends it too. One that changes something,
 * and that the server may have begun, gives -EINPROGRESS instead: it takes effect whole or not at
 * all.
 *
 * A put or a read of a key below the map's floor gives -ERANGE, and a put past its container's
 * quota -EDQUOT.
 */

/**
 * struct stage_map - A context's handle on a map, from stage_map_open().
 */
struct stage_map;

/**
 * struct stage_field - One position in a map's tuples.
 * @name: May be NULL.
 * @shape: What its tensors must match, with STAGE_ANY_DIM as a wildcard; NULL allows any shape.
 * @ndim: Length of @shape.
 * @dtype: An enum stage_dtype.
 * @resv: Zero.
 */
struct stage_field {
	const char *name;
	const int64_t *shape;
	uint32_t ndim;
	uint32_t dtype;
	uint64_t resv;
};

/**
 * struct stage_map_desc - What a map holds, and its bounds.
 * @size: sizeof(struct stage_map_desc).
 * @fields: The fields of each tuple.
 * @nr_fields: From 1 to STAGE_MAX_FIELDS.
 * @flags: STAGE_MAP_ORDERED or STAGE_MAP_SOFT_PLACEMENT.
 * @capacity: Most complete keys; 0 is no bound.
 * @memory_limit: Most payload bytes; 0 is no bound.
 * @writers: How many calls of stage_finish() end the stream; 1 by default.
 * @resv: Zero.
 * @device: Where the tensors live, as for stage_device_spec_parse(); the CPU by default. A live
 *	map's is the full name of the device where it landed.
 * @ttl: Nanoseconds after its first field at which a key is dropped; 0 is never. A lease holds
 *	that off until it ends.
 * @join_timeout: Nanoseconds after its first field at which an incomplete key counts as complete;
 *	0 is never. The end of the stream then does the same.
 * @lease_timeout: Nanoseconds after which a lease is void and its key offered again; 0 is never.
 * @max_deliveries: A key is set aside once this many of its leases have ended without an ack; 0 is
 *	never.
 * @overflow: An enum stage_overflow.
 * @groups: The groups of readers, in any order. May be NULL.
 * @nr_groups: Up to STAGE_MAX_GROUPS.
 */
struct stage_map_desc {
	size_t size;
	const struct stage_field *fields;
	uint32_t nr_fields;
	uint32_t flags;
	uint64_t capacity;
	uint64_t memory_limit;
	uint32_t writers;
	uint32_t resv;
	const char *device;
	uint64_t ttl;
	uint64_t join_timeout;
	uint64_t lease_timeout;
	uint32_t max_deliveries;
	uint32_t overflow;
	const struct stage_group *groups;
	uint64_t nr_groups;
};

/**
 * enum stage_option_kind - What the value of a map's option means.
 * @STAGE_OPTION_FLAG: 0 or 1.
 * @STAGE_OPTION_COUNT: A number.
 * @STAGE_OPTION_SIZE: Bytes.
 * @STAGE_OPTION_TIME: Nanoseconds.
 * @STAGE_OPTION_CHOICE: An index into the option's choices.
 * @STAGE_OPTION_GROUPS: How many groups there are. Only the description's members can set them.
 */
enum stage_option_kind {
	STAGE_OPTION_FLAG = 1,
	STAGE_OPTION_COUNT = 2,
	STAGE_OPTION_SIZE = 3,
	STAGE_OPTION_TIME = 4,
	STAGE_OPTION_CHOICE = 5,
	STAGE_OPTION_GROUPS = 6,
};

/**
 * struct stage_map_option - An option in struct stage_map_desc, for tools and bindings to offer.
 * @name: Such as "memory_limit".
 * @help: A few words, with the default in parentheses.
 * @kind: An enum stage_option_kind. Skip an option of a kind that you do not know.
 * @choices: For STAGE_OPTION_CHOICE, the name of each value, and then NULL.
 */
struct stage_map_option {
	const char *name;
	const char *help;
	uint32_t kind;
	const char *const *choices;
};

/**
 * stage_map_option_at() - List the options of a map.
 * @index: Counts from 0.
 *
 * Return: The option, which is static, or NULL past the last.
 */
STAGE_API const struct stage_map_option *stage_map_option_at(unsigned int index);

/**
 * stage_map_option_get() - Read an option from a description.
 * @desc: The description.
 * @index: As for stage_map_option_at().
 *
 * Return: The value, or 0 if @desc has no such option.
 */
STAGE_API uint64_t stage_map_option_get(const struct stage_map_desc *desc, unsigned int index);

/**
 * stage_map_option_set() - Write an option to a description.
 * @desc: The description, with its size set.
 * @index: As for stage_map_option_at().
 * @value: 0 asks for the default.
 *
 * Return: 0, or -EINVAL if @value is out of range, or is not 0 and @desc has no such option.
 */
STAGE_API int stage_map_option_set(struct stage_map_desc *desc, unsigned int index, uint64_t value);

/**
 * stage_map_open() - Find a map, or create it, in one step.
 * @ctx: The context.
 * @name: "name" or "container/name".
 * @desc: What to create, and what a live map must equal. NULL only finds.
 * @opts: STAGE_WAIT waits for the map to appear. With STAGE_WATCHED, if this process ends without
 *	closing the handle, each other handle gets -EOWNERDEAD once. May be NULL.
 * @mapp: Receives the handle.
 *
 * Return: 0, -ENOENT if there is no such map to find, -EINVAL if @desc differs from the live map's
 * or its options conflict, -E2BIG past a limit such as STAGE_MAX_NAME, -ENODEV if no device
 * matches, -EOPNOTSUPP if the map has an option that the server or this library is too old to know,
 * or a common error.
 */
STAGE_API int stage_map_open(struct stage_ctx *ctx, const char *name,
			     const struct stage_map_desc *desc, const struct stage_opts *opts,
			     struct stage_map **mapp);

/**
 * stage_map_close() - Close a handle, and cancel the requests parked through it. The map stays.
 * @map: May be NULL. No other thread may be in a call on it.
 */
STAGE_API void stage_map_close(struct stage_map *map);

/**
 * stage_map_abandon() - Close a handle whose writer has failed.
 * @map: As for stage_map_close().
 *
 * If it was opened with STAGE_WATCHED, each other handle gets -EOWNERDEAD once, as if this process
 * had died. Otherwise, or on a server without STAGE_FEAT_ABANDON, this is stage_map_close().
 */
STAGE_API void stage_map_abandon(struct stage_map *map);

/**
 * stage_map_describe() - Get the live map's description.
 * @map: The handle.
 *
 * Return: The description, with its defaults filled in, which lasts as long as the handle.
 */
STAGE_API const struct stage_map_desc *stage_map_describe(const struct stage_map *map);

/**
 * stage_map_field() - Find a field by its name.
 * @map: The handle.
 * @name: The field's name.
 *
 * Return: Its index, or -EINVAL if no field has that name.
 */
STAGE_API int stage_map_field(const struct stage_map *map, const char *name);

/**
 * stage_map_remove() - Remove a map. Its parked requests and its handles get -EIDRM.
 * @ctx: The context.
 * @name: The map's name.
 *
 * Return: 0, -ENOENT if there is no such map, -E2BIG for a name that is too long, or a common
 * error.
 */
STAGE_API int stage_map_remove(struct stage_ctx *ctx, const char *name);

/**
 * stage_container_remove() - Remove every map of a container.
 * @ctx: The context.
 * @name: The container's name.
 *
 * Return: How many maps went, -ENOENT if it had none, -E2BIG for a name that is too long, or a
 * common error.
 */
STAGE_API int stage_container_remove(struct stage_ctx *ctx, const char *name);

/**
 * stage_put() - Give some or all fields of a key, waiting for room.
 * @map: The handle.
 * @key: Any value.
 * @tensors: One for each chosen field. Those in a buffer of this context are not copied.
 * @nr: How many.
 * @opts: The fields, a deadline, STAGE_NOWAIT, or STAGE_WAIT to wait for pool memory too.
 *	May be NULL.
 *
 * On a GPU map it returns when the copy has ended, whatever its flags and deadline.
 *
 * Return: 0, -EEXIST if the key is complete or has one of the fields, -E2BIG if the key would be
 * larger than the map's memory limit, -EPIPE if the map is finished, -ECONNABORTED if it was
 * aborted, or a common error.
 */
STAGE_API int stage_put(struct stage_map *map, int64_t key, const struct stage_tensor *tensors,
			unsigned int nr, const struct stage_opts *opts);

/**
 * stage_append() - Put under the next unused key, counting from 0. Appends keep their order.
 * @map: The handle.
 * @tensors: As for stage_put().
 * @nr: How many.
 * @opts: As for stage_put().
 * @keyp: Receives the key. May be NULL.
 *
 * Return: As stage_put().
 */
STAGE_API int stage_append(struct stage_map *map, const struct stage_tensor *tensors,
			   unsigned int nr, const struct stage_opts *opts, int64_t *keyp);

/**
 * stage_buf_alloc_for() - Allocate pool memory for a put in a certain map.
 * @map: The handle.
 * @size: As for stage_buf_alloc().
 * @opts: As for stage_buf_alloc().
 * @bufp: As for stage_buf_alloc().
 *
 * The readers of a map that has ended may never free any memory, so a wait for it ends too. That
 * needs a server that shares its pool with this process, and is newer than 0.1.0.
 *
 * Return: As stage_buf_alloc(), or instead of waiting -ECONNABORTED, -EIDRM or -EPIPE as the put.
 */
STAGE_API int stage_buf_alloc_for(struct stage_map *map, size_t size, const struct stage_opts *opts,
				  struct stage_buf **bufp);

/**
 * stage_get() - Wait for a key to be complete, and read fields of it, which stay in the map.
 * @map: The handle.
 * @key: The key.
 * @opts: The fields, a deadline, a bound on the bytes, STAGE_NOWAIT or STAGE_TO_HOST. May be NULL.
 * @tuplep: Receives the tuple, for stage_tuple_release().
 *
 * Return: 0, -ENODATA if a field was already popped, -EPIPE if the map is finished and the key
 * cannot come, -ECONNABORTED if it was aborted, -EOWNERDEAD if a watched writer died, -E2BIG if the
 * payload is past the bound in @opts, or a common error.
 */
STAGE_API int stage_get(struct stage_map *map, int64_t key, const struct stage_opts *opts,
			struct stage_tuple **tuplep);

/**
 * stage_pop() - Wait for a key to be complete, and take fields of it. The last frees its slot.
 * @map: The handle.
 * @key: The key.
 * @opts: As for stage_get(), or STAGE_NO_ASK alone.
 * @tuplep: As for stage_get().
 *
 * With STAGE_NO_ASK it takes only a small tuple that is ready in this process's own server, and in
 * any other case gives -EAGAIN. That is for a caller that makes its other reads on a ring.
 *
 * Return: As stage_get().
 */
STAGE_API int stage_pop(struct stage_map *map, int64_t key, const struct stage_opts *opts,
			struct stage_tuple **tuplep);

/**
 * stage_popitem() - Pop the next key that holds the chosen fields.
 * @map: The handle. The next key is the smallest if the map is ordered, otherwise the oldest.
 * @opts: As for stage_pop().
 * @tuplep: As for stage_get().
 *
 * Return: As stage_get(), but never -ENODATA.
 */
STAGE_API int stage_popitem(struct stage_map *map, const struct stage_opts *opts,
			    struct stage_tuple **tuplep);

/**
 * stage_lease() - Borrow all that remains of a key, which other readers then wait for.
 * @map: The handle.
 * @key: The key.
 * @opts: A deadline, STAGE_NOWAIT, STAGE_TO_HOST, or STAGE_AS_POP and the fields. May be NULL.
 * @tuplep: Receives the tuple, with its token. Releasing the tuple does not end the lease.
 *
 * If the context closes or its process dies before stage_ack(), the key is offered again.
 *
 * STAGE_AS_POP makes it a pop that can be undone, for a reader that may be cancelled. It chooses
 * the key and the fields as a pop does, stage_ack() removes only those fields, and from then on the
 * caller may write to the tensors that are not marked STAGE_TENSOR_SHARED.
 *
 * Return: As stage_pop().
 */
STAGE_API int stage_lease(struct stage_map *map, int64_t key, const struct stage_opts *opts,
			  struct stage_tuple **tuplep);

/**
 * stage_leaseitem() - Lease the next key, chosen as by stage_popitem().
 * @map: The handle.
 * @opts: As for stage_lease().
 * @tuplep: As for stage_lease().
 *
 * Return: As stage_lease().
 */
STAGE_API int stage_leaseitem(struct stage_map *map, const struct stage_opts *opts,
			      struct stage_tuple **tuplep);

/**
 * stage_ack() - End a lease and remove its key.
 * @map: The handle.
 * @token: From the leased tuple.
 *
 * Return: 0, -ESTALE if the lease has ended or the map was cleared or removed, or a common error.
 */
STAGE_API int stage_ack(struct stage_map *map, uint64_t token);

/**
 * stage_nack() - End a lease and offer its key again, in its old position.
 * @map: The handle.
 * @token: From the leased tuple.
 *
 * Return: As stage_ack().
 */
STAGE_API int stage_nack(struct stage_map *map, uint64_t token);

/**
 * stage_return() - Undo a pop or a lease whose tuple has not been used.
 * @map: The handle that it was read through.
 * @tuple: The result of that read, which the caller still releases.
 *
 * A popped tuple goes back to its old position, even in a full or finished map. A lease ends, and
 * is not counted as a delivery. This waits for the grace at most, and the request then stays
 * queued. A second call does nothing, and neither does one after the map was cleared or reset.
 *
 * Return: 0 once the request is queued, -EINVAL for the result of a get, -ETIMEDOUT if the server
 * is silent and no ring had room, so that nothing was done, or a common error.
 */
STAGE_API int stage_return(struct stage_map *map, const struct stage_tuple *tuple);

/**
 * stage_size() - Count the complete keys, with those partly popped or leased.
 * @map: The handle.
 *
 * Return: The count, or a common error.
 */
STAGE_API int64_t stage_size(struct stage_map *map);

/**
 * stage_incomplete_size() - Count the keys that still lack a field.
 * @map: The handle.
 *
 * Return: The count, or a common error.
 */
STAGE_API int64_t stage_incomplete_size(struct stage_map *map);

/**
 * stage_contains() - Say whether a key is among those that stage_size() counts.
 * @map: The handle.
 * @key: The key.
 *
 * This is no read: it takes nothing, and demands no put.
 *
 * Return: 1 or 0, -EOPNOTSUPP on a server without STAGE_FEAT_CONTAINS, or a common error.
 */
STAGE_API int stage_contains(struct stage_map *map, int64_t key);

/**
 * stage_clear() - Drop all keys. Parked puts go ahead, and readers keep waiting.
 * @map: The handle.
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_clear(struct stage_map *map);

/**
 * stage_finish() - Say that one writer is done. The last of the map's writers ends the stream.
 * @map: The handle.
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_finish(struct stage_map *map);

/**
 * stage_abort() - Fail every parked and later put and read with -ECONNABORTED.
 * @map: The handle.
 * @message: Becomes their error message, cut to STAGE_MAX_MESSAGE. The first abort's stays.
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_abort(struct stage_map *map, const char *message);

/**
 * stage_reset() - Clear a map and undo finish and abort, for the next epoch.
 * @map: The handle.
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_reset(struct stage_map *map);

/**
 * stage_map_control() - Make a request that acts on a whole map, by its opcode.
 * @map: The handle.
 * @opcode: One that needs nothing but the map, such as STAGE_OP_CLEAR.
 *
 * Return: 0, -EINVAL for any other opcode or one that the server lacks, or a common error.
 */
STAGE_API int stage_map_control(struct stage_map *map, enum stage_op opcode);

/**
 * stage_shard_of() - Choose the shard of a key, for a map that is spread over several servers.
 * @key: Any key.
 * @nr_shards: How many shards there are, at least 1.
 *
 * The choice is the same on every host, in every release and in Python's libstage.Sharded. Keys
 * spread evenly whatever their stride.
 *
 * Return: A number from 0 to @nr_shards - 1, or -EINVAL for a bad @nr_shards.
 */
STAGE_API int stage_shard_of(int64_t key, int nr_shards);

#ifdef __cplusplus
}
#endif

#endif
