/*
 * OpenSSL works on a pair of buffers, and this file moves their bytes to and from the socket. So
 * one system call carries many records, and none can raise SIGPIPE.
 */
#include "net/tls/tls.h"

#include <limits.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <string.h>

#include "net/tls/guard.h"

#define IDENTITY  "libstage"
#define CIPHER	  "TLS_AES_128_GCM_SHA256"
#define CIPHER_ID ((const unsigned char *)"\x13\x01")

#define BUFFER_SIZE (2 * TLS_MAX_WRITE + 8192)
/* Enough for the headers and tags of two writes, a change of key, and an alert. */
#define OVERHEAD 512
/* Far below the 2^24.5 records that AES-GCM allows a key. OpenSSL does not count them. */
#define RECORDS_PER_KEY 16384
/*
 * The socket queues what the link sends in QUEUE_TIME, and at least MIN_UNSENT bytes. A small
 * message waits behind that queue, but a fast link runs dry with a short one.
 */
#define QUEUE_TIME  (4 * STAGE_MSEC)
#define MIN_UNSENT  (256 << 10)
#define RATE_PERIOD (5 * QUEUE_TIME)

/* Fails with OpenSSL's own reason, and clears that for the thread's next call. */
static int fail_openssl(int err, const char *what)
{
	const char *reason = ERR_reason_error_string(ERR_peek_error());

	ERR_clear_error();
	return fail(err, "%s: %s", what, reason ?: "OpenSSL gives no reason");
}

/* Makes a session of the key, which is how OpenSSL takes one. */
static SSL_SESSION *key_session(SSL *ssl)
{
	const unsigned char *key = SSL_CTX_get_app_data(SSL_get_SSL_CTX(ssl));
	SSL_SESSION *session = SSL_SESSION_new();

	if (session && SSL_SESSION_set1_master_key(session, key, SHA256_DIGEST_LENGTH) &&
	    SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, CIPHER_ID)) &&
	    SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION))
		return session;
	SSL_SESSION_free(session);
	return NULL;
}

static int offer_key(SSL *ssl, const EVP_MD *digest, const unsigned char **identity, size_t *len,
		     SSL_SESSION **sessionp)
{
	*identity = (const unsigned char *)IDENTITY;
	*len = strlen(IDENTITY);
	*sessionp = key_session(ssl);
	return !!*sessionp;
}

/* Whatever the identity, the client's binder must then match the one key. */
static int find_key(SSL *ssl, const unsigned char *identity, size_t len, SSL_SESSION **sessionp)
{
	*sessionp = key_session(ssl);
	return !!*sessionp;
}

static void context_free(SSL_CTX *context)
{
	if (context)
		OPENSSL_clear_free(SSL_CTX_get_app_data(context), SHA256_DIGEST_LENGTH);
	SSL_CTX_free(context);
}

/* Leaves out the byte order mark that some editors put first. */
static bool set_key(SSL_CTX *context, const struct credentials *credentials)
{
	size_t skip = memcmp(credentials->secret, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
	unsigned char *key = OPENSSL_malloc(SHA256_DIGEST_LENGTH);

	if (key && SSL_CTX_set_app_data(context, key))
		return SHA256(credentials->secret + skip, credentials->secret_len - skip, key);
	OPENSSL_free(key);
	return false;
}

static bool configure(SSL_CTX *context, bool is_server)
{
	/* The system's configuration may have allowed keys without Diffie-Hellman. */
	SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
	SSL_CTX_set_options(context, SSL_OP_NO_TICKET);
	SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
	if (is_server) {
		SSL_CTX_set_psk_find_session_callback(context, find_key);
	} else {
		SSL_CTX_set_psk_use_session_callback(context, offer_key);
		/* No authority is trusted, so a server that shows a certificate fails. */
		SSL_CTX_set_verify(context, SSL_VERIFY_PEER, NULL);
	}
	return SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
	       SSL_CTX_set_ciphersuites(context, CIPHER) && SSL_CTX_set_num_tickets(context, 0);
}

int tls_prepare(struct credentials *credentials, bool is_server)
{
	SSL_CTX *context;
	int ret = guard_start();

	if (!ret)
		ret = guard_enter();
	if (ret)
		return ret;
	context = SSL_CTX_new(is_server ? TLS_server_method() : TLS_client_method());
	if (context && set_key(context, credentials) && configure(context, is_server)) {
		credentials->prepared = context;
	} else {
		ret = fail_openssl(-EIO, "cannot set up TLS");
		context_free(context);
	}
	guard_leave();
	return ret;
}

void tls_release(struct credentials *credentials)
{
	if (guard_enter())
		return;
	context_free(credentials->prepared);
	guard_leave();
}

static void limit_queue(struct tls *tls)
{
	uint64_t now = clock_now(), elapsed = now - tls->limited_at;
	int limit;

	if (elapsed < RATE_PERIOD)
		return;
	limit = (int)min_u64(max_u64(tls->nr_sent / (elapsed / QUEUE_TIME), MIN_UNSENT), INT_MAX);
	setsockopt(tls->control->sock, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &limit, sizeof(limit));
	tls->limited_at = now;
	tls->nr_sent = 0;
}

int tls_open(struct tls *tls, const struct credentials *credentials, const struct control *control)
{
	int ret = guard_enter();
	BIO *inner;

	*tls = (struct tls){ .control = control, .broken = true };
	if (ret)
		return ret;
	limit_queue(tls);
	tls->ssl = SSL_new(credentials->prepared);
	if (tls->ssl && BIO_new_bio_pair(&inner, BUFFER_SIZE, &tls->wire, BUFFER_SIZE)) {
		SSL_set_bio(tls->ssl, inner, inner);
		if (control->is_server)
			SSL_set_accept_state(tls->ssl);
		else
			SSL_set_connect_state(tls->ssl);
		tls->broken = false;
	} else {
		ret = fail_openssl(-ENOMEM, "cannot start TLS");
	}
	guard_leave();
	return ret;
}

void tls_close(struct tls *tls)
{
	if (guard_enter())
		return;
	SSL_free(tls->ssl);
	BIO_free(tls->wire);
	guard_leave();
}

/* The buffers' own calls touch nothing that OpenSSL shares, and so need no guard. */
bool tls_has_output(const struct tls *tls)
{
	return tls->wire && BIO_ctrl_pending(tls->wire);
}

size_t tls_room(const struct tls *tls)
{
	size_t room = tls->broken ? 0 : BUFFER_SIZE - BIO_ctrl_pending(tls->wire);

	return room > OVERHEAD ? room - OVERHEAD : 0;
}

bool tls_flush(struct tls *tls)
{
	bool moved = false;

	while (tls_has_output(tls)) {
		char *bytes;
		int len = BIO_nread0(tls->wire, &bytes);
		ssize_t sent;

		if (len >= TLS_MAX_WRITE)
			limit_queue(tls);
		sent = send(tls->control->sock, bytes, len, MSG_DONTWAIT | MSG_NOSIGNAL);
		if (sent < 0 && errno == EAGAIN)
			break;
		/* After any other error, drop the output and leave the input to be read. */
		BIO_nread(tls->wire, &bytes, sent < 0 ? len : (int)sent);
		tls->nr_sent += sent < 0 ? 0 : sent;
		moved = true;
		if (sent >= 0 && sent < len)
			break;
	}
	return moved;
}

/* Moves input from the socket, once OpenSSL has used all it had. 0, -EAGAIN or -ECONNRESET. */
static int fill(struct tls *tls)
{
	char *room;
	int size = BIO_nwrite0(tls->wire, &room);
	ssize_t got = recv(tls->control->sock, room, size, MSG_DONTWAIT);

	tls->drained = got <= 0;
	if (got <= 0)
		return got && errno == EAGAIN ? -EAGAIN : control_hung_up(tls->control);
	BIO_nwrite(tls->wire, &room, (int)got);
	return 0;
}

static int explain_handshake(const struct tls *tls)
{
	int reason = ERR_GET_REASON(ERR_peek_error());

	if (tls->control->is_server)
		return fail_openssl(-EACCES, "the client did not prove that it has the secret");
	/* Releases of OpenSSL differ in the alert that they send for a wrong key. */
	if (reason == SSL_R_TLSV1_ALERT_DECRYPT_ERROR ||
	    reason == SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER) {
		ERR_clear_error();
		return fail(-EACCES, "the server refused: it has another secret");
	}
	return fail_openssl(-EACCES, "the server did not prove that it has the secret");
}

static int fail_record(void)
{
	return fail_openssl(-EPROTO, "TLS has failed, perhaps because the traffic was changed");
}

/* One call of OpenSSL: the handshake if @data is NULL, else a read. -EAGAIN if it needs input. */
static ssize_t step(struct tls *tls, void *data, size_t size)
{
	ssize_t ret = guard_enter();
	size_t got = 0;
	int done;

	if (ret)
		return ret;
	/* The handshake may run on a thread of the program's, with errors of its own queued. */
	if (!data)
		ERR_clear_error();
	done = data ? SSL_read_ex(tls->ssl, data, size, &got) : SSL_do_handshake(tls->ssl);
	if (done == 1 && SSL_session_reused(tls->ssl))
		ret = (ssize_t)got;
	else if (SSL_get_error(tls->ssl, done) == SSL_ERROR_WANT_READ)
		ret = -EAGAIN;
	else
		ret = data ? fail_record() : explain_handshake(tls);
	guard_leave();
	tls->broken = ret < 0 && ret != -EAGAIN;
	return ret;
}

int tls_greet(struct tls *tls)
{
	int ret = (int)step(tls, NULL, 0);

	tls_flush(tls);
	return ret == -EAGAIN ? 0 : ret;
}

int tls_handshake(struct tls *tls)
{
	for (;;) {
		int ret = (int)step(tls, NULL, 0);

		tls_flush(tls);
		if (ret != -EAGAIN)
			return ret;
		ret = fill(tls);
		if (ret)
			return ret;
	}
}

ssize_t tls_read(struct tls *tls, void *data, size_t size)
{
	while (!tls->broken) {
		ssize_t ret = tls->drained ? -EAGAIN : step(tls, data, size);

		/* Send the alert that tells the other end why. */
		if (tls->broken)
			tls_flush(tls);
		if (ret != -EAGAIN)
			return ret;
		ret = fill(tls);
		if (ret)
			return ret == -EAGAIN ? 0 : ret;
	}
	return 0;
}

int tls_write(struct tls *tls, const void *data, size_t size)
{
	int ret = guard_enter();
	bool done = true;

	if (ret)
		return ret;
	tls->nr_records += 1 + size / SSL3_RT_MAX_PLAIN_LENGTH;
	/* OpenSSL refuses a change of key while it is halfway through reading the other end's. */
	if (tls->nr_records >= RECORDS_PER_KEY && SSL_is_init_finished(tls->ssl)) {
		done = SSL_key_update(tls->ssl, SSL_KEY_UPDATE_NOT_REQUESTED);
		tls->nr_records = 0;
	}
	if (!done || !SSL_write_ex(tls->ssl, data, size, &size)) {
		tls->broken = true;
		ret = fail_openssl(-EIO, "TLS cannot encrypt");
	}
	guard_leave();
	return ret;
}
