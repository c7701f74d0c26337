/*
 * All requests go on one ring, each followed by a no-op. Once that completes, every request has
 * completed or is parked, so no verdict depends on time and no wrong trace can hang. Each result
 * is spelled as a trace would spell it, and compared as text.
 */
#include "player.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define RING_ENTRIES 4 /* one for each role, and the no-op */

/* A request that a line has made, and whose final answer no line has given yet. */
struct request {
	const struct record *record; /* NULL if there is none */
	char answer[512];	     /* empty while it is parked */
};

enum role {
	CURRENT,
	READER,
	WRITER,
	NR_ROLES
};

struct player {
	const struct trace *trace;
	const char *server;
	struct stage_ctx *ctx;
	struct stage_ring *ring;
	struct stage_map *map;
	char map_name[64];
	const struct record *map_record, *now;
	struct request requests[NR_ROLES];
};

union element {
	uint8_t u8;
	int32_t i32;
	int64_t i64;
	float f32;
	double f64;
};

/* Returns @holds, and if it is false, blames the current line. */
__attribute__((format(printf, 3, 4))) static bool verify(const struct player *p, bool holds,
							 const char *format, ...)
{
	va_list args;

	if (holds)
		return true;
	fprintf(stderr, "%s:%zu: %s: ", p->trace->path, p->now->line, p->server);
	va_start(args, format);
	vfprintf(stderr, format, args);
	va_end(args);
	fputc('\n', stderr);
	return false;
}

static bool succeeded(const struct player *p, int64_t ret)
{
	return ret >= 0 || verify(p, false, "%s: %s", strerror(-ret), stage_last_error());
}

static bool answer_is(const struct player *p, const char *answer)
{
	return verify(p, strcmp(p->now->answer, answer) == 0, "expected \"%s\", saw \"%s\"",
		      p->now->answer, answer);
}

__attribute__((format(printf, 2, 3))) static void say(struct request *request, const char *format,
						      ...)
{
	size_t len = strlen(request->answer);
	va_list args;

	va_start(args, format);
	vsnprintf(request->answer + len, sizeof(request->answer) - len, format, args);
	va_end(args);
}

static uint32_t dtype_at(const struct player *p, int index)
{
	return (unsigned int)index < p->map_record->nr ? p->map_record->dtypes[index] : STAGE_INT32;
}

static union element element_of(uint32_t dtype, int64_t fill)
{
	switch (dtype) {
	case STAGE_UINT8:
		return (union element){ .u8 = fill };
	case STAGE_INT32:
		return (union element){ .i32 = fill };
	case STAGE_FLOAT32:
		return (union element){ .f32 = fill };
	case STAGE_FLOAT64:
		return (union element){ .f64 = fill };
	default:
		return (union element){ .i64 = fill };
	}
}

/* The value that every element has, 0 if there is no element, or -1 if there is no such value. */
static int fill_of(const struct stage_tensor *tensor)
{
	size_t size = stage_dtype_size(tensor->dtype);
	const char *data = tensor->data;

	if (!tensor->nbytes)
		return 0;
	if (memcmp(data, data + size, tensor->nbytes - size) != 0)
		return -1;
	for (int fill = 1; fill <= UINT8_MAX; fill++) {
		union element element = element_of(tensor->dtype, fill);

		if (memcmp(data, &element, size) == 0)
			return fill;
	}
	return -1;
}

/* Checks what an answer does not spell out. */
static bool tensor_is_sound(const struct player *p, const struct stage_tensor *tensor, int index)
{
	size_t nbytes = stage_dtype_size(tensor->dtype);

	for (uint32_t dim = 0; dim < tensor->ndim; dim++)
		nbytes *= tensor->shape[dim];
	return verify(p, tensor->field == (uint32_t)index, "index %d came from field %u", index,
		      tensor->field) &&
	       verify(p, tensor->dtype == dtype_at(p, index), "index %d has dtype %u", index,
		      tensor->dtype) &&
	       verify(p, tensor->nbytes == nbytes, "index %d has %zu bytes for a shape of %zu",
		      index, tensor->nbytes, nbytes) &&
	       verify(p, fill_of(tensor) >= 0, "index %d has elements that no put gave", index);
}

static bool say_tuple(const struct player *p, struct request *request,
		      const struct stage_tuple *tuple)
{
	const struct record *r = request->record;

	if (!verify(p, tuple->nr_tensors == r->nr, "%u tensors came back", tuple->nr_tensors))
		return false;
	if (r->verb == VERB_POPITEM)
		say(request, " key=%" PRId64, tuple->key);
	for (unsigned int i = 0; i < r->nr; i++) {
		const struct stage_tensor *tensor = &tuple->tensors[i];

		if (!tensor_is_sound(p, tensor, r->indices[i]))
			return false;
		say(request, "%s%s", i ? "," : " shape=", tensor->ndim ? "" : "s");
		for (uint32_t dim = 0; dim < tensor->ndim; dim++)
			say(request, "%s%" PRId64, dim ? "x" : "", tensor->shape[dim]);
	}
	for (unsigned int i = 0; i < r->nr; i++)
		say(request, "%s%d", i ? "," : " fill=", fill_of(&tuple->tensors[i]));
	return true;
}

static bool say_error(const struct player *p, struct request *request, int error)
{
	if (error == -EINVAL || error == -EEXIST || error == -ENODATA)
		say(request, "invalid");
	else if (error == -E2BIG)
		say(request, "exhausted");
	else
		return succeeded(p, error);
	return true;
}

static bool say_completion(struct player *p, struct request *request, const struct stage_cqe *cqe)
{
	const struct record *r = request->record;
	int ret = stage_cqe_result(p->ring, cqe);
	struct stage_tuple *tuple;
	bool good;

	if (ret < 0)
		return say_error(p, request, ret);
	say(request, "ok");
	if (r->verb == VERB_CLEAR)
		return true;
	if (!verify(p, r->verb == VERB_POPITEM || cqe->key == r->key,
		    "id=%" PRId64 " ended with key %lld", r->id, cqe->key))
		return false;
	if (r->verb == VERB_PUT)
		return true;
	if (!succeeded(p, stage_cqe_take(p->ring, cqe, &tuple)))
		return false;
	good = say_tuple(p, request, tuple);
	stage_tuple_release(tuple);
	return good;
}

/* A request's user_data is its line. */
static bool take_completion(struct player *p, const struct stage_cqe *cqe)
{
	for (struct request *request = p->requests; request < p->requests + NR_ROLES; request++)
		if (request->record && request->record->line == cqe->user_data &&
		    !request->answer[0])
			return say_completion(p, request, cqe);
	return verify(p, false, "a completion came for no request in flight");
}

/* Gives an answer to every request that is not parked. */
static bool settle(struct player *p)
{
	if (!succeeded(p, stage_prep_nop(stage_ring_get_sqe(p->ring))))
		return false;
	for (bool settled = false; !settled; stage_ring_cqe_seen(p->ring)) {
		const struct stage_cqe *cqe;

		if (!succeeded(p, stage_ring_wait_cqe(p->ring, 0, &cqe)))
			return false;
		settled = cqe->opcode == STAGE_OP_NOP;
		if (!settled && !take_completion(p, cqe))
			return false;
	}
	return true;
}

static int prep_put(const struct player *p, struct stage_sqe *sqe, const struct stage_opts *opts)
{
	struct stage_tensor tensors[TRACE_MAX_LIST] = { 0 };
	const struct record *r = p->now;
	int ret;

	for (unsigned int i = 0; i < r->nr; i++) {
		const struct filled *filled = &r->tensors[i];
		uint32_t dtype = dtype_at(p, r->indices[i]);
		union element element = element_of(dtype, filled->fill);
		size_t size = stage_dtype_size(dtype);
		char *data = malloc(filled->nr_elements * size + 1);

		if (!data) {
			perror("replay-maps");
			exit(1);
		}
		for (size_t n = 0; n < filled->nr_elements; n++)
			memcpy(data + n * size, &element, size);
		tensors[i] = (struct stage_tensor){
			.data = data, .shape = filled->shape, .ndim = filled->ndim, .dtype = dtype
		};
	}
	ret = stage_prep_put(sqe, p->map, r->key, tensors, r->nr, opts);
	for (unsigned int i = 0; i < r->nr; i++)
		free(tensors[i].data);
	return ret;
}

/* The indices go as they are written, so that it is the library that refuses bad ones. */
static int prep(const struct player *p)
{
	const struct record *r = p->now;
	const struct stage_opts *opts =
		STAGE_OPTS(stage_opts, .fields = r->indices, .nr_fields = r->nr);
	struct stage_sqe *sqe = stage_ring_get_sqe(p->ring);

	if (sqe)
		sqe->user_data = r->line;
	switch (r->verb) {
	case VERB_PUT:
		return prep_put(p, sqe, opts);
	case VERB_POP:
		return stage_prep_pop(sqe, p->map, r->key, opts);
	case VERB_PEEK:
		return stage_prep_get(sqe, p->map, r->key, opts);
	case VERB_POPITEM:
		return stage_prep_popitem(sqe, p->map, opts);
	default:
		return stage_prep_clear(sqe, p->map);
	}
}

static bool play_request(struct player *p)
{
	struct request *request = &p->requests[CURRENT];
	struct request *pending = &p->requests[p->now->verb == VERB_PUT ? WRITER : READER];
	int ret = prep(p);

	*request = (struct request){ p->now };
	if ((ret && !say_error(p, request, ret)) || !settle(p))
		return false;
	if (request->answer[0])
		return answer_is(p, request->answer);
	if (!answer_is(p, "pending") ||
	    !verify(p, !pending->record, "only one reader and one writer may be pending"))
		return false;
	*pending = *request;
	request->record = NULL;
	return true;
}

static bool play_done(struct player *p)
{
	for (enum role role = READER; role < NR_ROLES; role++) {
		struct request *request = &p->requests[role];

		if (!request->record || request->record->id != p->now->id)
			continue;
		request->record = NULL;
		return verify(p, request->answer[0], "id=%" PRId64 " is still parked",
			      p->now->id) &&
		       answer_is(p, request->answer);
	}
	return verify(p, false, "id=%" PRId64 " is not pending", p->now->id);
}

static bool play_count(struct player *p, int64_t count)
{
	char answer[24];

	snprintf(answer, sizeof(answer), "%" PRId64, count);
	return succeeded(p, count) && answer_is(p, answer) && settle(p);
}

static bool play_map(struct player *p)
{
	struct stage_field fields[TRACE_MAX_LIST];
	const struct record *r = p->now;
	const struct stage_map_desc desc = {
		.size = sizeof(desc),
		.fields = fields,
		.nr_fields = r->nr,
		.flags = r->ordered ? STAGE_MAP_ORDERED : 0,
		.capacity = r->capacity,
		.memory_limit = r->memory_limit,
	};

	for (unsigned int i = 0; i < r->nr; i++)
		fields[i] = (struct stage_field){ .dtype = r->dtypes[i] };
	return succeeded(p, stage_map_open(p->ctx, p->map_name, &desc, NULL, &p->map));
}

static bool play_record(struct player *p)
{
	switch (p->now->verb) {
	case VERB_MAP:
		return play_map(p);
	case VERB_DONE:
		return play_done(p);
	case VERB_SIZE:
		return play_count(p, stage_size(p->map));
	case VERB_INCOMPLETE:
		return play_count(p, stage_incomplete_size(p->map));
	default:
		return play_request(p);
	}
}

/* What the trace has pending must be what the server has parked, and nothing at a case's end. */
static bool check_pending(struct player *p, bool case_ends)
{
	struct stage_map_stats stats = { .size = sizeof(stats) };
	bool reader = p->requests[READER].record, writer = p->requests[WRITER].record;

	for (enum role role = READER; role < NR_ROLES; role++) {
		const struct request *request = &p->requests[role];
		const struct record *r = request->record;

		if (r && request->answer[0])
			return verify(p, false,
				      "id=%" PRId64 " ended with \"%s\", but no done line follows",
				      r->id, request->answer);
		if (r && case_ends)
			return verify(p, false, "the case ends with id=%" PRId64 " pending", r->id);
	}
	return succeeded(p, stage_map_stat(p->map, &stats)) &&
	       verify(p, stats.parked_reads == reader && stats.parked_puts == writer,
		      "the server has %llu reads and %llu puts parked", stats.parked_reads,
		      stats.parked_puts);
}

/* Plays from the map at p->now, and leaves p->now at the last line that it played. */
static bool play_case(struct player *p, const struct record *end)
{
	p->map_record = p->now;
	for (; play_record(p); p->now++) {
		const struct record *next = p->now + 1;

		if (next == end || next->verb == VERB_MAP)
			return check_pending(p, true);
		if (next->verb != VERB_DONE && !check_pending(p, false))
			break;
	}
	return false;
}

bool play_trace(const struct trace *trace, struct stage_ctx *ctx, const char *server)
{
	struct player p = { .trace = trace, .server = server, .ctx = ctx, .now = trace->records };
	const struct record *end = trace->records + trace->nr_records;
	bool good = succeeded(&p, stage_ring_new(ctx, RING_ENTRIES, &p.ring));

	/* The server may be one that others use. */
	snprintf(p.map_name, sizeof(p.map_name), "replay-%d-%" PRIx64, getpid(), stage_deadline(0));
	for (; good && p.now < end; p.now++) {
		good = play_case(&p, end);
		if (!p.map)
			break;
		stage_map_close(p.map);
		p.map = NULL;
		good = succeeded(&p, stage_map_remove(ctx, p.map_name)) && good;
	}
	stage_ring_free(p.ring);
	return good;
}
