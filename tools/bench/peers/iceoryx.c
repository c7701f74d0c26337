/* iceoryx's zero-copy publish and subscribe, with a producer that blocks. RouDi must be running. */
#include <stdbool.h>
#include <stdint.h>
#include <unistd.h>

#include <iceoryx_binding_c/api.h>

#include "link.h"

const struct bench_case bench_cases[] = {
	{ "polling_64", LINK(ITEM_BYTES, 256) },
	{ "waitset_64", LINK(ITEM_BYTES, 256, .sleep = true) },
	{ "polling_64k", LINK(64 * KiB, 64) },
	{ "waitset_64k", LINK(64 * KiB, 64, .sleep = true) },
	{ "latency", LINK(ITEM_BYTES, 256, .ping = true) },
	{ NULL },
};

static iox_pub_storage_t publisher_storage;
static iox_sub_storage_t subscriber_storage;
static iox_ws_storage_t waitset_storage;
static iox_pub_t publisher;
static iox_sub_t subscriber;
static iox_ws_t waitset;

void link_open(const struct link *link)
{
	static const char *const names[] = { "libstage-bench-producer", "libstage-bench-consumer" };
	iox_pub_options_t publishing;
	iox_sub_options_t subscribing;

	iox_set_loglevel(Iceoryx_LogLevel_Warn);
	iox_runtime_init(names[link->consumer]);

	iox_pub_options_init(&publishing);
	publishing.subscriberTooSlowPolicy = ConsumerTooSlowPolicy_WAIT_FOR_CONSUMER;
	publisher = iox_pub_init(&publisher_storage, "bench", names[link->consumer], "data",
				 &publishing);

	iox_sub_options_init(&subscribing);
	subscribing.queueCapacity = link->spec.depth;
	subscribing.queueFullPolicy = QueueFullPolicy_BLOCK_PRODUCER;
	subscriber = iox_sub_init(&subscriber_storage, "bench", names[!link->consumer], "data",
				  &subscribing);

	if (link->spec.sleep) {
		waitset = iox_ws_init(&waitset_storage);
		require(iox_ws_attach_subscriber_state(waitset, subscriber,
						       SubscriberState_HAS_DATA, 0,
						       NULL) == WaitSetResult_SUCCESS,
			"cannot attach to a waitset");
	}
	while (!iox_pub_has_subscribers(publisher) ||
	       iox_sub_get_subscription_state(subscriber) != SubscribeState_SUBSCRIBED)
		usleep(1000);
}

void link_send(struct link *link, enum link_tag tag)
{
	uint8_t *bytes;
	void *chunk;

	if (iox_pub_loan_chunk(publisher, &chunk, link->spec.bytes) != AllocationResult_SUCCESS)
		die("cannot borrow a chunk");
	bytes = chunk;
	bytes[0] = bytes[link->spec.bytes - 1] = tag;
	iox_pub_publish_chunk(publisher, chunk);
	link->sent++;
}

enum link_tag link_receive(struct link *link)
{
	const void *chunk;
	enum link_tag tag;

	while (iox_sub_take_chunk(subscriber, &chunk) != ChunkReceiveResult_SUCCESS) {
		iox_notification_info_t info;
		uint64_t missed;

		if (waitset)
			iox_ws_wait(waitset, &info, 1, &missed);
	}
	tag = link_touch(link, chunk);
	iox_sub_release_chunk(subscriber, chunk);
	return tag;
}

void link_close(const struct link *link)
{
	if (waitset)
		iox_ws_deinit(waitset);
	iox_sub_deinit(subscriber);
	iox_pub_deinit(publisher);
}
