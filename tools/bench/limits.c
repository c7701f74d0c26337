/* What the machine allows: a bare locked table, the kernel's wake-up, and a bare ring. */
#include <liburing.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "item.h"

#define SLOTS 4096

/* It has no dtypes, shapes, deadlines or hashing, so it is a ceiling for maps of its design. */
static struct {
	pthread_mutex_t lock;
	pthread_cond_t not_empty, not_full;
	int size;
	char *slots[SLOTS];
} table = { PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER };

static void table_put(int64_t key, int64_t stamp)
{
	char *item = malloc(ITEM_BYTES);

	if (!item)
		die("out of memory");
	item_write(item, ITEM_BYTES, stamp);
	pthread_mutex_lock(&table.lock);
	while (table.size >= DEPTH)
		pthread_cond_wait(&table.not_full, &table.lock);
	table.slots[key % SLOTS] = item;
	table.size++;
	pthread_cond_broadcast(&table.not_empty);
	pthread_mutex_unlock(&table.lock);
}

static char *table_pop(int64_t key)
{
	char *item;

	pthread_mutex_lock(&table.lock);
	while (!(item = table.slots[key % SLOTS]))
		pthread_cond_wait(&table.not_empty, &table.lock);
	table.slots[key % SLOTS] = NULL;
	table.size--;
	pthread_cond_broadcast(&table.not_full);
	pthread_mutex_unlock(&table.lock);
	return item;
}

static void *table_fill(void *unused)
{
	int64_t key = 0;

	for (; meter_running(); key++)
		table_put(key, key);
	table_put(key, END_KEY);
	return NULL;
}

static void run_condvar(const void *unused)
{
	struct meter meter = meter_start();
	pthread_t producer;

	require(!pthread_create(&producer, NULL, table_fill, NULL), "cannot start a thread");
	for (bool more = true; more;) {
		char *item = table_pop(meter.items);

		more = items_take(item, 1, &meter);
		free(item);
	}
	pthread_join(producer, NULL);
	meter_report(&meter, ITEM_BYTES);
}

/* One of two processes, each on a CPU of its own, that sleep in io_uring on an eventfd. */
struct sleeper {
	struct io_uring uring;
	int own_bell, other_bell;
};

enum {
	RING_AGAIN = 1,
	RING_LAST
};

static void sleeper_init(struct sleeper *sleeper, const int bells[2], int index)
{
	int ret = -1;

	pin_to_cpu(index);
	sleeper->own_bell = bells[index];
	sleeper->other_bell = bells[!index];
#ifdef IORING_SETUP_DEFER_TASKRUN
	ret = io_uring_queue_init(8, &sleeper->uring,
				  IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN);
#endif
	require(!ret || !io_uring_queue_init(8, &sleeper->uring, 0), "io_uring is not available");
}

static eventfd_t sleep_until_rung(struct sleeper *sleeper)
{
	struct io_uring_cqe *cqe;
	eventfd_t value = 0;

	io_uring_prep_read(io_uring_get_sqe(&sleeper->uring), sleeper->own_bell, &value,
			   sizeof(value), 0);
	io_uring_submit_and_wait(&sleeper->uring, 1);
	if (io_uring_wait_cqe(&sleeper->uring, &cqe) || cqe->res != sizeof(value))
		die("cannot read an eventfd");
	io_uring_cqe_seen(&sleeper->uring, cqe);
	return value;
}

static void ring_and_sleep(void *arg)
{
	struct sleeper *sleeper = arg;

	eventfd_write(sleeper->other_bell, RING_AGAIN);
	sleep_until_rung(sleeper);
}

static void run_wake(const void *unused)
{
	const int bells[2] = { eventfd(0, 0), eventfd(0, 0) };
	pid_t child = child_start();
	struct sleeper sleeper;

	sleeper_init(&sleeper, bells, !child);
	if (!child) {
		while (sleep_until_rung(&sleeper) == RING_AGAIN)
			eventfd_write(sleeper.other_bell, RING_AGAIN);
		_exit(0);
	}
	measure_latency(ring_and_sleep, &sleeper);
	eventfd_write(sleeper.other_bell, RING_LAST);
	child_wait(child);
	io_uring_queue_exit(&sleeper.uring);
}

/* Slots in shared memory that two polling processes write and read in place. */
struct bare_ring {
	_Alignas(128) _Atomic int64_t written;
	_Alignas(128) _Atomic int64_t read;
	_Alignas(4096) char slots[LARGE_DEPTH][LARGE_BYTES];
};

static void bare_ring_fill(struct bare_ring *ring)
{
	for (int64_t key = 0; meter_running(); key++) {
		while (key - ring->read == LARGE_DEPTH && meter_running())
			relax();
		if (!meter_running())
			break;
		item_write(ring->slots[key % LARGE_DEPTH], LARGE_BYTES, key);
		ring->written = key + 1;
	}
}

static void run_bare_ring(const void *unused)
{
	struct bare_ring *ring = shared_alloc(sizeof(*ring));
	pid_t child = child_start();
	struct meter meter = meter_start();

	if (!child) {
		bare_ring_fill(ring);
		_exit(0);
	}
	for (int64_t key = 0; meter_running(); key++) {
		while (ring->written == key)
			relax();
		item_check(ring->slots[key % LARGE_DEPTH], LARGE_BYTES, key);
		ring->read = key + 1;
		meter_add(&meter, 1);
	}
	child_wait(child);
	meter_report(&meter, LARGE_BYTES);
}

const struct bench_case bench_cases[] = {
	{ "condvar", run_condvar },
	{ "wake", run_wake },
	{ "bare_ring", run_bare_ring },
	{ NULL },
};
