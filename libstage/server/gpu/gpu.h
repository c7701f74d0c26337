/*
 * The server's GPUs. Unless it says otherwise, all of this is called under the server's lock.
 *
 * CUDA is called only by workers, which take the lock to report back. One finds and opens the
 * cards. Each open card has three more: one allocates and queues uploads, one waits for those to
 * end, so that the stream never runs dry, and one downloads.
 */
#pragma once

#include "gpu/copier.h"
#include "gpu/pool.h"
#include "server/handle.h"
#include "server/ring/request.h"
#include "threads/worker.h"

/* Of the cards as a whole, or of one. */
enum gpu_state {
	GPU_UNTRIED,
	GPU_PENDING,
	GPU_READY,
	GPU_FAILED,
};

/* The outcome of work that was done on another thread. All zeros is success. */
struct gpu_outcome {
	int res;
	char *message;
};

struct gpu {
	struct gpus *gpus;
	int id, ordinal;
	enum gpu_state state;
	struct gpu_outcome outcome;
	struct task opening, trimming;
	bool trim_queued;
	uint64_t refusals;

	/* The workers' own, once it is ready. */
	struct gpu_card *card;
	struct gpu_pool pool;
	struct gpu_copier up, down;
	struct worker *uploader, *waiter, *downloader;
};

/* The latest cuda:N that clients have resolved, for the processes that they fork. */
#define REMEMBERED_ORDINALS 256

struct gpus {
	struct server *server;
	struct map_env env; /* GPU maps have their own callbacks, so other maps pay nothing */
	/* upload_returned(), for a file that the workers' own unlocking calls. */
	bool (*upload_returned)(struct named_map *named, struct map_request *put,
				void (*done)(void *owner, int res), void *owner);
	struct worker *control;
	struct list waiters; /* requests, for discovery or for a card to open */
	bool stopped;	     /* also read without the lock */

	enum gpu_state state;
	struct gpu_outcome outcome;
	struct task discovery, unpinning;
	char *visible;
	struct gpu_driver *driver;
	struct stage_gpu_ids *ids;
	struct gpu *cards; /* by logical id */
	int nr_cards;

	uint64_t numbering, nr_resolved;
	struct resolved_ordinal {
		uint64_t tag;
		uint8_t uuid[STAGE_UUID_SIZE];
	} resolved[REMEMBERED_ORDINALS];

	struct gpu_pins pins;
	bool must_unpin;
	unsigned int nr_maps, nr_jobs, nr_pinning_jobs;
	const struct gpu_job *ending; /* the upload whose key is becoming visible */
	uint64_t last_scan;	      /* for pending releases */
	uint32_t last_segment;	      /* atomic */
};

extern const struct map_ops gpu_tuple_ops;
