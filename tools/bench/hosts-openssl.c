/*
 * A bare OpenSSL stream on a blocking socket, with the cipher of tls://. A buffering BIO lies under
 * it, or each record of 16 KiB would cost a write and two reads. That beats OpenSSL's own
 * read-ahead, which moves what is left of its buffer at each record.
 */
#include <arpa/inet.h>
#include <err.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "hosts-pair.h"
#include "hosts.h"

/* As many buffers as our side has puts in flight, so that both touch as much memory. */
#define DEPTH	    16
#define PORT	    7000
#define KEY_LEN	    32
#define BUFFER_SIZE (256 << 10)

/* The two namespaces are this program's own, so the key need not be secret. */
static unsigned int server_key(SSL *ssl, const char *identity, unsigned char *key, unsigned int max)
{
	memset(key, 1, KEY_LEN);
	return KEY_LEN;
}

static unsigned int client_key(SSL *ssl, const char *hint, char *identity,
			       unsigned int max_identity, unsigned char *key, unsigned int max)
{
	memcpy(identity, "bench", sizeof("bench"));
	return server_key(ssl, identity, key, max);
}

static SSL *secure(int sock, int (*shake_hands)(SSL *ssl))
{
	SSL_CTX *context = SSL_CTX_new(TLS_method());
	SSL *ssl = context ? SSL_new(context) : NULL;
	BIO *wire = BIO_new_socket(sock, BIO_NOCLOSE), *buffer = BIO_new(BIO_f_buffer());

	if (!ssl || !wire || !buffer || !BIO_set_buffer_size(buffer, BUFFER_SIZE))
		errx(1, "OpenSSL cannot start");
	setsockopt(sock, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
	BIO_push(buffer, wire);
	SSL_set_bio(ssl, buffer, buffer);
	SSL_set_psk_server_callback(ssl, server_key);
	SSL_set_psk_client_callback(ssl, client_key);
	/* Unread tickets would turn the sender's close into a reset. */
	if (!SSL_set_min_proto_version(ssl, TLS1_3_VERSION) || !SSL_set_num_tickets(ssl, 0) ||
	    !SSL_set_ciphersuites(ssl, "TLS_AES_128_GCM_SHA256") || shake_hands(ssl) != 1)
		errx(1, "the handshake of TLS failed");
	SSL_CTX_free(context);
	return ssl;
}

static struct sockaddr_in near_address(void)
{
	return (struct sockaddr_in){ AF_INET, htons(PORT), { inet_addr(NEAR_ADDRESS) } };
}

static char *new_buffers(void)
{
	char *buffers = aligned_alloc(4096, (size_t)DEPTH * PAYLOAD);

	if (!buffers)
		errx(1, "out of memory");
	for (size_t i = 0; i < DEPTH; i++)
		payload_fill(buffers + i * PAYLOAD);
	return buffers;
}

static bool read_payload(SSL *ssl, char *payload)
{
	for (size_t at = 0, got; at < PAYLOAD; at += got)
		if (!SSL_read_ex(ssl, payload + at, PAYLOAD - at, &got))
			return false;
	return true;
}

static double receive(int sock)
{
	const struct sockaddr_in address = near_address();
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	char *buffers = new_buffers();
	struct meter meter = { 0 };
	SSL *ssl;

	if (listener < 0 || bind(listener, (const void *)&address, sizeof(address)) ||
	    listen(listener, 1) || write(sock, "", 1) < 0)
		err(1, "cannot listen");
	ssl = secure(accept(listener, NULL, NULL), SSL_accept);
	for (char *payload; read_payload(ssl, payload = buffers + meter.nr % DEPTH * PAYLOAD);)
		meter_add(&meter, payload, PAYLOAD);
	SSL_free(ssl);
	free(buffers);
	return meter_rate(&meter);
}

static void send_stream(int sock, uint64_t duration)
{
	const struct sockaddr_in address = near_address();
	int stream = socket(AF_INET, SOCK_STREAM, 0);
	char *buffers = new_buffers();
	uint64_t end;
	SSL *ssl;

	if (stream < 0 || read(sock, &(char){ 0 }, 1) != 1 ||
	    connect(stream, (const void *)&address, sizeof(address)))
		err(1, "cannot reach the receiver");
	ssl = secure(stream, SSL_connect);
	end = stage_deadline(duration);
	for (uint64_t number = 0; stage_deadline(0) < end; number++) {
		char *payload = buffers + number % DEPTH * PAYLOAD;

		payload_stamp(payload, number);
		if (SSL_write(ssl, payload, PAYLOAD) != PAYLOAD)
			errx(1, "the stream broke");
	}
	SSL_shutdown(ssl);
	SSL_free(ssl);
	free(buffers);
}

const struct side openssl_side = { "openssl", receive, send_stream };
