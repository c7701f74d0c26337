/* All that the library keeps for each thread. */
#pragma once

#include <stage/base.h>

struct interrupt_check {
	int (*fn)(void *arg); /* NULL for none */
	void *arg;
};

struct per_thread {
	struct interrupt_check check;
	int max_parallelism;
	bool inside_job;
	bool has_waited; /* as an embedded client, since its last posted put */
	uint8_t late;	 /* an enum stage_late, of @message */
	int64_t late_key;
	char message[STAGE_MAX_MESSAGE + 1];
};

struct per_thread *per_thread(void);
