/**
 * DOC: Pipelines
 *
 * Groups of readers, dropping keys, the newest key, the terms of a lease, and looking inside a map.
 * Each request is here as a blocking call and as a prep, with the common errors of those. A server
 * without STAGE_FEAT_PIPELINES gives -EOPNOTSUPP.
 */
#ifndef STAGE_PIPELINE_H
#define STAGE_PIPELINE_H

#include <stage/ring.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * stage_map_group() - Get the handle through which one of a map's groups reads.
 * @map: A handle on the map.
 * @name: The group's name.
 * @groupp: Receives the handle. It is a part of @map, lasts as long, and needs no closing.
 *
 * Every read works on it, and gives the group's fields. The server is not asked. A clear or a reset
 * through it gives -EINVAL, here and for the dead handle, since that would drop others' keys.
 *
 * Return: 0, or -EINVAL if the map has no such group.
 */
STAGE_API int stage_map_group(struct stage_map *map, const char *name, struct stage_map **groupp);

/**
 * stage_map_dead() - Get the handle that reads the keys that a map has set aside.
 * @map: A handle on the map.
 * @deadp: As for stage_map_group().
 *
 * Return: 0, or -EINVAL if the map has no max_deliveries.
 */
STAGE_API int stage_map_dead(struct stage_map *map, struct stage_map **deadp);

/**
 * stage_latest() - Wait for a complete key, and read the largest, which stays in the map.
 * @map: The handle.
 * @min_key: The least key that will do: one more than the last that was read, or INT64_MIN.
 * @opts: As for stage_get().
 * @tuplep: As for stage_get().
 *
 * Return: As stage_get().
 */
STAGE_API int stage_latest(struct stage_map *map, int64_t min_key, const struct stage_opts *opts,
			   struct stage_tuple **tuplep);

/**
 * stage_drop() - Remove a key in any state, and void its leases.
 * @map: The handle.
 * @key: The key.
 *
 * Return: 1 if it was there, 0 if not, or a common error.
 */
STAGE_API int stage_drop(struct stage_map *map, int64_t key);

/**
 * stage_drop_below() - Drop every key below a floor.
 * @map: The handle.
 * @floor: Until a reset, puts and reads of a lower key give -ERANGE, whether parked or new.
 *
 * Return: How many keys went, or a common error.
 */
STAGE_API int stage_drop_below(struct stage_map *map, int64_t floor);

/**
 * stage_ack_with() - Add fields to a leased key and end the lease, in one step.
 * @map: The handle of a map with groups.
 * @token: From the leased tuple.
 * @tensors: As for stage_put(). They pass the map's bounds.
 * @nr: How many.
 * @opts: The fields. A prep also takes STAGE_NO_ASK.
 *
 * Return: As stage_ack(), or an error of stage_put(), after which the lease is still open.
 */
STAGE_API int stage_ack_with(struct stage_map *map, uint64_t token,
			     const struct stage_tensor *tensors, unsigned int nr,
			     const struct stage_opts *opts);

/**
 * stage_nack_delayed() - End a lease and hold its key back, so that others go first.
 * @map: The handle.
 * @token: From the leased tuple.
 * @delay: Nanoseconds until the key is offered again.
 *
 * Return: As stage_ack().
 */
STAGE_API int stage_nack_delayed(struct stage_map *map, uint64_t token, uint64_t delay);

/**
 * stage_renew() - Start a lease's time anew.
 * @map: The handle.
 * @token: From the leased tuple.
 *
 * Return: As stage_ack().
 */
STAGE_API int stage_renew(struct stage_map *map, uint64_t token);

/**
 * stage_list_keys() - List a page of a map's keys, in rising order.
 * @map: The handle.
 * @cursor: 0 at first. It is advanced, and is 0 again after the last page.
 * @keys: Room for STAGE_KEYS_PER_PAGE.
 *
 * A key that stays throughout is listed once. Through a group's handle, its state is the group's.
 *
 * Return: How many the page has, or a common error.
 */
STAGE_API int stage_list_keys(struct stage_map *map, uint64_t *cursor, struct stage_key_info *keys);

/**
 * stage_prep_latest() - Prepare a stage_latest().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @min_key: As for stage_latest().
 * @opts: As for stage_latest().
 *
 * The CQE is that of a get.
 *
 * Return: As stage_prep_get().
 */
STAGE_API int stage_prep_latest(struct stage_sqe *sqe, struct stage_map *map, int64_t min_key,
				const struct stage_opts *opts);

/**
 * stage_prep_drop() - Prepare a stage_drop().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @key: As for stage_drop().
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_prep_drop(struct stage_sqe *sqe, struct stage_map *map, int64_t key);

/**
 * stage_prep_drop_below() - Prepare a stage_drop_below().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @floor: As for stage_drop_below().
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_prep_drop_below(struct stage_sqe *sqe, struct stage_map *map, int64_t floor);

/**
 * stage_prep_ack_with() - Prepare a stage_ack_with().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @token: As for stage_ack_with().
 * @tensors: As for stage_ack_with().
 * @nr: As for stage_ack_with().
 * @opts: As for stage_ack_with().
 *
 * Return: As stage_prep_put().
 */
STAGE_API int stage_prep_ack_with(struct stage_sqe *sqe, struct stage_map *map, uint64_t token,
				  const struct stage_tensor *tensors, unsigned int nr,
				  const struct stage_opts *opts);

/**
 * stage_prep_nack_delayed() - Prepare a stage_nack_delayed().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @token: As for stage_nack_delayed().
 * @delay: As for stage_nack_delayed().
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_prep_nack_delayed(struct stage_sqe *sqe, struct stage_map *map, uint64_t token,
				      uint64_t delay);

/**
 * stage_prep_renew() - Prepare a stage_renew().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @token: As for stage_renew().
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_prep_renew(struct stage_sqe *sqe, struct stage_map *map, uint64_t token);

/**
 * stage_prep_contains() - Prepare a stage_contains().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @key: As for stage_contains().
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_prep_contains(struct stage_sqe *sqe, struct stage_map *map, int64_t key);

/**
 * stage_prep_list_keys() - Prepare a stage_list_keys().
 * @sqe: From stage_ring_get_sqe().
 * @map: A handle of the ring's context.
 * @cursor: As for stage_list_keys().
 *
 * The CQE's value is the next cursor. Get the page with stage_cqe_copy_args().
 *
 * Return: 0 or a common error.
 */
STAGE_API int stage_prep_list_keys(struct stage_sqe *sqe, struct stage_map *map, uint64_t cursor);

#ifdef __cplusplus
}
#endif

#endif
