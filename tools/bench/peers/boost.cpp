/* Boost's queues in shared memory: Lockfree's single-producer ring, and Interprocess's queue. */
#include <array>
#include <boost/interprocess/ipc/message_queue.hpp>
#include <boost/lockfree/spsc_queue.hpp>
#include <string>
#include <unistd.h>

extern "C" {
#include "../item.h"
}

namespace ipc = boost::interprocess;

using Item = std::array<int64_t, ITEM_BYTES / sizeof(int64_t)>;
using Ring = boost::lockfree::spsc_queue<Item, boost::lockfree::capacity<DEPTH>>;

static Ring *ring_new()
{
	return new (shared_alloc(sizeof(Ring))) Ring;
}

static void ring_push(Ring *ring, const Item &item)
{
	while (!ring->push(item))
		relax();
}

static Item ring_pop(Ring *ring)
{
	Item item;

	while (!ring->pop(item))
		relax();
	return item;
}

/* Runs @produce in a child, and @consume here for as long as it returns true. */
template <class Produce, class Consume> static void stream(Produce produce, Consume consume)
{
	pid_t child = child_start();

	if (!child) {
		for (int64_t key = 0; produce(&key);)
			;
		_exit(0);
	}
	meter timed = meter_start();

	while (consume(&timed))
		;
	child_wait(child);
	meter_report(&timed, ITEM_BYTES);
}

static void run_ring(const void *)
{
	Ring *ring = ring_new();

	stream(
		[=](int64_t *key) {
			Item item;
			bool more = items_make(&item, 1, key);

			ring_push(ring, item);
			return more;
		},
		[=](meter *timed) { return items_take(ring_pop(ring).data(), 1, timed); });
}

struct Echo {
	Ring *there, *back;
	int64_t key;
};

static void round_trip(void *arg)
{
	Echo *echo = static_cast<Echo *>(arg);
	Item item;

	item_write(&item, ITEM_BYTES, echo->key);
	ring_push(echo->there, item);
	item_check(ring_pop(echo->back).data(), ITEM_BYTES, echo->key++);
}

static void run_ring_latency(const void *)
{
	Echo echo = { ring_new(), ring_new(), 0 };
	pid_t child = child_start();

	if (!child) {
		for (Item item; (item = ring_pop(echo.there))[0] != END_KEY;) {
			item_check(&item, ITEM_BYTES, echo.key++);
			ring_push(echo.back, item);
		}
		_exit(0);
	}
	measure_latency(round_trip, &echo);
	ring_push(echo.there, Item{ END_KEY });
	child_wait(child);
}

/* Each message has @nr items. */
template <size_t nr> static void run_queue(const void *)
{
	const std::string name = "stage-bench-" + std::to_string(getpid());
	ipc::message_queue queue(ipc::create_only, name.c_str(), DEPTH / nr, nr * ITEM_BYTES);
	Item items[nr];

	/* The mapping stays, and the child inherits it. */
	ipc::message_queue::remove(name.c_str());
	stream(
		[&](int64_t *key) {
			bool more = items_make(items, nr, key);

			queue.send(items, sizeof(items), 0);
			return more;
		},
		[&](meter *timed) {
			unsigned int priority;
			size_t bytes;

			queue.receive(items, sizeof(items), bytes, priority);
			return items_take(items, bytes / ITEM_BYTES, timed);
		});
}

const bench_case bench_cases[] = {
	{ "spsc", run_ring, nullptr },
	{ "spsc_latency", run_ring_latency, nullptr },
	{ "boost_queue", run_queue<1>, nullptr },
	{ "boost_queue_batches", run_queue<BATCH>, nullptr },
	{},
};
