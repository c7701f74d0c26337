/* What the machine allows: a bare locked table, the kernel's wake-up, and memcpy(). */
#include <liburing.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "measure.h"

#define CAPACITY 1024
#define SLOTS	 4096
#define END_KEY	 (-1)

#define COPY_BYTES   (64 * MiB)
#define COPY_BUFFERS 4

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
	memcpy(item, &stamp, sizeof(stamp));
	pthread_mutex_lock(&table.lock);
	while (table.size >= CAPACITY)
		pthread_cond_wait(&table.not_full, &table.lock);
	table.slots[key % SLOTS] = item;
	table.size++;
	pthread_cond_broadcast(&table.not_empty);
	pthread_mutex_unlock(&table.lock);
}

static int64_t table_pop(int64_t key)
{
	int64_t stamp;
	char *item;

	pthread_mutex_lock(&table.lock);
	while (!(item = table.slots[key % SLOTS]))
		pthread_cond_wait(&table.not_empty, &table.lock);
	table.slots[key % SLOTS] = NULL;
	table.size--;
	pthread_cond_broadcast(&table.not_full);
	pthread_mutex_unlock(&table.lock);
	memcpy(&stamp, item, sizeof(stamp));
	free(item);
	return stamp;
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
	for (int64_t key = 0, stamp; (stamp = table_pop(key)) != END_KEY; key++) {
		require(stamp == key, "an item arrived under the wrong key");
		meter_add(&meter, 1);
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

static void run_memcpy(const void *unused)
{
	char *from = warm_alloc(COPY_BUFFERS * COPY_BYTES);
	char *to = warm_alloc(COPY_BUFFERS * COPY_BYTES);
	struct meter meter = meter_start();

	while (meter_running()) {
		size_t offset = meter.items % COPY_BUFFERS * COPY_BYTES;

		memcpy(to + offset, from + offset, COPY_BYTES);
		/* Nothing reads the copy, so the compiler could otherwise drop it. */
		__asm__ volatile("" : : "r"(to) : "memory");
		meter_add(&meter, 1);
	}
	meter_report(&meter, COPY_BYTES);
	free(from);
	free(to);
}

const struct bench_case bench_cases[] = {
	{ "condvar", run_condvar },
	{ "wake", run_wake },
	{ "memcpy_64m", run_memcpy },
	{ NULL },
};
