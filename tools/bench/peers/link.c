#include <stdlib.h>
#include <unistd.h>

#include "link.h"

static void produce(struct link *link)
{
	while (meter_running())
		link_send(link, TAG_MORE);
	link_send(link, TAG_LAST);
}

static void consume(struct link *link)
{
	struct meter meter;

	link_receive(link);
	meter = meter_start();
	while (link_receive(link) != TAG_LAST)
		meter_add(&meter, link->received - meter.items);
	meter_report(&meter, link->spec.bytes);
}

static void round_trip(void *link)
{
	link_send(link, TAG_MORE);
	link_receive(link);
}

static void ping(struct link *link)
{
	measure_latency(round_trip, link);
	link_send(link, TAG_LAST);
}

static void answer(struct link *link)
{
	while (link_receive(link) != TAG_LAST)
		link_send(link, TAG_MORE);
}

/* Neither end closes before both are done, since a transport may drop what is still queued. */
static void run_end(struct link *link, _Atomic int64_t *totals)
{
	link_open(link);
	if (link->spec.ping)
		(link->consumer ? answer : ping)(link);
	else
		(link->consumer ? consume : produce)(link);
	totals[link->consumer] = link->consumer ? link->received : link->sent;
	while (!totals[!link->consumer])
		usleep(1000);
	link_close(link);
	require(totals[0] == totals[1], "what arrived is not what was sent");
}

void run_link(const void *spec)
{
	struct link link = { .spec = *(const struct link_spec *)spec };
	_Atomic int64_t *totals = shared_alloc(2 * sizeof(*totals));
	pid_t child = child_start();

	/* The end that reports is the parent. */
	link.consumer = link.spec.ping ? !child : !!child;
	for (int tag = 0; tag < NR_TAGS; tag++) {
		link.payloads[tag] = warm_alloc(link.spec.bytes);
		link.payloads[tag][0] = link.payloads[tag][link.spec.bytes - 1] = tag;
	}
	run_end(&link, totals);
	for (int tag = 0; tag < NR_TAGS; tag++)
		free(link.payloads[tag]);
	/* iceoryx signs off from its daemon in an exit handler. */
	if (!child)
		exit(0);
	child_wait(child);
}
