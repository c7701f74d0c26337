/*
 * Puts a tensor through the character device and pops it again, with no library:
 *
 *	cc -o chardev-hello chardev-hello.c && ./chardev-hello /dev/stage
 *
 * A request is a struct stage_sqe and its arguments, in one write(). Its completion is a struct
 * stage_cqe and its arguments, from one read(). Each part is padded to STAGE_ARG_ALIGN bytes.
 */
#include <err.h>
#include <fcntl.h>
#include <stage/uapi.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define PADDED _Alignas(STAGE_ARG_ALIGN)

/* A tensor of one dimension, as a put sends it and as a pop returns it. */
struct vector {
	struct stage_tensor_record record;
	PADDED __s64 shape[1];
	PADDED float values[3];
};

struct completion {
	struct stage_cqe cqe;
	union {
		struct vector vector;
		char message[STAGE_MAX_MESSAGE + 1]; /* if the request failed */
	};
};

/* With one request in flight, the next completion is its own. read() sleeps until that comes. */
static void call(int fd, const void *request, size_t size, struct completion *done)
{
	if (write(fd, request, size) < 0)
		err(1, "write");
	if (read(fd, done, sizeof(*done)) < 0)
		err(1, "read");
	if (done->cqe.res < 0)
		errx(1, "error %d: %s", -done->cqe.res, done->cqe.arg_len ? done->message : "");
}

/* Creates the map, or finds it if it is there with the same description. Returns the handle. */
static __u32 open_map(int fd)
{
	const struct {
		PADDED struct stage_sqe sqe;
		struct stage_map_record map;
		struct stage_field_record field;
	} request = {
		.sqe = { .opcode = STAGE_OP_OPEN,
			 .arg_len = sizeof(request.map) + sizeof(request.field) },
		.map = { .name = "greetings", .capacity = 8, .nr_fields = 1 },
		.field = { .name = "x",
			   .dtype = STAGE_FLOAT32,
			   .flags = STAGE_FIELD_SHAPED,
			   .ndim = 1,
			   .shape = { 3 } },
	};
	struct completion done;

	call(fd, &request, sizeof(request), &done);
	return done.cqe.value;
}

static void put(int fd, __u32 map, __s64 key)
{
	const struct {
		struct stage_sqe sqe;
		struct vector x;
	} request = {
		.sqe = { .opcode = STAGE_OP_PUT,
			 .map = map,
			 .key = key,
			 .fields = 1 << 0,
			 .arg_len = sizeof(request.x) },
		.x.record = { .dtype = STAGE_FLOAT32,
			      .ndim = 1,
			      .nbytes = sizeof(request.x.values) },
		.x.shape = { 3 },
		.x.values = { 1.5F, 2.5F, 3.5F },
	};
	struct completion done;

	call(fd, &request, sizeof(request), &done);
}

static void pop_next(int fd, __u32 map)
{
	const struct stage_sqe request = {
		.opcode = STAGE_OP_POP,
		.flags = STAGE_SQE_ANY_KEY,
		.map = map,
		.fields = 1 << 0,
	};
	struct completion done;
	const float *x = done.vector.values;

	call(fd, &request, sizeof(request), &done);
	printf("key %lld: %g %g %g\n", (long long)done.cqe.key, x[0], x[1], x[2]);
}

int main(int argc, char **argv)
{
	const char *path = argc > 1 ? argv[1] : "/dev/stage";
	int fd = open(path, O_RDWR | O_CLOEXEC);
	struct stage_chardev_info info;
	__u32 map;

	if (fd < 0)
		err(1, "%s", path);
	if (ioctl(fd, STAGE_IOC_INFO, &info) || info.version != STAGE_PROTOCOL_VERSION)
		errx(1, "%s is not a libstage device of version %d", path, STAGE_PROTOCOL_VERSION);
	printf("%s takes %u requests at a time, of up to %u bytes\n", path, info.entries,
	       info.max_payload);

	map = open_map(fd);
	put(fd, map, 7);
	pop_next(fd, map);
	/* This closes the handle too. The map stays. */
	close(fd);
	return 0;
}
