#include "net/ucx/handshake.h"

#include <sodium.h>
#include <string.h>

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

	return ret ? ret : hello_read(control, hello);
}

static int swap_hellos(struct control *control, const struct credentials *credentials,
		       const struct wait_limits *limits, struct session *session)
{
	struct hello hellos[2]; /* the client's, then the server's */
	struct hello *own = &hellos[control->is_server], *other = &hellos[!control->is_server];
	unsigned char key[KEY_SIZE];
	int ret;

	*own = hello_make(credentials);
	randombytes_buf(own->nonce, sizeof(own->nonce));
	ret = control->is_server ? await_hello(control, limits, other) : 0;
	ret = ret ?: control_send(control, CONTROL_HELLO, own, sizeof(*own));
	/* Read on after a hang-up, since the server may have sent a reason. */
	if (!control->is_server)
		ret = await_hello(control, limits, other);
	if (ret)
		return ret;
	crypto_generichash(key, KEY_SIZE, credentials->secret, credentials->secret_len, NULL, 0);
	crypto_generichash(session->key, KEY_SIZE, (const void *)hellos, sizeof(hellos), key,
			   KEY_SIZE);
	sodium_memzero(key, sizeof(key));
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
