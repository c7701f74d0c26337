/* A UCX endpoint with its own worker, which carries tagged messages. One thread at a time. */
#pragma once

#include "net/ucx/ucx.h"
#include "net/wire/carrier.h"

/* A larger message stays with its sender until the receiver has posted a buffer for it. */
#define EAGER_LIMIT (32 << 10)

struct channel {
	const struct ucx *ucx;
	ucp_context_h context;
	ucp_worker_h worker;
	ucp_ep_h ep;
	int fd;		      /* to sleep on, after channel_arm() */
	ucs_status_t failure; /* the first error */
	uint64_t nr_sends, nr_received;
	bool may_use_rdma;
};

#define CHANNEL_TCP_ONLY    BIT(0)
#define CHANNEL_PREFER_IPV6 BIT(1)

/* Uses the interface of @sock and any RDMA devices, unless UCX_NET_DEVICES is set. */
int channel_open(struct channel *channel, int sock, unsigned int flags);
/* Copies the worker's address, and returns its length, which may be more than @size. */
int channel_address(struct channel *channel, void *address, size_t size);
int channel_connect(struct channel *channel, const void *address);
/* Abandons what is under way. Harmless on all zeros, and after a failure. */
void channel_close(struct channel *channel);

/*
 * The caller first raises @transfer->pending. Any failure fails the whole channel. Each end begins
 * with a small greeting, and sends no more until it has received the other's.
 */
void channel_send(struct channel *channel, uint64_t tag, const void *data, size_t size,
		  struct transfer *transfer);
void channel_recv(struct channel *channel, uint64_t tag, void *data, size_t size,
		  struct transfer *transfer);
/* Cancels a transfer that is a single receive. That fails the channel. */
void channel_cancel(struct transfer *transfer);

/* Whether anything happened. */
bool channel_progress(struct channel *channel);
/* False if there is progress to make first. */
bool channel_arm(struct channel *channel);
/* 0, or the failure as an errno with a message. */
int channel_check(const struct channel *channel);
