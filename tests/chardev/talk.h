/* Requests and completions in the character device's format, and the fixture of most cases. */
#pragma once

#include "port.h"

#define SQE(op, ...) ((struct stage_sqe){ .opcode = STAGE_OP_##op, __VA_ARGS__ })

/* The arguments of a put in, or a read of, a map of numbers: here a vector of one. */
struct number_args {
	struct stage_tensor_record record;
	int64_t shape[2]; /* with its padding, as is the next */
	int64_t values[2];
};

struct number_put {
	struct stage_sqe sqe;
	struct number_args args;
};

struct completion {
	struct stage_cqe cqe;
	union {
		char text[STAGE_MAX_MESSAGE + 1];
		struct number_args number;
		struct {
			struct stage_tensor_record record;
			int64_t value;
		} scalar;
		struct {
			struct stage_lease_record lease;
			struct number_args leased;
		};
		struct {
			struct stage_map_record map;
			struct stage_field_record fields[2];
		};
		struct stage_map_stats map_stats;
		struct stage_server_stats server_stats;
		char room[96 << 10];
	};
};

/* The map "m" of numbers, fresh, with room for two keys, open through the library and a port. */
struct talk {
	struct stage_ctx *ctx;
	struct stage_map *map;
	struct port *port;
	uint32_t handle;
	struct stage_chardev_info info;
};

void talk_begin(TH_CASE, struct talk *talk, int flags);
void talk_end(struct talk *talk);

#define TALK_FIXTURE(name, flags)                          \
	FIXTURE(name)                                      \
	{                                                  \
		struct talk talk;                          \
	};                                                 \
	FIXTURE_SETUP(name)                                \
	{                                                  \
		talk_begin(_metadata, &self->talk, flags); \
	}                                                  \
	FIXTURE_TEARDOWN(name)                             \
	{                                                  \
		talk_end(&self->talk);                     \
	}

/* In a case of such a fixture. */
#define PORT   (self->talk.port)
#define HANDLE (self->talk.handle)
#define MAP    (self->talk.map)

struct number_put number_put(uint32_t handle, int64_t key, int64_t value);
/* The arguments of a put of @nr numbers, which count up from 0. Returns their size. */
size_t vector_args(void *dst, size_t nr);

/* Writes one entry, whose @arg_len this sets. */
void send_entry(TH_CASE, struct port *port, struct stage_sqe sqe, const void *args, size_t len);
/* Waits for the next completion and reads that alone. It lasts until the next call. */
const struct completion *receive(TH_CASE, struct port *port);
void send_open(TH_CASE, struct port *port, const char *name, struct stage_sqe sqe);
uint32_t open_by_name(TH_CASE, struct port *port, const char *name);

#define SEND(port, sqe)		       send_entry(_metadata, port, sqe, NULL, 0)
#define ASK_WITH(port, sqe, args, len) (send_entry(_metadata, port, sqe, args, len), RECEIVE(port))
#define ASK(port, sqe)		       ASK_WITH(port, sqe, NULL, 0)
#define RECEIVE(port)		       receive(_metadata, port)

/* The next completion has this user_data and this result. */
#define EXPECT_NEXT(port, tag, result)                      \
	do {                                                \
		struct stage_cqe cqe_ = RECEIVE(port)->cqe; \
                                                            \
		EXPECT_EQ(tag, cqe_.user_data);             \
		EXPECT_EQ(result, cqe_.res);                \
	} while (0)
