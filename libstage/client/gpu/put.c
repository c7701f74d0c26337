/*
 * Puts of tensors that are in device memory. Each is first brought into a buffer that the map can
 * take by reference: none if it has one on the map's card, the card's memory if it lies there, and
 * otherwise the host's pool.
 */
#include <string.h>

#include "client/gpu/cards.h"
#include "client/gpu/copy.h"
#include "client/gpu/import.h"
#include "client/gpu/release.h"
#include "client/prep/put.h"

int check_device_tensor(const struct stage_tensor *tensor)
{
	const struct stage_buf *buf = tensor->buf;

	if (tensor->device_type != STAGE_ON_CUDA)
		return fail(
			-EINVAL,
			"a tensor that has a device id, a stream or a device's buffer needs the "
			"device type STAGE_ON_CUDA, not %u",
			tensor->device_type);
	if (buf && (!buf->on_device || buf->ordinal != tensor->device_id))
		return fail(-EINVAL, "the tensor's buffer is not on cuda:%d", tensor->device_id);
	if (tensor->dtype == STAGE_STRING)
		return fail(-EINVAL, "strings cannot be in device memory");
	return 0;
}

static int alloc_on_card(struct stage_map *map, int ordinal, uint64_t size,
			 const struct stage_opts *opts, struct stage_buf **bufp)
{
	struct stage_buffer_record record;
	struct device_place place;
	struct stage_buf *buf;
	int ret = buf_alloc_in_map(map, size, opts, &record, &buf);

	if (ret)
		return ret;
	ret = segment_locate(map->ctx, record.segment, ordinal, &place);
	if (ret) {
		stage_buf_release(buf);
		return ret;
	}
	buf_place(buf, record.offset, &place);
	*bufp = buf;
	return 0;
}

/* Copies on the library's own stream, once the tensor's has been waited for. */
static int copy_and_wait(struct client_card *card, enum gpu_direction direction, void *dst,
			 const void *src, size_t size)
{
	struct gpu_copier *copier = &card->copier;
	int ret;

	pthread_mutex_lock(&card->copier_lock);
	ret = copier->card ? 0 : gpu_copier_open(copier, card->card, false);
	/* The pool is not pinned for this, since unpinning would wait for the whole card. */
	if (!ret)
		ret = gpu_copy(card->card, direction, (uintptr_t)dst, (uintptr_t)src, size,
			       copier->stream);
	if (!ret)
		ret = gpu_stream_await(card->card, copier->stream);
	pthread_mutex_unlock(&card->copier_lock);
	return ret;
}

static int copy_on_own_stream(struct client_card *card, struct stage_buf *dst, const void *src)
{
	return copy_and_wait(card, dst->on_device ? GPU_WITHIN : GPU_DOWNLOAD, dst->data, src,
			     dst->size);
}

int copy_to_card(struct stage_buf *buf, void *dst, const void *src, size_t size, bool from_card)
{
	struct client_card *card;
	int ret = ctx_open_card(buf->ctx, buf->ordinal, &card);

	return ret ?: copy_and_wait(card, from_card ? GPU_WITHIN : GPU_UPLOAD, dst, src, size);
}

int stage_buf_copy(struct stage_buf *buf, struct stage_buf **copyp)
{
	struct stage_buf *copy = NULL;
	struct client_card *card;
	int ret;

	if (!buf || !buf->on_device || !copyp)
		return fail(-EINVAL, "a copy needs a buffer in device memory, and a place for it");
	ret = ctx_check_owner(buf->ctx);
	ret = ret ?: ctx_open_card(buf->ctx, buf->ordinal, &card);
	ret = ret ?: buf_await_streams(buf);
	ret = ret ?: buf_alloc_private(buf->ctx, buf->ordinal, buf->size, &copy);
	if (ret)
		return ret;
	ret = copy_on_own_stream(card, copy, buf->data);
	if (ret)
		stage_buf_release(copy);
	else
		*copyp = copy;
	return ret;
}

/*
 * Waits for the stream that the tensor names, or else for those that may have written its buffer.
 */
static int await_tensor(struct client_card *card, const struct stage_tensor *tensor)
{
	if (tensor->stream != STAGE_NO_STREAM)
		return await_callers_stream(card->card, tensor->stream);
	return tensor->buf ? buf_await_streams(tensor->buf) : 0;
}

int make_referable(struct stage_map *map, struct stage_tensor *tensor, uint64_t nbytes,
		   const struct stage_opts *opts, struct stage_buf **copyp)
{
	struct stage_ctx *ctx = map->ctx;
	struct client_card *card;
	bool same_card;
	int ret = ctx_open_card(ctx, tensor->device_id, &card);

	if (!ret)
		ret = await_tensor(card, tensor);
	if (ret)
		return ret;
	same_card = !memcmp(gpu_driver_info(ctx->gpus->driver, tensor->device_id)->uuid,
			    map->record->map.uuid, STAGE_UUID_SIZE);
	if (same_card && tensor->buf && tensor->buf->ctx == ctx && tensor->buf->ref)
		return 0;

	if (same_card)
		ret = alloc_on_card(map, tensor->device_id, nbytes, opts, copyp);
	else
		ret = buf_alloc_for(ctx, nbytes, opts, copyp);
	ret = ret ?: copy_on_own_stream(card, *copyp, tensor->data);
	if (ret)
		return ret;
	buf_mark_copy(*copyp);
	tensor->buf = *copyp;
	tensor->data = tensor->buf->data;
	return 0;
}

int prep_device_put(struct stage_sqe *sqe, struct stage_map *map, const int64_t *key,
		    const struct stage_tensor *tensors, unsigned int nr,
		    const struct stage_opts *opts)
{
	struct stage_buf *copies[STAGE_MAX_FIELDS] = { NULL };
	struct stage_tensor referable[STAGE_MAX_FIELDS];
	uint64_t sizes[STAGE_MAX_FIELDS];
	unsigned int i = 0;
	int ret = 0;

	for_each_bit(field, sqe->fields) {
		if (tensor_names_device(&tensors[i]) && check_device_tensor(&tensors[i]))
			return field_blame(map->record, field, -EINVAL);
		i++;
	}
	ret = put_check(map, sqe->fields, tensors, sizes);
	memcpy(referable, tensors, nr * sizeof(*tensors));
	for (i = 0; !ret && i < nr; i++) {
		if (tensors[i].device_type && sizes[i])
			ret = make_referable(map, &referable[i], sizes[i], opts, &copies[i]);
		else if (tensors[i].device_type)
			referable[i].buf = NULL;
	}
	ret = ret ?: prep_put_records(sqe, map, key, referable, opts);
	for (i = 0; i < nr; i++)
		stage_buf_release(copies[i]);
	return ret;
}
