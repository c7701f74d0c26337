#include "net/ucx/channel.h"

#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net/address.h"

#define RDMA_FOLDER   "/sys/class/infiniband/"
#define CLOSE_TIMEOUT STAGE_SEC
/*
 * A payload moves over TCP in pieces, and UCX's own 8 KiB would halve the rate. The receiver's must
 * hold any sender's, such as the 256 KiB of 0.1.0, so that size is part of NET_VERSION.
 *
 * The kernel sends each piece at once, in packets of a little under 64 KiB, and much of its work is
 * per packet. So ours fit in two at the usual MTUs, and what they leave of a MiB fits in one. A
 * piece of 64 or 256 KiB would end in a tiny packet of its own.
 */
#define TCP_SEND_SEGMENT    "123500"
#define TCP_RECEIVE_SEGMENT "256k"

static int check_status(const struct channel *channel, ucs_status_t status, const char *what)
{
	if (status == UCS_OK)
		return 0;
	return fail(status == UCS_ERR_NO_MEMORY ? -ENOMEM : -EIO,
		    "UCX cannot %s: %s (UCX_LOG_LEVEL=info shows more)", what,
		    channel->ucx->ucs_status_string(status));
}

/* Appends the RDMA ports that are up to @list. Returns whether there are any. */
static bool add_rdma_ports(char *list, size_t size)
{
	bool any = false;
	glob_t ports;

	if (glob(RDMA_FOLDER "*/ports/*/state", 0, NULL, &ports))
		return false;
	for (size_t i = 0; i < ports.gl_pathc; i++) {
		char state[32] = "", device[64], port[8];
		size_t len = strlen(list);

		if (read_file(ports.gl_pathv[i], state, sizeof(state) - 1) < 0 ||
		    !strstr(state, "ACTIVE") ||
		    sscanf(ports.gl_pathv[i], RDMA_FOLDER "%63[^/]/ports/%7[^/]", device, port) !=
			    2)
			continue;
		snprintf(list + len, size - len, ",%s:%s", device, port);
		any = true;
	}
	globfree(&ports);
	return any;
}

static bool is_after_1_13(const struct ucx *ucx)
{
	unsigned int major, minor, release;

	ucx->ucp_get_version(&major, &minor, &release);
	return major > 1 || minor > 13;
}

/* Sets a TCP option. UCX 1.13 takes its name without the prefix, and later versions get both. */
static void configure_tcp(const struct ucx *ucx, ucp_config_t *config, const char *name,
			  const char *value)
{
	if (is_after_1_13(ucx))
		ucx->ucp_config_modify(config, name, value);
	ucx->ucp_config_modify(config, name + strlen("TCP_"), value);
}

static void choose_devices(struct channel *channel, ucp_config_t *config, int sock,
			   unsigned int flags)
{
	const struct ucx *ucx = channel->ucx;
	char devices[1024] = "";
	/* Name the interface, since UCX may pick one that does not reach the other host. */
	bool named = !getenv("UCX_NET_DEVICES") && socket_interface(sock, devices, sizeof(devices));

	/*
	 * A child's copy hears of no memory events from the program's C library. Over RDMA, it
	 * would go on using pages that the pool has given back.
	 */
	if (flags & CHANNEL_TCP_ONLY || ucx->is_copy)
		ucx->ucp_config_modify(config, "TLS", "tcp");
	else
		channel->may_use_rdma = add_rdma_ports(devices, sizeof(devices));
	if (named)
		ucx->ucp_config_modify(config, "NET_DEVICES", devices);
	if (!getenv("UCX_TCP_BRIDGE_ENABLE"))
		configure_tcp(ucx, config, "TCP_BRIDGE_ENABLE", "y");
	if (flags & CHANNEL_PREFER_IPV6 && !getenv("UCX_TCP_AF_PRIO"))
		configure_tcp(ucx, config, "TCP_AF_PRIO", "inet6,inet");
}

/* These settings belong to one context, so the program's own use of UCX sees none of them. */
static void configure(const struct ucx *ucx, ucp_config_t *config)
{
	char threshold[16];

	snprintf(threshold, sizeof(threshold), "%d", EAGER_LIMIT + 1);
	ucx->ucp_config_modify(config, "RNDV_THRESH", threshold);
	/* Connect without blocking, since a port behind a firewall would block for minutes. */
	configure_tcp(ucx, config, "TCP_CONN_NB", "y");
	configure_tcp(ucx, config, "TCP_TX_SEG_SIZE", TCP_SEND_SEGMENT);
	configure_tcp(ucx, config, "TCP_RX_SEG_SIZE", TCP_RECEIVE_SEGMENT);
	/*
	 * Take one event at a time. The first of two can fail the connection of the second, and UCX
	 * 1.13 then aborts in uct_tcp_iface_handle_events().
	 */
	configure_tcp(ucx, config, "TCP_MAX_POLL", "1");
	/*
	 * Have TCP copy what it sends. If the peer dies while a send without a copy is half done,
	 * uct_tcp_ep_sendv() completes it twice, the second time on a request that has been freed.
	 */
	configure_tcp(ucx, config, "TCP_MAX_IOV", "0");
	/* Turn the keepalive off, or it would end a silent link before the peer timeout. */
	configure_tcp(ucx, config, "TCP_KEEPIDLE", "inf");
}

static ucs_status_t open_worker(struct channel *channel, int sock, unsigned int flags)
{
	const ucp_params_t params = {
		.field_mask = UCP_PARAM_FIELD_FEATURES,
		.features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP,
	};
	const ucp_worker_params_t worker_params = {
		.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
		.thread_mode = UCS_THREAD_MODE_SERIALIZED,
	};
	const struct ucx *ucx = channel->ucx;
	ucp_config_t *config;
	ucs_status_t status = ucx->ucp_config_read(NULL, NULL, &config);

	if (status)
		return status;
	configure(ucx, config);
	choose_devices(channel, config, sock, flags);
	status = ucx->ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config,
				       &channel->context);
	ucx->ucp_config_release(config);
	if (!status)
		status = ucx->ucp_worker_create(channel->context, &worker_params, &channel->worker);
	return status ?: ucx->ucp_worker_get_efd(channel->worker, &channel->fd);
}

int channel_open(struct channel *channel, int sock, unsigned int flags)
{
	int ret = ucx_load(&channel->ucx);
	sigset_t all, saved;

	if (ret)
		return ret;
	ucx_enter(channel->ucx);
	/* UCX starts a thread, which must not take the application's signals. */
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &saved);
	/* UCX aborts if it runs out of descriptors here. The lock keeps other links off them. */
	ucx_lock();
	ret = descriptors_check();
	if (!ret)
		ret = check_status(channel, open_worker(channel, sock, flags), "start");
	ucx_unlock();
	pthread_sigmask(SIG_SETMASK, &saved, NULL);
	return ret;
}

int channel_address(struct channel *channel, void *address, size_t size)
{
	ucp_address_t *own;
	size_t len;
	int ret = check_status(channel,
			       channel->ucx->ucp_worker_get_address(channel->worker, &own, &len),
			       "tell its address");

	if (ret)
		return ret;
	memcpy(address, own, min_u64(len, size));
	channel->ucx->ucp_worker_release_address(channel->worker, own);
	return (int)len;
}

static void on_failure(void *arg, ucp_ep_h ep, ucs_status_t status)
{
	struct channel *channel = arg;

	channel->failure = channel->failure ?: status;
}

int channel_connect(struct channel *channel, const void *address)
{
	const ucp_ep_params_t params = {
		.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
			      UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
		.address = address,
		.err_mode = UCP_ERR_HANDLING_MODE_PEER,
		.err_handler = { on_failure, channel },
	};

	return check_status(channel,
			    channel->ucx->ucp_ep_create(channel->worker, &params, &channel->ep),
			    "reach the other end");
}

/*
 * The other end introduces itself ahead of its second message: see start_send(). If that is read
 * once this endpoint is closed, UCX makes another to reply on, and version 1.13 aborts when that
 * one ends with the reply unsent.
 */
static bool may_progress_when_closed(const struct channel *channel)
{
	return channel->nr_received >= 2 || is_after_1_13(channel->ucx);
}

static void close_endpoint(struct channel *channel)
{
	const ucp_request_param_t force = { .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
					    .flags = UCP_EP_CLOSE_FLAG_FORCE };
	uint64_t deadline = stage_deadline(CLOSE_TIMEOUT);
	const struct ucx *ucx = channel->ucx;
	bool progresses = may_progress_when_closed(channel);
	void *request = ucx->ucp_ep_close_nbx(channel->ep, &force);

	if (UCS_PTR_IS_PTR(request)) {
		while (progresses && ucx->ucp_request_check_status(request) == UCS_INPROGRESS &&
		       !deadline_passed(deadline))
			channel_progress(channel);
		ucx->ucp_request_free(request);
	}
	/*
	 * The sends that were cut short end in callbacks that are only queued so far. If a worker
	 * is destroyed with those in its queue, UCX 1.22 may free one of them twice. Version
	 * 1.13 must not run on, or it can handle an event of a connection that it has freed.
	 */
	while (is_after_1_13(ucx) && channel_progress(channel) && !deadline_passed(deadline))
		;
}

void channel_close(struct channel *channel)
{
	if (channel->ep)
		close_endpoint(channel);
	if (channel->worker)
		channel->ucx->ucp_worker_destroy(channel->worker);
	if (channel->context)
		channel->ucx->ucp_cleanup(channel->context);
	channel->ep = NULL;
	channel->worker = NULL;
	channel->context = NULL;
}

static void end_part(struct transfer *transfer, ucs_status_t status)
{
	if (status != UCS_ERR_MESSAGE_TRUNCATED || !transfer->discard)
		on_failure(transfer->channel, NULL, status);
	transfer_end_part(transfer);
}

static void on_sent(void *request, ucs_status_t status, void *arg)
{
	struct transfer *transfer = arg;
	const struct channel *channel = transfer->channel;

	transfer->request = NULL;
	channel->ucx->ucp_request_free(request);
	end_part(transfer, status);
}

static void on_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
			void *arg)
{
	struct transfer *transfer = arg;
	struct channel *channel = transfer->channel;

	if (status == UCS_OK) {
		transfer->received += info->length;
		channel->nr_received++;
	}
	on_sent(request, status, arg);
}

/*
 * The first send that needs an answer makes UCX introduce its endpoint. If that has to wait for a
 * full socket, and the peer dies meanwhile, ucp_wireup_ep_progress_pending() writes to freed
 * memory. So the first send after the greeting, when the socket is connected and empty, is a
 * synchronous one.
 */
static void *start_send(struct channel *channel, uint64_t tag, const void *data, size_t size,
			const ucp_request_param_t *param)
{
	const struct ucx *ucx = channel->ucx;

	if (unlikely(++channel->nr_sends == 2))
		return ucx->ucp_tag_send_sync_nbx(channel->ep, data, size, tag, param);
	return ucx->ucp_tag_send_nbx(channel->ep, data, size, tag, param);
}

void channel_send(struct channel *channel, uint64_t tag, const void *data, size_t size,
		  struct transfer *transfer)
{
	const ucp_request_param_t param = {
		.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
		.cb.send = on_sent,
		.user_data = transfer,
	};
	void *request = UCS_STATUS_PTR(channel->failure);

	transfer->channel = channel;
	if (!channel->failure)
		request = start_send(channel, tag, data, size, &param);
	if (!UCS_PTR_IS_PTR(request))
		end_part(transfer, UCS_PTR_STATUS(request));
}

void channel_recv(struct channel *channel, uint64_t tag, void *data, size_t size,
		  struct transfer *transfer)
{
	/* Always use the callback: only there does every version of UCX give the length. */
	const ucp_request_param_t param = {
		.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
				UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
		.cb.recv = on_received,
		.user_data = transfer,
	};
	void *request = UCS_STATUS_PTR(channel->failure);

	transfer->channel = channel;
	if (!channel->failure)
		request = channel->ucx->ucp_tag_recv_nbx(channel->worker, data, size, tag,
							 UINT64_MAX, &param);
	if (!UCS_PTR_IS_PTR(request))
		end_part(transfer, UCS_PTR_STATUS(request));
	else if (transfer->pending)
		transfer->request = request;
}

void channel_cancel(struct transfer *transfer)
{
	const struct channel *channel = transfer->channel;

	if (transfer->request)
		channel->ucx->ucp_request_cancel(channel->worker, transfer->request);
}

bool channel_progress(struct channel *channel)
{
	return channel->ucx->ucp_worker_progress(channel->worker);
}

bool channel_arm(struct channel *channel)
{
	ucs_status_t status = channel->ucx->ucp_worker_arm(channel->worker);

	if (status != UCS_ERR_BUSY)
		on_failure(channel, NULL, status);
	return status == UCS_OK;
}

int channel_check(const struct channel *channel)
{
	if (likely(!channel->failure))
		return 0;
	if (channel->failure == UCS_ERR_MESSAGE_TRUNCATED)
		return fail(-EPROTO, "a frame or a payload is longer than it may be");
	return fail(-ECONNRESET, "the link has failed: %s",
		    channel->ucx->ucs_status_string(channel->failure));
}
