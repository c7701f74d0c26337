/*
 * Pipelined RPUSH and BLPOP, through redis.sock in the current folder. A Redis list has no bound,
 * so the producer polls its length to keep to the depth.
 */
#include <hiredis/hiredis.h>
#include <unistd.h>

#include "link.h"

#define PIPELINE 128

const struct bench_case bench_cases[] = {
	{ "stream_64", LINK(ITEM_BYTES, 256) },
	{ NULL },
};

static redisContext *redis;

static redisReply *next_reply(int type)
{
	void *reply;

	if (redisGetReply(redis, &reply) != REDIS_OK)
		die(redis->errstr);
	require(((redisReply *)reply)->type == type, "Redis gave an unexpected reply");
	return reply;
}

static long long next_integer(void)
{
	redisReply *reply = next_reply(REDIS_REPLY_INTEGER);
	long long value = reply->integer;

	freeReplyObject(reply);
	return value;
}

void link_open(const struct link *link)
{
	redis = redisConnectUnix("redis.sock");
	if (!redis || redis->err)
		die("no server listens on redis.sock");
	redis->reader->maxbuf = 0;
}

void link_send(struct link *link, enum link_tag tag)
{
	long long length = 0;

	for (int i = 0; i < PIPELINE; i++)
		redisAppendCommand(redis, "RPUSH items %b", link->payloads[tag], link->spec.bytes);
	for (int i = 0; i < PIPELINE; i++)
		length = next_integer();
	while (length > link->spec.depth) {
		usleep(20);
		redisAppendCommand(redis, "LLEN items");
		length = next_integer();
	}
	link->sent += PIPELINE;
}

enum link_tag link_receive(struct link *link)
{
	enum link_tag tag = TAG_MORE;

	for (int i = 0; i < PIPELINE; i++)
		redisAppendCommand(redis, "BLPOP items 0");
	for (int i = 0; i < PIPELINE; i++) {
		redisReply *reply = next_reply(REDIS_REPLY_ARRAY);

		require((size_t)reply->element[1]->len == link->spec.bytes,
			"an item arrived with the wrong size");
		tag = link_touch(link, reply->element[1]->str);
		freeReplyObject(reply);
	}
	return tag;
}

void link_close(const struct link *link)
{
	redisFree(redis);
}
