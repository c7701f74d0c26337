#include "net/wire/handshake.h"

#include <ctype.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIN_SECRET 16
#define MAX_SECRET 4096

/* White space at either end is left out, since editors and shells add and drop it. */
static int hash_secret(unsigned char *key, const char *path, const unsigned char *bytes, size_t len)
{
	if (len > MAX_SECRET)
		return fail(-EINVAL, "the secret file \"%s\" is longer than %d bytes", path,
			    MAX_SECRET);
	while (len && isascii(bytes[len - 1]) && isspace(bytes[len - 1]))
		len--;
	for (; len && isascii(*bytes) && isspace(*bytes); len--)
		bytes++;
	if (len < MIN_SECRET)
		return fail(-EINVAL,
			    "the secret file \"%s\" is %s: a secret has at least %d bytes, as from "
			    "\"head -c 32 /dev/urandom | base64\"",
			    path, len ? "too short" : "empty", MIN_SECRET);
	crypto_generichash(key, KEY_SIZE, bytes, len, NULL, 0);
	return 0;
}

static int read_secret(unsigned char *key, const char *given)
{
	const char *path = given ?: secure_getenv("STAGE_SECRET_FILE");
	unsigned char bytes[MAX_SECRET + 1];
	int ret;

	if (!path || !*path)
		return fail(-EACCES, "a link between hosts needs a shared secret: name its file in "
				     "STAGE_SECRET_FILE, or with the secret file option");
	ret = read_file(path, bytes, sizeof(bytes));
	if (ret < 0)
		error_set("the secret file \"%s\": %s", path, stage_last_error());
	else
		ret = hash_secret(key, path, bytes, ret);
	sodium_memzero(bytes, sizeof(bytes));
	return ret;
}

int credentials_read(struct credentials *credentials, const struct stage_open_opts *opts)
{
	*credentials = (struct credentials){ 0 };
	return read_peer_timeout(&credentials->peer_timeout, opts->peer_timeout) ?:
		       read_secret(credentials->key, opts->secret_file);
}

static void sign(const struct session *session, bool as_server, uint32_t type, const void *content,
		 size_t len, unsigned char *signature)
{
	const uint32_t purpose[] = { as_server, type };
	crypto_generichash_state state;

	crypto_generichash_init(&state, session->key, KEY_SIZE, SIGNATURE_SIZE);
	crypto_generichash_update(&state, (const void *)purpose, sizeof(purpose));
	crypto_generichash_update(&state, content, len);
	crypto_generichash_final(&state, signature, SIGNATURE_SIZE);
}

uint64_t session_tag(const struct session *session)
{
	uint64_t words[SIGNATURE_SIZE / sizeof(uint64_t)];

	/* No message has type 0, so this signature is never sent. */
	sign(session, true, 0, "", 0, (void *)words);
	return words[0];
}

int signed_send(struct control *control, const struct session *session, enum control_type type,
		const void *content, size_t len)
{
	unsigned char body[CONTROL_MAX_BODY];

	if (len > sizeof(body) - SIGNATURE_SIZE)
		return fail(-E2BIG, "UCX has too many devices: choose some with UCX_NET_DEVICES");
	sign(session, control->is_server, type, content, len, body);
	memcpy(body + SIGNATURE_SIZE, content, len);
	return control_send(control, type, body, SIGNATURE_SIZE + len);
}

int signed_await(struct control *control, const struct session *session, enum control_type type,
		 const struct wait_limits *limits)
{
	unsigned char expected[SIGNATURE_SIZE];
	int ret = control_await(control, type, limits);
	int len = (int)control->head.len - SIGNATURE_SIZE;

	if (ret)
		return ret;
	if (len >= 0) {
		sign(session, !control->is_server, type, control->body + SIGNATURE_SIZE, len,
		     expected);
		if (!sodium_memcmp(expected, control->body, SIGNATURE_SIZE))
			return len;
	}
	return fail(-EACCES,
		    "the %s's proof is wrong: it has another secret, or replays an old handshake",
		    other_role(control));
}

static int await_hello(struct control *control, const struct wait_limits *limits,
		       struct hello *hello)
{
	int ret = control_await(control, CONTROL_HELLO, limits);

	if (ret)
		return ret;
	memcpy(hello, control->body, sizeof(*hello));
	if (control->head.len != sizeof(*hello) || !is_peer_timeout(hello->peer_timeout))
		return fail(-EPROTO, "the %s's hello is malformed", other_role(control));
	return 0;
}

static int swap_hellos(struct control *control, const struct credentials *credentials,
		       const struct wait_limits *limits, struct session *session)
{
	struct hello hellos[2]; /* the client's, then the server's */
	struct hello *own = &hellos[control->is_server], *other = &hellos[!control->is_server];
	int ret;

	*own = (struct hello){ { 0 }, credentials->peer_timeout, credentials->features, getpid() };
	randombytes_buf(own->nonce, sizeof(own->nonce));
	ret = control->is_server ? await_hello(control, limits, other) : 0;
	ret = ret ?: control_send(control, CONTROL_HELLO, own, sizeof(*own));
	/* Read on after a hang-up, since the server may have sent a reason. */
	if (!control->is_server)
		ret = await_hello(control, limits, other);
	if (ret)
		return ret;
	crypto_generichash(session->key, KEY_SIZE, (const void *)hellos, sizeof(hellos),
			   credentials->key, KEY_SIZE);
	session->peer_timeout = credentials->peer_timeout;
	session->peer = *other;
	return 0;
}

static int send_proof(struct control *control, const struct session *session)
{
	const uint32_t abilities = OWN_ABILITIES;

	return signed_send(control, session, CONTROL_PROOF, &abilities, sizeof(abilities));
}

int handshake(struct control *control, const struct credentials *credentials,
	      const struct wait_limits *limits, struct session *session)
{
	int ret = swap_hellos(control, credentials, limits, session);

	if (!ret && !control->is_server)
		ret = send_proof(control, session);
	if (!ret)
		ret = signed_await(control, session, CONTROL_PROOF, limits);
	if (ret < 0)
		return ret;
	session->peer_abilities = 0;
	memcpy(&session->peer_abilities, control->body + SIGNATURE_SIZE,
	       min_u64(ret, sizeof(session->peer_abilities)));
	return control->is_server ? send_proof(control, session) : 0;
}
