/* Two channels that one thread drives, so that either can end at a chosen step of the other. */
#include <poll.h>
#include <stdlib.h>

#include "net/pair.h"
#include "net/ucx/channel.h"
#include "net/wire/control.h"

#define SMALL 8

struct end {
	struct channel channel;
	char address[CONTROL_MAX_BODY], greeting[SMALL];
	struct transfer sends, receive;
	uint64_t next_tag;
};

FIXTURE(channels)
{
	struct end leaver, stayer;
};

FIXTURE_SETUP(channels)
{
	struct pair pair;

	pair_begin(_metadata, &pair, "ucx");
	setenv("UCX_TCP_SNDBUF", "8k", 1);
	ASSERT_NULL(stage_net_module.attach(&net_library));
}

FIXTURE_TEARDOWN(channels)
{
}

static void open_end(TH_CASE, struct end *end)
{
	*end = (struct end){ .receive.pending = 1 };
	/* UCX_NET_DEVICES is set, so no socket is needed to choose an interface. */
	ASSERT_OK(channel_open(&end->channel, -1, CHANNEL_TCP_ONLY));
	ASSERT_LT(0, channel_address(&end->channel, end->address, sizeof(end->address)));
}

static void send_bytes(struct end *end, size_t size)
{
	static const char bytes[EAGER_LIMIT + 1];

	end->sends.pending++;
	channel_send(&end->channel, end->next_tag++, bytes, size, &end->sends);
}

/* Makes progress, or waits a little for the kernel or for UCX's own thread. */
static void step(struct end *end)
{
	if (!channel_progress(&end->channel) && channel_arm(&end->channel))
		poll(&(struct pollfd){ end->channel.fd, POLLIN }, 1, 1);
}

static void greet(TH_CASE, struct end *end, const struct end *other)
{
	ASSERT_OK(channel_connect(&end->channel, other->address));
	channel_recv(&end->channel, 0, end->greeting, SMALL, &end->receive);
	send_bytes(end, SMALL);
}

static void connect_ends(TH_CASE, struct end *a, struct end *b)
{
	open_end(_metadata, a);
	open_end(_metadata, b);
	greet(_metadata, a, b);
	greet(_metadata, b, a);
	while (a->receive.pending || b->receive.pending) {
		step(a);
		step(b);
	}
}

/* Leaves the stayer's socket full, with a message half sent. */
static void connect_and_fill(TH_CASE, FIXTURE_DATA(channels) *self, size_t size)
{
	connect_ends(_metadata, &self->leaver, &self->stayer);
	send_bytes(&self->stayer, SMALL);
	for (int i = 0; i < 4; i++) {
		step(&self->leaver);
		step(&self->stayer);
	}
	for (unsigned int before = self->stayer.sends.pending;
	     self->stayer.sends.pending <= before;)
		send_bytes(&self->stayer, size);
}

/* The stayer has input to read first, so it is a send that meets the hang-up. */
static void leave(TH_CASE, FIXTURE_DATA(channels) *self)
{
	send_bytes(&self->leaver, SMALL);
	channel_close(&self->leaver.channel);
	while (!self->stayer.channel.failure)
		step(&self->stayer);
	EXPECT_EQ(-ECONNRESET, channel_check(&self->stayer.channel));
	channel_close(&self->stayer.channel);
}

/* In these, Debian's UCX has assertions that catch what other builds would do to their heap. */
TEST_F(channels, survive_a_reset_during_a_send)
{
	setenv("UCX_ZCOPY_THRESH", "1k", 1);
	connect_and_fill(_metadata, self, EAGER_LIMIT);
	leave(_metadata, self);
}

TEST_F(channels, survive_a_hang_up_while_their_first_large_message_waits)
{
	for (size_t size = 1000; size <= 4000; size += 1000) {
		connect_and_fill(_metadata, self, size);
		send_bytes(&self->stayer, EAGER_LIMIT + 1);
		for (int i = 0; i < 16; i++)
			step(&self->leaver);
		leave(_metadata, self);
	}
}

/* With or without a send of its own, and before, after or once it knows of the other's end. */
TEST_F(channels, survive_a_close_just_after_the_greeting)
{
	for (int how = 0; how < 6; how++) {
		connect_ends(_metadata, &self->leaver, &self->stayer);
		send_bytes(&self->stayer, SMALL);
		step(&self->stayer);
		if (how & 1)
			send_bytes(&self->leaver, SMALL);
		if (how >= 2)
			channel_close(&self->stayer.channel);
		while (how >= 4 && !self->leaver.channel.failure)
			step(&self->leaver);
		channel_close(&self->leaver.channel);
		channel_close(&self->stayer.channel);
	}
}

TEST_HARNESS_MAIN
