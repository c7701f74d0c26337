/* A thread that keeps taking the server's lock holds no other up for long. */
#include <pthread.h>

#include "server/sched/poll.h"
#include "slices.h"

static void *take_lock(void *arg)
{
	struct server *server = arg;

	server_lock(server);
	server->refused++;
	server_unlock(server);
	return NULL;
}

TEST_F(slices, a_thread_that_has_waited_long_gets_the_lock_next)
{
	for (int round = 1; round <= 20; round++) {
		pthread_t thread;

		server_lock(self->server);
		ASSERT_EQ(0, pthread_create(&thread, NULL, take_lock, self->server));
		WAIT_UNTIL(load_relaxed(&self->server->lock_promised));
		server_unlock(self->server);
		server_lock(self->server);
		EXPECT_EQ(round, self->server->refused);
		server_unlock(self->server);
		pthread_join(thread, NULL);
	}
}

TEST_F(slices, such_a_thread_cuts_the_holders_slice_short)
{
	struct slice *slice = &self->server->slice;
	pthread_t thread;

	server_lock(self->server);
	ASSERT_EQ(0, pthread_create(&thread, NULL, take_lock, self->server));
	WAIT_UNTIL(load_relaxed(&slice->cut_short));
	while (slice_step(slice))
		;
	EXPECT_EQ(SLICE_SHORT, slice->spent);
	server_unlock(self->server);
	server_lock(self->server);
	while (slice_step(slice))
		;
	EXPECT_EQ(SLICE_STEPS, slice->spent);
	server_unlock(self->server);
	pthread_join(thread, NULL);
}

struct hog {
	struct server *server;
	bool began, stop;
	unsigned int holds; /* that another thread has had to sit out */
};

static void *hog_lock(void *arg)
{
	struct hog *hog = arg;

	while (!load_relaxed(&hog->stop)) {
		server_lock(hog->server);
		store_relaxed(&hog->began, true);
		WAIT_UNTIL(load_relaxed(&hog->server->lock_promised) || load_relaxed(&hog->stop));
		hog->holds += !load_relaxed(&hog->stop);
		server_unlock(hog->server);
	}
	return NULL;
}

/* Its deadlines wait meanwhile. */
TEST_F(slices, the_servers_thread_stops_spinning_behind_long_holds)
{
	for (int round = 0; round < 20; round++) {
		struct hog hog = { self->server };
		pthread_t thread;

		self->server->spin = (struct spin){ 0 };
		self->server->polling.wanted = true;
		ASSERT_EQ(0, pthread_create(&thread, NULL, hog_lock, &hog));
		WAIT_UNTIL(load_relaxed(&hog.began));
		poll_on_thread(self->server);
		store_relaxed(&hog.stop, true);
		pthread_join(thread, NULL);
		ASSERT_GE(2, hog.holds);
	}
}

TEST_HARNESS_MAIN
