/*
 * The baseline: a bounded table with one mutex and two condition variables, between two threads.
 * It has no dtypes, shapes, deadlines or hashing, so it is a ceiling for maps of its design.
 */
#include <pthread.h>
#include <stdlib.h>

#include "bench.h"

#define SLOTS 4096

static struct {
	pthread_mutex_t lock;
	pthread_cond_t not_empty, not_full;
	int64_t items;
	int size;
	char *slots[SLOTS];
} table = { PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER };

static void *produce(void *unused)
{
	for (int64_t key = 0; key < table.items; key++) {
		char *item = malloc(ITEM_BYTES);

		if (!item)
			die("out of memory");
		item_stamp(item, key);
		pthread_mutex_lock(&table.lock);
		while (table.size >= CAPACITY)
			pthread_cond_wait(&table.not_full, &table.lock);
		table.slots[key % SLOTS] = item;
		table.size++;
		pthread_cond_broadcast(&table.not_empty);
		pthread_mutex_unlock(&table.lock);
	}
	return NULL;
}

static void consume(int64_t items)
{
	for (int64_t key = 0; key < items; key++) {
		char *item;

		pthread_mutex_lock(&table.lock);
		while (!(item = table.slots[key % SLOTS]))
			pthread_cond_wait(&table.not_empty, &table.lock);
		table.slots[key % SLOTS] = NULL;
		table.size--;
		pthread_cond_broadcast(&table.not_full);
		pthread_mutex_unlock(&table.lock);
		item_check(item, key);
		free(item);
	}
}

double condvar_threads(int64_t items)
{
	double start = seconds_now();
	pthread_t producer;

	table.items = items;
	if (pthread_create(&producer, NULL, produce, NULL))
		die("cannot start a thread");
	consume(items);
	pthread_join(producer, NULL);
	return seconds_now() - start;
}
