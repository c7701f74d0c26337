/**
 * DOC: Tensors
 *
 * Tensors, the pool buffers that hold them, and the tuples that reads return.
 */
#ifndef STAGE_TENSOR_H
#define STAGE_TENSOR_H

#include <stage/context.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * struct stage_buf - Reference-counted memory that every client of a server can see.
 *
 * It comes from stage_buf_alloc() or with a tuple. Any thread may use it.
 */
struct stage_buf;

/**
 * enum stage_device_type - Where a tensor's elements are.
 * @STAGE_ON_HOST: In the host's memory.
 * @STAGE_ON_CUDA: On a CUDA card. The value is DLPack's.
 */
enum stage_device_type {
	STAGE_ON_HOST = 0,
	STAGE_ON_CUDA = 2,
};

/**
 * define STAGE_NO_STREAM - The stream of a struct stage_tensor on which no work is pending.
 *
 * DLPack's -1 means the same. NULL is CUDA's default stream.
 */
#define STAGE_NO_STREAM ((void *)(intptr_t)-1)

/**
 * struct stage_tensor - A dense, row-major array.
 * @data: The elements.
 * @buf: The buffer that @data points into, so that a put need not copy; NULL for ordinary memory.
 * @shape: @ndim dimensions.
 * @nbytes: Size of @data. A put works it out if it is 0, unless the dtype is STAGE_STRING.
 * @ndim: 0 for a scalar, at most STAGE_MAX_DIMS.
 * @dtype: An enum stage_dtype.
 * @field: In results, the field that it came from. A put ignores it.
 * @flags: In results, STAGE_TENSOR_SHARED if it must not be written to, and
 *	STAGE_TENSOR_MISSING if it only stands for a field that never came. A put ignores it.
 * @device_type: An enum stage_device_type. On the host, @device_id and @stream are zero.
 * @device_id: The card's CUDA ordinal in this process.
 * @stream: The CUstream or cudaStream_t that writes the elements, which a put waits for. Results
 *	on a card are complete, and have STAGE_NO_STREAM.
 * @resv: Zero.
 */
struct stage_tensor {
	void *data;
	struct stage_buf *buf;
	const int64_t *shape;
	size_t nbytes;
	uint32_t ndim;
	uint32_t dtype;
	uint8_t field;
	uint8_t flags;
	uint16_t device_type;
	int32_t device_id;
	void *stream;
	uint64_t resv;
};

/**
 * define STAGE_SHAPE - Set the shape and its length in an initializer.
 * @...: The dimensions. STAGE_SCALAR has none.
 *
 * Both are for a struct stage_tensor or a struct stage_field, in C.
 */
#define STAGE_SHAPE(...)                           \
	.shape = (const int64_t[]){ __VA_ARGS__ }, \
	.ndim = sizeof((const int64_t[]){ __VA_ARGS__ }) / sizeof(int64_t)
#define STAGE_SCALAR .shape = (const int64_t[]){ 0 }, .ndim = 0

/**
 * struct stage_tuple - The result of a read. Only the library makes these.
 * @key: The key that was read.
 * @tensors: One for each field that was read, in the order of the fields.
 * @nr_tensors: How many.
 * @deliveries: For a lease, how often this key has been leased, this time included.
 * @token: For a lease, what to give to stage_ack() or stage_nack().
 *
 * It stays valid until released, whatever happens to its map, context or server.
 */
struct stage_tuple {
	int64_t key;
	struct stage_tensor *tensors;
	uint32_t nr_tensors;
	uint32_t deliveries;
	uint64_t token;
};

/**
 * stage_tuple_release() - Free a tuple and drop its references, from any thread.
 * @tuple: May be NULL.
 */
STAGE_API void stage_tuple_release(struct stage_tuple *tuple);

/**
 * stage_buf_alloc() - Allocate pool memory, to fill and then put without a copy.
 * @ctx: The context.
 * @size: Bytes. The buffer is aligned to 64 bytes, or to a page if it is as large as one, and is
 *	not cleared.
 * @opts: STAGE_WAIT waits for memory, until the deadline. STAGE_NO_ASK. May be NULL.
 * @bufp: Receives the caller's reference. A put adds its own; write nothing after that.
 *
 * Return: 0, -ENOMEM if the pool is full, -E2BIG past STAGE_MAX_POOL or STAGE_MAX_REFS, -EINVAL for
 * bad options, -ETIMEDOUT at the deadline, -EINTR after a signal, -EMFILE, -EBADF in a forked
 * child, or -ECONNRESET if the server is gone.
 */
STAGE_API int stage_buf_alloc(struct stage_ctx *ctx, size_t size, const struct stage_opts *opts,
			      struct stage_buf **bufp);

/**
 * stage_buf_data() - Get a buffer's address.
 * @buf: The buffer.
 *
 * Return: Its first byte, which for a tensor on a GPU is a device address.
 */
STAGE_API void *stage_buf_data(const struct stage_buf *buf);

/**
 * stage_buf_size() - Get a buffer's size.
 * @buf: The buffer.
 *
 * Return: The size that was asked for or, for a buffer from a read, its tensor's.
 */
STAGE_API size_t stage_buf_size(const struct stage_buf *buf);

/**
 * stage_buf_ref() - Add a reference, as when one tensor is to outlive its tuple.
 * @buf: The buffer.
 *
 * Return: @buf.
 */
STAGE_API struct stage_buf *stage_buf_ref(struct stage_buf *buf);

/**
 * stage_buf_mark_copy() - Say that a buffer only carries one tensor to one put.
 * @buf: From stage_buf_alloc(). The caller will not look at it again once that put has succeeded.
 *
 * The tensor is then its popper's to write, as one that the put had copied itself would be, even
 * if the caller has yet to release @buf.
 */
STAGE_API void stage_buf_mark_copy(struct stage_buf *buf);

/**
 * stage_buf_record_stream() - Say that a stream uses a buffer in device memory.
 * @buf: The buffer.
 * @stream: A CUstream or cudaStream_t of its card, which must last until the last release.
 *
 * The memory is then reused only after all that is queued on @stream at the last release has run.
 * A stream that is being captured at that release is looked at after the capture, and so must last
 * as long as the context.
 *
 * Return: 0, -EINVAL if @buf is on the host, -ENOMEM, or -EIO if the driver refuses the stream.
 */
STAGE_API int stage_buf_record_stream(struct stage_buf *buf, void *stream);

/**
 * stage_buf_record_foreign_stream() - Record a stream that may be destroyed before the release.
 * @buf: The buffer.
 * @stream: A stream of its card, such as a DLPack consumer's. Its handle is not kept.
 *
 * The release waits for the legacy default stream in its place. That does not cover a stream made
 * with CU_STREAM_NON_BLOCKING, so for one of those it waits for the whole card, which invalidates
 * any capture under way. Neither happens if stage_buf_record_stream() has recorded @stream.
 *
 * Return: As stage_buf_record_stream().
 */
STAGE_API int stage_buf_record_foreign_stream(struct stage_buf *buf, void *stream);

/**
 * stage_buf_copy() - Copy a buffer in device memory into new memory on its card.
 * @buf: The buffer. Its recorded streams are waited for, and so is the copy.
 * @copyp: Set only on success. The memory is this process's own, so a put copies it again.
 *
 * Return: 0, -EINVAL if @buf is on the host or a stream of it is being captured, -ENOMEM, or -EIO.
 */
STAGE_API int stage_buf_copy(struct stage_buf *buf, struct stage_buf **copyp);

/**
 * stage_buf_release() - Drop a reference, from any thread. Never waits for the server.
 * @buf: May be NULL.
 */
STAGE_API void stage_buf_release(struct stage_buf *buf);

/**
 * stage_dtype_name() - Name a dtype as NumPy and PyTorch do.
 * @dtype: An enum stage_dtype.
 *
 * Return: Such as "float32", or NULL if there is no such dtype.
 */
STAGE_API const char *stage_dtype_name(uint32_t dtype);

/**
 * stage_dtype_parse() - Find a dtype by its name.
 * @name: As stage_dtype_name() gives it.
 *
 * Return: An enum stage_dtype, or -EINVAL if none has that name.
 */
STAGE_API int stage_dtype_parse(const char *name);

/**
 * stage_dtype_size() - Get the size of one element.
 * @dtype: An enum stage_dtype.
 *
 * Return: Bytes, or 0 for STAGE_STRING and for what is no dtype.
 */
STAGE_API size_t stage_dtype_size(uint32_t dtype);

/**
 * struct stage_string - One element of a STAGE_STRING tensor.
 * @data: Its bytes, which may hold NULs and need not end with one.
 * @len: How many.
 */
struct stage_string {
	const void *data;
	size_t len;
};

/**
 * stage_strings_pack() - Lay strings out as the payload of a STAGE_STRING tensor.
 * @strings: The elements.
 * @nr: How many.
 * @dst: Where to write, aligned to 8 bytes. Untouched unless the payload fits.
 * @size: Room at @dst; 0 only measures.
 *
 * Return: The payload's size, or SIZE_MAX if that overflows.
 */
STAGE_API size_t stage_strings_pack(const struct stage_string *strings, size_t nr, void *dst,
				    size_t size);

/**
 * stage_string_at() - Find one element of a STAGE_STRING tensor.
 * @tensor: The tensor.
 * @index: The element's position, in row-major order.
 * @string: Receives a pointer into the tensor.
 *
 * Return: 0, or -EINVAL for another dtype, an index out of range or damaged offsets.
 */
STAGE_API int stage_string_at(const struct stage_tensor *tensor, size_t index,
			      struct stage_string *string);

#ifdef __cplusplus
}
#endif

#endif
