/*
 * Which requests may pass a payload that is still on its way.
 *
 * Requests start in the order that they came within each ring, and within each map. One that names
 * no map, such as a reset, keeps its place among all. So does an ack, which must not overtake the
 * put of its work's result. Under a carrier that keeps the order, only a cancel passes.
 */
#include "net/gateway/relay.h"

/* Where the job is counted while it is in line. */
static const uint32_t *line_of(const struct relay *relay, const struct job *job)
{
	const struct stage_sqe *sqe = job_sqe(job);
	const struct put_throttle *throttle = throttle_find(relay, sqe->map);

	if (sqe->opcode == STAGE_OP_CANCEL)
		return &relay->nr_cancels;
	return throttle ? &relay->nr_in_line[throttle->line] : &relay->nr_without_map;
}

void line_join(struct relay *relay, struct job *job)
{
	if (job->line)
		return;
	job->line = (uint32_t *)line_of(relay, job);
	++*job->line;
	job->ring->nr_in_line++;
}

void line_leave(struct job *job)
{
	if (!job->line)
		return;
	--*job->line;
	job->ring->nr_in_line--;
	job->line = NULL;
}

bool line_may_pass(const struct relay *relay, const struct job *job)
{
	const uint32_t *line = line_of(relay, job);
	unsigned int opcode = job_sqe(job)->opcode;

	if (job->ring->nr_in_line || job->message->nr_separate || opcode == STAGE_OP_ACK)
		return false;
	if (opcode == STAGE_OP_CANCEL)
		return true;
	if (relay->nr_without_map || relay->link->carrier->keeps_order)
		return false;
	return line == &relay->nr_without_map ? opcode == STAGE_OP_OPEN : !*line;
}
