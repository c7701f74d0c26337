/* Bare tagged messages, with receives posted ahead and both ends polling without a pause. */
#include <err.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include "hosts.h"

/* Messages in flight. More are no faster, and only take more of the cache. */
#define DEPTH 4

struct end {
	ucp_context_h context;
	ucp_worker_h worker;
	ucp_ep_h ep;
	void *buffers[DEPTH], *requests[DEPTH];
};

static void check(ucs_status_t status)
{
	if (status != UCS_OK)
		errx(1, "UCX: %s", ucs_status_string(status));
}

static void connect_ends(struct end *end, int sock)
{
	const ucp_params_t params = { .field_mask = UCP_PARAM_FIELD_FEATURES,
				      .features = UCP_FEATURE_TAG };
	static char other[8192];
	const ucp_ep_params_t ep_params = { .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
					    .address = (void *)other };
	ucp_address_t *own;
	size_t len;

	check(ucp_init(&params, NULL, &end->context));
	check(ucp_worker_create(end->context, &(ucp_worker_params_t){ 0 }, &end->worker));
	check(ucp_worker_get_address(end->worker, &own, &len));
	if (write(sock, own, len) < 0 || read(sock, other, sizeof(other)) <= 0)
		err(1, "cannot swap addresses");
	ucp_worker_release_address(end->worker, own);
	check(ucp_ep_create(end->worker, &ep_params, &end->ep));
	for (int i = 0; i < DEPTH; i++) {
		end->buffers[i] = aligned_alloc(getpagesize(), PAYLOAD);
		if (!end->buffers[i])
			err(1, "cannot allocate a buffer");
		payload_fill(end->buffers[i]);
	}
}

/* Returns the length of a receive. */
static size_t finish(struct end *end, void *request)
{
	ucp_tag_recv_info_t info = { 0 };

	if (!UCS_PTR_IS_PTR(request)) {
		check(UCS_PTR_STATUS(request));
		return 0;
	}
	while (ucp_request_check_status(request) == UCS_INPROGRESS)
		ucp_worker_progress(end->worker);
	check(ucp_request_test(request, &info));
	ucp_request_free(request);
	return info.length;
}

static void post_receive(struct end *end, uint64_t number)
{
	const ucp_request_param_t param = { .op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL };

	end->requests[number % DEPTH] = ucp_tag_recv_nbx(end->worker, end->buffers[number % DEPTH],
							 PAYLOAD, number, UINT64_MAX, &param);
}

/* An empty message ends the stream. Both processes end soon after, and take UCX with them. */
static double receive(int sock)
{
	static struct end end;
	struct meter meter = { 0 };
	size_t len;

	connect_ends(&end, sock);
	for (uint64_t number = 0; number < DEPTH; number++)
		post_receive(&end, number);
	for (uint64_t number = 0; (len = finish(&end, end.requests[number % DEPTH])); number++) {
		meter_add(&meter, end.buffers[number % DEPTH], len);
		post_receive(&end, number + DEPTH);
	}
	if (write(sock, "", 1) < 0)
		err(1, "cannot reach the sender");
	return meter_rate(&meter);
}

static void send_messages(int sock, uint64_t duration)
{
	const ucp_request_param_t param = { 0 };
	static struct end end;
	uint64_t number, deadline;

	connect_ends(&end, sock);
	deadline = stage_deadline(duration);
	for (number = 0; stage_deadline(0) < deadline; number++) {
		void *buffer = end.buffers[number % DEPTH];

		finish(&end, end.requests[number % DEPTH]);
		payload_stamp(buffer, number);
		end.requests[number % DEPTH] =
			ucp_tag_send_nbx(end.ep, buffer, PAYLOAD, number, &param);
	}
	for (int i = 0; i < DEPTH; i++)
		finish(&end, end.requests[i]);
	finish(&end, ucp_tag_send_nbx(end.ep, NULL, 0, number, &param));
	while (recv(sock, &(char){ 0 }, 1, MSG_DONTWAIT) < 0)
		ucp_worker_progress(end.worker);
}

/* No handshake before a payload, and large segments. */
static void send_eagerly(const char *segment)
{
	setenv("UCX_RNDV_THRESH", "inf", 1);
	setenv("UCX_TCP_TX_SEG_SIZE", segment, 1);
	setenv("UCX_TCP_RX_SEG_SIZE", segment, 1);
}

static void tune(void)
{
	send_eagerly("256k");
}

/* These fit whole packets, as libstage's do. */
static void fit(void)
{
	send_eagerly("247000");
}

const struct side ucx_side = { "ucx", receive, send_messages };
const struct side tuned_ucx_side = { "ucx-tuned", receive, send_messages, tune };
const struct side fitted_ucx_side = { "ucx-fitted", receive, send_messages, fit };
