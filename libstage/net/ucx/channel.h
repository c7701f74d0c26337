/* One UCX endpoint with a worker of its own, which carries tagged messages. For one thread at a
 * time. */
#ifndef NET_UCX_CHANNEL_H
#define NET_UCX_CHANNEL_H

#include "net/ucx/ucx.h"

/* A larger message waits at its sender until the receiver has a place for it, and lands there. */
#define EAGER_LIMIT (32 << 10)

struct channel {
	const struct ucx *ucx;
	ucp_context_h context;
	ucp_worker_h worker;
	ucp_ep_h ep;
	int fd;		      /* to sleep on, after channel_arm() */
	ucs_status_t failure; /* the first */
};

/* Any number of sends, or of receives, that count as one. It must outlive them, or the channel. */
struct transfer {
	struct channel *channel;
	unsigned int pending;
	uint64_t received;
	void *request; /* of a receive that is its only part, while that is pending */
	bool discard;  /* what arrives may be cut short */
	/* Optional. Runs when the last has ended, which may be before the call that began it
	 * returns. */
	void (*done)(struct transfer *transfer);
};

/* Unless UCX_NET_DEVICES chooses, it takes the interface that @sock uses, and any RDMA devices. */
int channel_open(struct channel *channel, int sock);
/* Returns its length, which may be more than @size. */
int channel_address(struct channel *channel, void *address, size_t size);
int channel_connect(struct channel *channel, const void *address);
/* Abandons what is under way. Harmless on all zeros, and after a failure. */
void channel_close(struct channel *channel);

/* The caller counts each in @transfer->pending first. A failure is the whole channel's. */
void channel_send(struct channel *channel, uint64_t tag, const void *data, size_t size,
		  struct transfer *transfer);
void channel_recv(struct channel *channel, uint64_t tag, void *data, size_t size,
		  struct transfer *transfer);
/* Withdraws a lone receive, which fails the channel. */
void channel_cancel(struct transfer *transfer);

/* Whether anything happened. */
bool channel_progress(struct channel *channel);
/* False if there is progress to make first. */
bool channel_arm(struct channel *channel);
/* 0, or the failure as an errno with a message. */
int channel_check(const struct channel *channel);

#endif
