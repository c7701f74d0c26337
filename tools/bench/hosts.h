/*
 * A stream of 1 MiB payloads from one host to another. Every function ends the process if it fails.
 */
#pragma once

#include <stage.h>

#define PAYLOAD (1 << 20)

struct side {
	const char *name;
	/* The two meet over @sock. This one returns how many bytes a second it verified. */
	double (*receive)(int sock);
	void (*send)(int sock, uint64_t duration);
	void (*prepare)(void); /* optional */
};

extern const struct side our_side, our_tls_side, openssl_side;
extern const struct side ucx_side, tuned_ucx_side, fitted_ucx_side;

/* Each payload in flight has a buffer at the sender, filled once and stamped for each use. */
void payload_fill(void *payload);
void payload_stamp(void *payload, uint64_t number);

/* The receiver's count, which starts once the stream is warm. */
struct meter {
	uint64_t nr, first, start, end;
};

/* Checks that it is the next payload. */
void meter_add(struct meter *meter, const void *payload, size_t size);
double meter_rate(const struct meter *meter);
