/*
 * An IDX file is a magic number, a size for each dimension, all 32-bit and big-endian, and then
 * the elements. This calls inflate() itself, since gzread() passes over junk at a file's end.
 */
#include "idx.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define MAGIC_BYTES 0x800 /* plus the number of dimensions */
#define GZIP_ONLY   (16 + MAX_WBITS)

static const char cut_off[] = "the file is cut off";

/* If the file ends where a gzip file may, the stream's avail_out is what remains unfilled. */
static const char *decompress(struct idx *idx, void *dst, size_t size)
{
	z_stream *stream = &idx->stream;

	stream->next_out = dst;
	stream->avail_out = size;
	while (stream->avail_out) {
		int ret;

		if (!stream->avail_in) {
			ssize_t len = read(idx->fd, idx->input, sizeof(idx->input));

			if (len < 0)
				return strerror(errno);
			if (len == 0)
				return stream->total_in ? cut_off : NULL;
			stream->next_in = idx->input;
			stream->avail_in = len;
		}
		ret = inflate(stream, Z_NO_FLUSH);
		if (ret == Z_STREAM_END) /* another gzip member may follow */
			ret = inflateReset(stream);
		if (ret != Z_OK)
			return ret == Z_DATA_ERROR ? "the gzip data is corrupt" : zError(ret);
	}
	return NULL;
}

static const char *read_exactly(struct idx *idx, void *dst, size_t size)
{
	return decompress(idx, dst, size) ?: idx->stream.avail_out ? cut_off : NULL;
}

const char *idx_open(struct idx *idx, const char *folder, const char *name, int ndim)
{
	uint32_t header[4] = { 0, 0, htobe32(1), htobe32(1) };
	const char *problem;

	if (snprintf(idx->path, PATH_MAX, "%s/%s", folder, name) >= PATH_MAX)
		return strerror(ENAMETOOLONG);
	idx->fd = open(idx->path, O_RDONLY | O_CLOEXEC);
	if (idx->fd < 0)
		return strerror(errno);
	idx->stream = (z_stream){ 0 };
	if (inflateInit2(&idx->stream, GZIP_ONLY) != Z_OK)
		return strerror(ENOMEM);

	problem = read_exactly(idx, header, (1 + ndim) * sizeof(*header));
	if (problem)
		return problem;
	if (header[0] != htobe32(MAGIC_BYTES + ndim))
		return "the magic number is wrong";
	idx->count = be32toh(header[1]);
	idx->rows = be32toh(header[2]);
	idx->cols = be32toh(header[3]);
	return NULL;
}

const char *idx_read(struct idx *idx, void *dst, int64_t nr)
{
	return read_exactly(idx, dst, nr * idx->rows * idx->cols);
}

const char *idx_close(struct idx *idx)
{
	uint8_t extra;
	const char *problem = decompress(idx, &extra, 1);

	if (!problem && !idx->stream.avail_out)
		problem = "there is data after the last item";
	inflateEnd(&idx->stream);
	close(idx->fd);
	return problem;
}
