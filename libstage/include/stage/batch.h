/**
 * DOC: Batches
 *
 * Putting and reading many keys in one request. Each is here as a blocking call and as a prep, with
 * the common errors of those. A server without STAGE_FEAT_PIPELINES gives -EOPNOTSUPP.
 */
#ifndef STAGE_BATCH_H
#define STAGE_BATCH_H

#include <stage/ring.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * struct stage_column - One field of a batch, with a row for each key.
 * @values: The rows, stacked along a new first dimension or, with @offsets, joined along their own.
 * @offsets: For a ragged column, where each row begins in that dimension, and then where the last
 *	ends. Otherwise NULL.
 * @rows: In a put, a tensor for each key, in place of @values and @offsets. Otherwise NULL.
 */
struct stage_column {
	struct stage_tensor values;
	const int64_t *offsets;
	const struct stage_tensor *rows;
};

/**
 * struct stage_batch - The result of a read of several keys. Only the library makes these.
 * @keys: In the order that they were taken.
 * @nr_keys: How many; at least 1.
 * @nr_columns: After stage_pop_batch(), how many fields were read. Otherwise 0.
 * @columns: One for each of those, in the order of the fields. A column with no buffer lies in the
 *	batch's own memory.
 *
 * It stays valid until released, whatever happens to its map, context or server.
 */
struct stage_batch {
	const int64_t *keys;
	uint32_t nr_keys;
	uint32_t nr_columns;
	struct stage_column *columns;
};

/**
 * stage_put_batch() - Put a key for each row of some columns.
 * @map: The handle.
 * @keys: One for each row, or NULL to let the map pick them.
 * @nr_keys: How many rows each column has.
 * @columns: One for each chosen field. Each is copied once, unless it is in a buffer of this
 *	context. Strings that are not given as rows are copied twice.
 * @nr: How many.
 * @opts: As for stage_put().
 * @storedp: Receives how many keys were stored, also after an error. May be NULL.
 *
 * The rows enter in order, each as a put would, so a batch may be larger than the map. The first
 * that fails ends it, and those before it stay. Bad columns store nothing. On a ring, a batch waits
 * for the earlier ones that have the same handle and fields. Without @storedp, a handle that posts
 * its puts posts the batch too.
 *
 * Return: As stage_put(). After -EINPROGRESS, more than *@storedp keys may have been stored.
 */
STAGE_API int stage_put_batch(struct stage_map *map, const int64_t *keys, uint32_t nr_keys,
			      const struct stage_column *columns, unsigned int nr,
			      const struct stage_opts *opts, uint32_t *storedp);

/**
 * stage_append_batch() - Put a batch under keys that the map picks, as stage_append() does.
 * @map: The handle.
 * @nr_keys: As for stage_put_batch().
 * @columns: As for stage_put_batch().
 * @nr: As for stage_put_batch().
 * @opts: As for stage_put_batch().
 * @keys: Receives the key of each row, if all were stored. May be NULL.
 * @storedp: As for stage_put_batch().
 *
 * Return: As stage_put_batch().
 */
STAGE_API int stage_append_batch(struct stage_map *map, uint32_t nr_keys,
				 const struct stage_column *columns, unsigned int nr,
				 const struct stage_opts *opts, int64_t *keys, uint32_t *storedp);

/**
 * stage_pop_many() - Pop several keys, each as stage_popitem() would.
 * @map: The handle.
 * @terms: How many keys, and how long to wait for them.
 * @opts: As for stage_get(), and STAGE_AS_POP.
 * @batchp: Receives the batch, for stage_batch_release().
 *
 * It takes nothing until it ends. Get each key's tensors with stage_batch_tuple().
 *
 * With STAGE_AS_POP the keys are only leased, as by stage_lease() with that flag, until
 * stage_ack_batch(). They go back if the process dies first.
 *
 * Return: As stage_popitem().
 */
STAGE_API int stage_pop_many(struct stage_map *map, const struct stage_batch_terms *terms,
			     const struct stage_opts *opts, struct stage_batch **batchp);

/**
 * stage_lease_many() - Lease several keys, each as stage_leaseitem() would.
 * @map: The handle.
 * @terms: How many keys, and how long to wait for them.
 * @opts: As for stage_lease(), without STAGE_AS_POP.
 * @batchp: Receives the batch, for stage_batch_release().
 *
 * Each key has its own lease, whose token stage_batch_tuple() gives. A key that has
 * been delivered before comes alone.
 *
 * Return: As stage_leaseitem().
 */
STAGE_API int stage_lease_many(struct stage_map *map, const struct stage_batch_terms *terms,
			       const struct stage_opts *opts, struct stage_batch **batchp);

/**
 * stage_pop_batch() - Pop several keys, as a column for each field.
 * @map: The handle.
 * @terms: How many keys, and how long to wait for them.
 * @opts: As for stage_pop_many().
 * @batchp: Receives the batch, for stage_batch_release().
 *
 * Rows that lie side by side, as stage_put_batch() leaves them, are not copied. Others are, once,
 * and so are strings, which become one tensor.
 *
 * Return: As stage_popitem(). Rows that are missing or differ in shape give -EINVAL, and stay in
 * the map.
 */
STAGE_API int stage_pop_batch(struct stage_map *map, const struct stage_batch_terms *terms,
			      const struct stage_opts *opts, struct stage_batch **batchp);

/**
 * stage_batch_tuple() - Get one key of a batch as a tuple.
 * @batch: The batch.
 * @index: Below its number of keys.
 * @tuplep: Receives the tuple, for stage_tuple_release(). It may outlive the batch, and go to
 *	stage_return(). Its tensors are aligned only for their dtypes.
 *
 * Return: 0, -EINVAL for a bad @index, or -ENOMEM.
 */
STAGE_API int stage_batch_tuple(const struct stage_batch *batch, uint32_t index,
				struct stage_tuple **tuplep);

/**
 * stage_ack_batch() - Acknowledge all leases of a batch in one request.
 * @map: The handle that it was read through.
 * @batch: The result of stage_lease_many(), or of a read with STAGE_AS_POP.
 *
 * It passes over the leases that have ended. To learn of those, use stage_ack() for each.
 *
 * Return: 0, -EINVAL for a batch without leases, or an error of the connection as stage_ack().
 */
STAGE_API int stage_ack_batch(struct stage_map *map, const struct stage_batch *batch);

/**
 * stage_return_batch() - Undo the read of a batch that has not been used.
 * @map: The handle that it was read through.
 * @batch: The result of that read, which the caller still releases.
 *
 * Return: As stage_return().
 */
STAGE_API int stage_return_batch(struct stage_map *map, const struct stage_batch *batch);

/**
 * stage_batch_trim() - Release all of a batch but its keys and columns.
 * @batch: The batch, which afterwards gives no tuples and cannot be returned.
 *
 * If the rows of a column had to be copied to lie side by side, this frees the originals.
 */
STAGE_API void stage_batch_trim(struct stage_batch *batch);

/**
 * stage_batch_release() - Free a batch and drop its references, from any thread.
 * @batch: May be NULL.
 */
STAGE_API void stage_batch_release(struct stage_batch *batch);

/**
 * stage_prep_put_batch() - Prepare a stage_put_batch().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @keys: As for stage_put_batch().
 * @nr_keys: As for stage_put_batch().
 * @columns: As for stage_put_batch().
 * @nr: As for stage_put_batch().
 * @room: NULL, or a buffer for the copies, which the caller releases after this call.
 * @opts: As for stage_put_batch().
 *
 * The options are those of stage_prep_put(). The CQE's value is how many keys were stored. After
 * -EAGAIN under STAGE_NO_ASK, the SQE's value is the size of the @room that it wants.
 *
 * Return: As stage_prep_put().
 */
STAGE_API int stage_prep_put_batch(struct stage_sqe *sqe, struct stage_map *map,
				   const int64_t *keys, uint32_t nr_keys,
				   const struct stage_column *columns, unsigned int nr,
				   struct stage_buf *room, const struct stage_opts *opts);

/**
 * stage_cqe_copy_keys() - Get the keys that the map picked for a batch.
 * @ring: The ring.
 * @cqe: Its oldest unseen completion, of a stage_prep_put_batch() without keys.
 * @keys: Room for one for each row.
 *
 * Return: 0, the put's error, or -EINVAL for another completion.
 */
STAGE_API int stage_cqe_copy_keys(struct stage_ring *ring, const struct stage_cqe *cqe,
				  int64_t *keys);

/**
 * stage_prep_pop_many() - Prepare a stage_pop_many().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @terms: As for stage_pop_many().
 * @opts: As for stage_pop_many().
 *
 * Get the batch with stage_cqe_take_batch(). The options may have STAGE_IMPORT_FIRST.
 *
 * Return: As stage_prep_get(), or -ENOBUFS as stage_prep_put().
 */
STAGE_API int stage_prep_pop_many(struct stage_sqe *sqe, struct stage_map *map,
				  const struct stage_batch_terms *terms,
				  const struct stage_opts *opts);

/**
 * stage_prep_lease_many() - Prepare a stage_lease_many().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @terms: As for stage_lease_many().
 * @opts: As for stage_lease_many().
 *
 * Get the batch with stage_cqe_take_batch(). The options may have STAGE_IMPORT_FIRST.
 *
 * Return: As stage_prep_get(), or -ENOBUFS as stage_prep_put().
 */
STAGE_API int stage_prep_lease_many(struct stage_sqe *sqe, struct stage_map *map,
				    const struct stage_batch_terms *terms,
				    const struct stage_opts *opts);

/**
 * stage_prep_pop_batch() - Prepare a stage_pop_batch().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @terms: As for stage_pop_batch().
 * @opts: As for stage_pop_batch().
 *
 * Get the batch with stage_cqe_take_batch(). The options may have STAGE_IMPORT_FIRST.
 *
 * Return: As stage_prep_get(), or -ENOBUFS as stage_prep_put().
 */
STAGE_API int stage_prep_pop_batch(struct stage_sqe *sqe, struct stage_map *map,
				   const struct stage_batch_terms *terms,
				   const struct stage_opts *opts);

/**
 * stage_prep_ack_batch() - Prepare a stage_ack_batch().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @batch: As for stage_ack_batch().
 *
 * Return: As stage_prep_ack(), and -EINVAL for a batch without leases.
 */
STAGE_API int stage_prep_ack_batch(struct stage_sqe *sqe, struct stage_map *map,
				   const struct stage_batch *batch);

/**
 * stage_prep_return_batch() - Prepare a stage_return_batch().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @batch: As for stage_return_batch().
 *
 * Return: As stage_prep_return().
 */
STAGE_API int stage_prep_return_batch(struct stage_sqe *sqe, struct stage_map *map,
				      const struct stage_batch *batch);

/**
 * stage_cqe_take_batch() - Take the result of a read of several keys.
 * @ring: The ring.
 * @cqe: Its oldest unseen completion.
 * @batchp: Receives the batch, for stage_batch_release().
 *
 * Return: As stage_cqe_take().
 */
STAGE_API int stage_cqe_take_batch(struct stage_ring *ring, const struct stage_cqe *cqe,
				   struct stage_batch **batchp);

#ifdef __cplusplus
}
#endif

#endif
