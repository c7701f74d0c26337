/*
 * RPUSH and BLMPOP of many items at a time, through redis.sock in the current folder. A Redis list
 * has no bound, so the producer polls its length to keep to the depth.
 */
#include <hiredis/hiredis.h>
#include <unistd.h>

#include "../item.h"

#define PER_COMMAND 128

static redisContext *redis;

static redisReply *checked(redisReply *reply, int type)
{
	if (!reply)
		die(redis->errstr);
	require(reply->type == type, "Redis gave an unexpected reply");
	return reply;
}

static long long integer_of(redisReply *reply)
{
	long long value = checked(reply, REDIS_REPLY_INTEGER)->integer;

	freeReplyObject(reply);
	return value;
}

static void produce(void)
{
	const char *words[PER_COMMAND + 2] = { "RPUSH", "items" };
	size_t sizes[PER_COMMAND + 2] = { 5, 5 };
	char items[PER_COMMAND][ITEM_BYTES];
	int64_t key = 0;

	for (int i = 0; i < PER_COMMAND; i++) {
		words[i + 2] = items[i];
		sizes[i + 2] = ITEM_BYTES;
	}
	for (bool more = true; more;) {
		long long length;

		more = items_make(items, PER_COMMAND, &key);
		length = integer_of(redisCommandArgv(redis, PER_COMMAND + 2, words, sizes));
		for (; length > DEPTH; length = integer_of(redisCommand(redis, "LLEN items")))
			usleep(20);
	}
}

static void consume(void)
{
	struct meter meter = meter_start();

	for (bool more = true; more;) {
		redisReply *reply =
			redisCommand(redis, "BLMPOP 0 1 items LEFT COUNT %d", PER_COMMAND);
		const redisReply *items = checked(reply, REDIS_REPLY_ARRAY)->element[1];

		for (size_t i = 0; i < items->elements; i++) {
			require(items->element[i]->len == ITEM_BYTES,
				"an item arrived with the wrong size");
			more = items_take(items->element[i]->str, 1, &meter);
		}
		freeReplyObject(reply);
	}
	meter_report(&meter, ITEM_BYTES);
}

static void run_redis(const void *unused)
{
	pid_t child = child_start();

	redis = redisConnectUnix("redis.sock");
	if (!redis || redis->err)
		die("no server listens on redis.sock");
	redis->reader->maxbuf = 0;
	(child ? consume : produce)();
	redisFree(redis);
	if (!child)
		_exit(0);
	child_wait(child);
}

const struct bench_case bench_cases[] = {
	{ "redis", run_redis },
	{ NULL },
};
