/* Each opcode and ioctl, used as it is meant to be. */
#include "talk.h"

TALK_FIXTURE(requests, O_NONBLOCK)

static int put_number(TH_CASE, struct talk *talk, int64_t key, int64_t value)
{
	struct number_put put = number_put(talk->handle, key, value);

	return ASK_WITH(talk->port, put.sqe, &put.args, sizeof(put.args))->cqe.res;
}

#define PUT(key, value) put_number(_metadata, &self->talk, key, value)
#define POP(...)	SQE(POP, .map = HANDLE, .fields = 1, __VA_ARGS__)
#define LEASE_ANY	SQE(LEASE, .map = HANDLE, .flags = STAGE_SQE_ANY_KEY)

TEST_F(requests, info)
{
	const struct stage_chardev_info *info = &self->talk.info;

	EXPECT_EQ(STAGE_PROTOCOL_VERSION, info->version);
	EXPECT_EQ(STAGE_FEAT_LEASES,
		  info->features & (STAGE_FEAT_LEASES | STAGE_FEAT_WATCHED_WRITERS));
	EXPECT_EQ(64, info->entries);
	EXPECT_EQ(64 << 10, info->max_payload);
	EXPECT_EQ(96 << 10, info->max_transfer);
}

TEST_F(requests, open_creates_and_describes)
{
	struct {
		struct stage_map_record map;
		struct stage_field_record fields[2];
	} args = {
		{ .name = "box/new", .capacity = 3, .flags = STAGE_MAP_ORDERED, .nr_fields = 2 },
		{ { "x", STAGE_FLOAT32, 2, STAGE_FIELD_SHAPED, .shape = { STAGE_ANY_DIM, 5 } },
		  { .dtype = STAGE_STRING } },
	};
	const struct completion *done = ASK_WITH(PORT, SQE(OPEN), &args, sizeof(args));

	ASSERT_EQ(0, done->cqe.res);
	EXPECT_EQ(sizeof(args), done->cqe.arg_len);
	EXPECT_STREQ("box/new", done->map.name);
	EXPECT_TRUE(strstr(done->map.device, "CPU:0"));
	EXPECT_EQ(3, done->map.capacity);
	EXPECT_EQ(STAGE_MAP_ORDERED, done->map.flags);
	EXPECT_EQ(0, memcmp(args.fields, done->fields, sizeof(args.fields)));

	args.map.capacity = 4;
	done = ASK_WITH(PORT, SQE(OPEN), &args, sizeof(args));
	EXPECT_EQ(-EINVAL, done->cqe.res);
	EXPECT_TRUE(strstr(done->text, "exists as"));
	EXPECT_EQ(1, ASK_WITH(PORT, SQE(REMOVE, .flags = STAGE_SQE_CONTAINER), "box", 3)->cqe.res);
}

TEST_F(requests, option_records_reach_the_server)
{
	const struct stage_sqe open = SQE(OPEN, .value = self->talk.info.features);
	const struct {
		struct stage_map_record map;
		struct stage_field_record field;
		struct stage_option_record option;
		uint64_t value;
	} args = { { "options", .nr_fields = 1 }, { .dtype = STAGE_INT8 }, { 9999, 8 }, 1 };

	EXPECT_TRUE(open.value & STAGE_FEAT_MAP_OPTIONS);
	EXPECT_TRUE(
		strstr(ASK_WITH(PORT, open, &args, sizeof(args))->text, "9999 is not an option"));
	EXPECT_EQ(0, ASK_WITH(PORT, open, &args, offsetof(typeof(args), option))->cqe.res);
}

TEST_F(requests, open_waits_for_a_map_and_holds_up_nothing)
{
	send_open(_metadata, PORT, "late", SQE(OPEN, .user_data = 1));
	EXPECT_NEXT(PORT, 1, -ENOENT);
	send_open(_metadata, PORT, "late", SQE(OPEN, .user_data = 2, .flags = STAGE_SQE_WAIT));
	EXPECT_EQ(0, PUT(1, 10));
	NUMBERS(self->talk.ctx, "late");
	EXPECT_NEXT(PORT, 2, 0);
	EXPECT_EQ(1, ASK_WITH(PORT, SQE(REMOVE), "late", 4)->cqe.res);
}

TEST_F(requests, put_get_pop)
{
	const struct number_put sent = number_put(HANDLE, -7, 70);
	const struct completion *done;

	EXPECT_EQ(0, PUT(-7, 70));
	EXPECT_EQ(-EEXIST, PUT(-7, 71));
	done = ASK(PORT, SQE(GET, .map = HANDLE, .key = -7, .fields = 1));
	EXPECT_EQ(STAGE_OP_GET, done->cqe.opcode);
	EXPECT_EQ(1, done->cqe.nr_tensors);
	EXPECT_EQ(0, memcmp(&sent.args, &done->number, sizeof(sent.args)));
	done = ASK(PORT, POP(.flags = STAGE_SQE_ANY_KEY));
	EXPECT_EQ(-7, done->cqe.key);
	EXPECT_EQ(70, done->number.values[0]);
	EXPECT_EQ(-EAGAIN, ASK(PORT, POP(.key = -7, .flags = STAGE_SQE_NOWAIT))->cqe.res);
}

TEST_F(requests, fields_come_and_go_one_by_one)
{
	struct stage_map *pairs = NUMBERS(self->talk.ctx, "pairs", .nr_fields = 2);
	struct number_put put = number_put(open_by_name(_metadata, PORT, "pairs"), 0, 21);
	const struct completion *done;

	put.sqe.flags = STAGE_SQE_ANY_KEY;
	put.sqe.fields = 2;
	put.args.record.field = 1;
	for (int key = 0; key < 2; key++)
		EXPECT_EQ(key, ASK_WITH(PORT, put.sqe, &put.args, sizeof(put.args))->cqe.key);
	ASSERT_OK(stage_put(pairs, 1, &NUMBER(20), 1, OPTS(STAGE_FIELDS(0))));
	done = ASK(PORT, SQE(POP, .map = put.sqe.map, .key = 1, .fields = 2));
	EXPECT_EQ(0, memcmp(&put.args, &done->number, sizeof(put.args)));
	EXPECT_EQ(20, number_pop(_metadata, pairs, 1, OPTS(STAGE_FIELDS(0))));
}

TEST_F(requests, the_largest_payload_travels_both_ways)
{
	static int64_t args[(96 << 10) / sizeof(int64_t)];
	size_t len = vector_args(args, self->talk.info.max_payload / sizeof(int64_t));
	const struct completion *done;

	ASSERT_EQ(0, ASK_WITH(PORT, SQE(PUT, .map = HANDLE, .fields = 1), args, len)->cqe.res);
	done = ASK(PORT, POP());
	ASSERT_EQ(len, done->cqe.arg_len);
	EXPECT_EQ(0, done->cqe.flags);
	EXPECT_EQ(0, memcmp(args, done->room, len));
}

TEST_F(requests, lease_nack_ack)
{
	const struct completion *done;
	uint64_t token;

	EXPECT_EQ(0, PUT(1, 10));
	done = ASK(PORT, SQE(LEASE, .map = HANDLE, .key = 1));
	EXPECT_EQ(1, done->lease.deliveries);
	EXPECT_EQ(0, done->lease.resv);
	EXPECT_EQ(10, done->leased.values[0]);
	token = done->lease.token;
	EXPECT_EQ(0, ASK(PORT, SQE(NACK, .map = HANDLE, .value = token))->cqe.res);
	EXPECT_EQ(-ESTALE, ASK(PORT, SQE(ACK, .map = HANDLE, .value = token))->cqe.res);
	done = ASK(PORT, LEASE_ANY);
	EXPECT_EQ(2, done->lease.deliveries);
	EXPECT_EQ(0, ASK(PORT, SQE(ACK, .map = HANDLE, .value = done->lease.token))->cqe.res);
	EXPECT_EQ(0, stage_size(MAP));
}

TEST_F(requests, a_lease_as_a_pop_takes_its_fields_and_can_be_undone)
{
	struct stage_map *pairs = NUMBERS(self->talk.ctx, "undone", .nr_fields = 2);
	const struct stage_sqe lease = SQE(LEASE, .map = open_by_name(_metadata, PORT, "undone"),
					   .key = 1, .fields = 2, .flags = STAGE_SQE_AS_POP);
	const struct stage_tensor pair[] = {
		NUMBER(10), { &(int64_t){ 11 }, STAGE_SHAPE(1), .dtype = STAGE_INT64 }
	};
	const struct completion *done;

	ASSERT_OK(stage_put(pairs, 1, pair, 2, NULL));
	for (int opcode = STAGE_OP_NACK; opcode >= STAGE_OP_ACK; opcode--) {
		struct stage_sqe end = { opcode, .map = lease.map };

		done = ASK(PORT, lease);
		ASSERT_EQ(0, done->cqe.res);
		EXPECT_EQ(1, done->cqe.nr_tensors);
		EXPECT_EQ(1, done->leased.record.field);
		EXPECT_EQ(11, done->leased.values[0]);
		end.value = done->lease.token;
		EXPECT_EQ(0, ASK(PORT, end)->cqe.res);
	}
	EXPECT_EQ(10,
		  number_pop(_metadata, pairs, 1, OPTS(STAGE_FIELDS(0), .flags = STAGE_NOWAIT)));
	EXPECT_EQ(0, stage_size(pairs));
}

TEST_F(requests, a_nack_needs_no_map)
{
	uint64_t token;

	EXPECT_EQ(0, PUT(1, 10));
	token = ASK(PORT, LEASE_ANY)->lease.token;
	EXPECT_EQ(-EINVAL, ASK(PORT, SQE(ACK, .value = token))->cqe.res);
	EXPECT_EQ(0, ASK(PORT, SQE(NACK, .value = token))->cqe.res);
	EXPECT_EQ(-ESTALE, ASK(PORT, SQE(NACK, .value = token))->cqe.res);
	EXPECT_EQ(10, number_pop(_metadata, MAP, 1, NOWAIT));
}

TEST_F(requests, close_gives_back_more_leases_than_the_ring_holds_and_only_its_own)
{
	struct stage_map *many = NUMBERS(self->talk.ctx, "many");
	uint32_t kept = open_by_name(_metadata, PORT, "many");

	HANDLE = open_by_name(_metadata, PORT, "many");
	for (int key = 0; key < 300; key++) {
		ASSERT_OK(stage_put(many, key, &NUMBER(key), 1, NULL));
		ASSERT_EQ(0,
			  ASK(PORT, SQE(LEASE, .map = key ? HANDLE : kept, .key = key))->cqe.res);
	}
	EXPECT_EQ(0, ASK(PORT, SQE(CLOSE, .map = HANDLE))->cqe.res);
	EXPECT_EQ(1, map_stats(_metadata, many).leased_keys);
}

TEST_F(requests, close_cancels_and_gives_leases_back)
{
	EXPECT_EQ(0, PUT(1, 10));
	EXPECT_EQ(0, ASK(PORT, LEASE_ANY)->cqe.res);
	SEND(PORT, POP(.user_data = 1, .key = 1));
	SEND(PORT, SQE(CLOSE, .user_data = 2, .map = HANDLE));
	EXPECT_NEXT(PORT, 1, -ECANCELED);
	EXPECT_NEXT(PORT, 2, 0);
	EXPECT_EQ(10, number_pop(_metadata, MAP, 1, NOWAIT));
	EXPECT_NE(HANDLE, open_by_name(_metadata, PORT, "m"));
	EXPECT_EQ(-EINVAL, PUT(2, 20));
}

TEST_F(requests, release_gives_everything_back)
{
	EXPECT_EQ(0, PUT(1, 10));
	EXPECT_EQ(0, PUT(2, 20));
	EXPECT_EQ(0, ASK(PORT, LEASE_ANY)->cqe.res);
	SEND(PORT, LEASE_ANY);
	SEND(PORT, POP(.key = 1));
	send_open(_metadata, PORT, "m", SQE(OPEN));
	send_open(_metadata, PORT, "never", SQE(OPEN, .flags = STAGE_SQE_WAIT));
	port_close(PORT);
	PORT = NULL;
	EXPECT_EQ(1, map_stats(_metadata, MAP).handles);
	EXPECT_EQ(10, number_pop(_metadata, MAP, 1, NOWAIT));
	EXPECT_EQ(20, number_pop(_metadata, MAP, 2, NOWAIT));
}

TEST_F(requests, cancel_by_user_data_and_all)
{
	for (int i = 0; i < 4; i++)
		SEND(PORT, POP(.user_data = i / 2, .key = i));
	SEND(PORT, SQE(CANCEL, .user_data = 7, .value = 1));
	EXPECT_NEXT(PORT, 1, -ECANCELED);
	EXPECT_NEXT(PORT, 1, -ECANCELED);
	EXPECT_NEXT(PORT, 7, 2);
	EXPECT_EQ(-ENOENT, ASK(PORT, SQE(CANCEL, .value = 1))->cqe.res);
	SEND(PORT, SQE(CANCEL, .user_data = 8, .flags = STAGE_SQE_ALL));
	EXPECT_NEXT(PORT, 0, -ECANCELED);
	EXPECT_NEXT(PORT, 0, -ECANCELED);
	EXPECT_NEXT(PORT, 8, 2);
}

TEST_F(requests, deadlines_end_waits)
{
	uint64_t soon = stage_deadline(20 * STAGE_MSEC);

	EXPECT_EQ(-ETIMEDOUT, ASK(PORT, POP(.deadline = soon))->cqe.res);
	EXPECT_GE(stage_deadline(0), soon);
	send_open(_metadata, PORT, "never", SQE(OPEN, .flags = STAGE_SQE_WAIT, .deadline = soon));
	EXPECT_NEXT(PORT, 0, -ETIMEDOUT);
}

TEST_F(requests, clear_finish_abort_reset_remove)
{
	const struct completion *done;

	EXPECT_EQ(0, PUT(1, 10));
	EXPECT_EQ(0, ASK(PORT, SQE(CLEAR, .map = HANDLE))->cqe.res);
	EXPECT_EQ(0, ASK(PORT, SQE(FINISH, .map = HANDLE))->cqe.res);
	EXPECT_EQ(-EPIPE, ASK(PORT, POP(.key = 1))->cqe.res);
	EXPECT_EQ(0, ASK(PORT, SQE(RESET, .map = HANDLE))->cqe.res);
	EXPECT_EQ(0, PUT(1, 10));
	EXPECT_EQ(0, ASK_WITH(PORT, SQE(ABORT, .map = HANDLE), "disk on fire", 12)->cqe.res);
	done = ASK(PORT, POP(.key = 1));
	EXPECT_EQ(-ECONNABORTED, done->cqe.res);
	EXPECT_TRUE(strstr(done->text, "disk on fire"));
	EXPECT_EQ(1, ASK_WITH(PORT, SQE(REMOVE), "m", 1)->cqe.res);
	EXPECT_EQ(-EIDRM, PUT(2, 20));
}

TEST_F(requests, stat_by_request)
{
	const struct completion *done;

	EXPECT_EQ(0, PUT(1, 10));
	done = ASK(PORT, SQE(STAT, .map = HANDLE, .key = STAGE_STAT_MAP));
	EXPECT_EQ(sizeof(done->map_stats), done->cqe.arg_len);
	EXPECT_EQ(1, done->map_stats.puts);
	done = ASK(PORT, SQE(STAT, .key = STAGE_STAT_SERVER));
	EXPECT_EQ(server_stats(_metadata, self->talk.ctx).pid, done->server_stats.pid);
	done = ASK(PORT, SQE(STAT, .key = STAGE_STAT_SERVER, .value = done->cqe.value));
	EXPECT_EQ(0, done->cqe.res);
	EXPECT_EQ(0, done->cqe.arg_len);
}

TEST_F(requests, stat_by_ioctl_walks_every_kind)
{
	static const uint32_t sizes[] = {
		sizeof(struct stage_server_stats), sizeof(struct stage_ring_stats),
		sizeof(struct stage_map_stats),	   sizeof(struct stage_pool_stats),
		sizeof(struct stage_holder_stats), sizeof(struct stage_wait_stats),
		sizeof(struct stage_device_stats),
	};

	EXPECT_EQ(0, PUT(1, 10));
	SEND(PORT, POP(.key = 2));
	for (uint32_t kind = 0; kind <= STAGE_STAT_DEVICE; kind++) {
		struct stage_chardev_stat stat = { .kind = kind };

		ASSERT_EQ(0, port_ioctl(PORT, STAGE_IOC_STAT, &stat));
		EXPECT_EQ(sizes[kind], stat.len);
		EXPECT_EQ(0, memcmp(&sizes[kind], stat.record, sizeof(sizes[kind])));
		while (stat.len)
			ASSERT_EQ(0, port_ioctl(PORT, STAGE_IOC_STAT, &stat));
	}
}

TEST_F(requests, several_entries_a_call)
{
	const struct {
		struct number_put put;
		struct stage_sqe pop, nop;
	} batch = { number_put(HANDLE, 1, 10), POP(.user_data = 1, .key = 1),
		    SQE(NOP, .user_data = 2) };
	struct {
		struct stage_cqe put, pop;
		struct number_args number;
		struct stage_cqe nop;
	} done;

	ASSERT_EQ(sizeof(batch), port_write(PORT, &batch, sizeof(batch)));
	ASSERT_EQ(sizeof(done), port_read(PORT, &done, sizeof(done)));
	EXPECT_EQ(STAGE_OP_PUT, done.put.opcode);
	EXPECT_EQ(1, done.pop.user_data);
	EXPECT_EQ(10, done.number.values[0]);
	EXPECT_EQ(2, done.nop.user_data);
}

TEST_F(requests, a_full_file_takes_cancels_and_holds_up_no_other)
{
	const uint32_t entries = self->talk.info.entries;
	struct port *other = port_open(_metadata, O_RDWR | O_NONBLOCK);
	struct stage_sqe pops[65];
	struct stage_cqe cqes[129];

	for (uint32_t i = 0; i < 65; i++)
		pops[i] = POP(.user_data = i, .key = i);
	EXPECT_EQ(POLLOUT, port_poll(PORT));
	EXPECT_EQ(entries * sizeof(*pops), port_write(PORT, pops, sizeof(pops)));
	EXPECT_EQ(0, port_poll(PORT));
	EXPECT_EQ(-EAGAIN, port_write(PORT, pops, sizeof(*pops)));
	EXPECT_EQ(-EAGAIN, port_read(PORT, cqes, sizeof(cqes)));
	EXPECT_EQ(0, ASK(other, SQE(NOP))->cqe.res);
	port_close(other);

	for (uint32_t i = 0; i < entries; i++)
		SEND(PORT, SQE(CANCEL, .value = i));
	EXPECT_EQ(-EAGAIN, port_write(PORT, &SQE(CANCEL), sizeof(*pops)));
	EXPECT_EQ(POLLIN, port_poll(PORT));
	EXPECT_EQ(2 * entries * sizeof(*cqes), port_read(PORT, cqes, sizeof(cqes)));
	EXPECT_EQ(POLLOUT, port_poll(PORT));
}
