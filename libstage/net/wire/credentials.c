#include "net/wire/credentials.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIN_SECRET 16

/* White space at either end is left out, since editors and shells add and drop it. */
static int trim_secret(struct credentials *credentials, const char *path, size_t len)
{
	const unsigned char *bytes = credentials->secret;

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
	memmove(credentials->secret, bytes, len);
	credentials->secret_len = len;
	return 0;
}

static int read_secret(struct credentials *credentials, const char *given)
{
	const char *path = given ?: secure_getenv("STAGE_SECRET_FILE");
	int ret;

	if (!path || !*path)
		return fail(-EACCES, "a link between hosts needs a shared secret: name its file in "
				     "STAGE_SECRET_FILE, or with the secret file option");
	ret = read_file(path, credentials->secret, sizeof(credentials->secret));
	if (ret < 0)
		return fail(ret, "the secret file \"%s\": %s", path, stage_last_error());
	return trim_secret(credentials, path, ret);
}

int credentials_read(struct credentials *credentials, const struct stage_open_opts *opts)
{
	*credentials = (struct credentials){ 0 };
	return read_peer_timeout(&credentials->peer_timeout, opts->peer_timeout) ?:
		       read_secret(credentials, opts->secret_file);
}

struct hello hello_make(const struct credentials *credentials)
{
	return (struct hello){ { 0 }, credentials->peer_timeout, credentials->features, getpid() };
}

int hello_read(const struct control *control, struct hello *hello)
{
	memcpy(hello, control->body, sizeof(*hello));
	if (control->head.len != sizeof(*hello) || !is_peer_timeout(hello->peer_timeout))
		return fail(-EPROTO, "the %s's hello is malformed", other_role(control));
	return 0;
}
