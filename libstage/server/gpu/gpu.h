/*
 * The server's GPUs. Unless it says otherwise, all of this is called under the server's lock.
 *
 * CUDA is called only by workers, which take the lock to report back. One finds and opens the
 * cards. Each open card has three more: one allocates and queues uploads, one waits for those to
 * end, so that the stream never runs dry, and one downloads.
 */
#ifndef SERVER_GPU_GPU_H
#define SERVER_GPU_GPU_H

#include "gpu/copier.h"
#include "gpu/pool.h"
#include "server/maps.h"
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
	unsigned int nr_maps, nr_jobs, nr_pinning_jobs, idle_ticks;
	uint32_t last_segment; /* atomic */
};

/* gpu_cards.c. The first three are called without the lock. */
int gpus_init(struct server *server, const char *visible);
/* Waits for the copies in flight. All rings are stopped, and all maps removed. */
void gpus_stop(struct server *server);
void gpus_destroy(struct server *server);
/* Both return 0 once that has been done, -EINPROGRESS meanwhile, or an error. */
int gpus_discover(struct gpus *gpus);
int gpu_open(struct gpu *gpu);
/* After -EINPROGRESS. The opcode's resume() is called when there is news. Returns OP_HANDLED. */
int gpus_await(struct request *req);

/* gpu_job.c: work for a card's workers, on behalf of a request. */
struct gpu_job {
	struct task task;
	struct gpu *gpu;
	struct request *req; /* NULL once its ring has ended */
	bool pins;	     /* it may pin the host's pool, and use what is pinned */
	struct gpu_outcome outcome;
};

/* Keeps the first error, with this thread's message. Needs no lock. */
void outcome_set(struct gpu_outcome *outcome, int res);
/* Returns the result, and for an error makes its message this thread's. */
int outcome_get(const struct gpu_outcome *outcome);
void outcome_clear(struct gpu_outcome *outcome);

/* @largest is the most bytes that it copies to or from one buffer of the host's pool. */
void job_begin(struct gpu_job *job, struct gpu *gpu, uint64_t largest);
/* What to give a copier for a copy of @size bytes. Needs no lock. */
struct gpu_pins *job_pins(const struct gpu_job *job, uint64_t size);
/* Returns as outcome_get(). */
int job_end(struct gpu_job *job);
/* Once a second: gives back the pins and the segments that are not needed. */
void gpus_tick(struct gpus *gpus);

/* gpu_memory.c. For the uploader, without the lock: */
int gpu_alloc(struct gpu *gpu, uint64_t size, struct buffer **bufferp);
/* STAGE_OP_ALLOC with a map. */
int op_gpu_alloc(struct request *req, uint64_t size);
/* The first two take the lock. A segment that a client has asked for lasts until it hangs up. */
int segment_export(struct conn *conn, uint32_t id, struct stage_segment_record *record, int *fd);
int segment_confirm(struct conn *conn, uint32_t id);
bool segment_is_imported(const struct conn *conn, uint32_t id);
void segments_forget(struct conn *conn);
/* Fills what is a GPU's own. False past the last card that is open. */
bool gpus_stat_next(struct gpus *gpus, uint64_t *cursor, struct stage_pool_stats *stats);

/* gpu_put.c */
/* Sets the copy of a put whose values have been read. */
int upload_prepare(struct request *req);
void upload_start(struct request *req);
void upload_abandon(struct request *req);

/* gpu_read.c */
extern const struct map_ops gpu_tuple_ops;

#endif
