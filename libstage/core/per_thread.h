/* All that the library keeps for each thread. */
#pragma once

#include <stage/base.h>

struct interrupt_check {
	int (*fn)(void *arg); /* NULL for none */
	void *arg;
};

struct per_thread {
	struct interrupt_check check;
	uint64_t gives_up_by; /* unless it is 0, no wait of the current call gives up later */
	int max_parallelism;
	bool inside_job;
	bool has_waited; /* as an embedded client, since its last posted put */
	uint8_t late;	 /* an enum stage_late, of @message */
	int64_t late_key;
	char message[STAGE_MAX_MESSAGE + 1];
};

struct per_thread *per_thread(void);
