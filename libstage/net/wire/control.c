#include "net/wire/control.h"

#include <poll.h>
#include <stdio.h>
#include <string.h>

#define MAX_ERRNO 4095

int control_hung_up(const struct control *control)
{
	return fail(-ECONNRESET, "the %s has ended, or has closed this connection",
		    other_role(control));
}

int control_send(struct control *control, enum control_type type, const void *body, size_t len)
{
	struct control_head head = { NET_MAGIC, NET_VERSION, type, len };
	struct iovec parts[] = { { &head, sizeof(head) }, { (void *)body, len } };
	const struct msghdr message = { .msg_iov = parts, .msg_iovlen = ARRAY_SIZE(parts) };

	/* A short send counts as a hang-up: messages are few, so only an unread socket fills. */
	if (sendmsg(control->sock, &message, MSG_DONTWAIT | MSG_NOSIGNAL) ==
	    (ssize_t)(sizeof(head) + len))
		return 0;
	return control_hung_up(control);
}

size_t refusal_make(struct refusal *refusal, int err)
{
	refusal->err = err;
	snprintf(refusal->reason, sizeof(refusal->reason), "%s", stage_last_error());
	return sizeof(refusal->err) + strlen(refusal->reason);
}

int control_refusal(struct control *control)
{
	struct refusal refusal = { 0 };

	memcpy(&refusal, control->body, min_u64(control->head.len, sizeof(refusal) - 1));
	for (char *c = refusal.reason; *c; c++)
		if (*c < ' ' || *c > '~')
			*c = '?';
	/* Accept only a real errno, and none that would make the caller try again. */
	if (refusal.err >= 0 || refusal.err < -MAX_ERRNO || refusal.err == -EAGAIN ||
	    refusal.err == -EINTR)
		refusal.err = -EPROTO;
	control->refused = true;
	return fail(refusal.err, "the %s refused: %s", other_role(control), refusal.reason);
}

int control_check(const struct control *control, enum control_type type)
{
	const struct control_head *head = &control->head;

	/* That is how a handshake of TLS begins. */
	if (control->is_server && memcmp(head, "\x16\x03", 2) == 0)
		return fail(-EPROTO, "this port speaks ucx://, and the client tls://");
	if (head->magic != NET_MAGIC)
		return fail(-EPROTO,
			    "this is a libstage %s, and what it got is not libstage's "
			    "protocol, or is in another byte order",
			    own_role(control));
	if (head->type != CONTROL_REFUSAL && head->version != NET_VERSION)
		return fail(-EPROTO, "the %s speaks network protocol version %d, and the %s %u",
			    own_role(control), NET_VERSION, other_role(control), head->version);
	if ((head->type != CONTROL_REFUSAL && head->type != type) || head->len > CONTROL_MAX_BODY)
		return fail(-EPROTO, "message %u is unknown, too long or out of turn", head->type);
	return 0;
}

/* Reads until @part, which begins @start bytes into the message, is complete. */
static int read_part(struct control *control, void *part, size_t start, size_t len)
{
	while (control->got < start + len) {
		ssize_t got = recv(control->sock, (char *)part + control->got - start,
				   start + len - control->got, MSG_DONTWAIT);

		if (got <= 0)
			return got && errno == EAGAIN ? -EAGAIN : control_hung_up(control);
		control->got += got;
	}
	return 0;
}

int control_poll(struct control *control, enum control_type type)
{
	struct control_head *head = &control->head;
	int ret = read_part(control, head, 0, sizeof(*head)) ?: control_check(control, type);

	ret = ret ?: read_part(control, control->body, sizeof(*head), head->len);
	if (ret)
		return ret;
	control->got = 0;
	return head->type == CONTROL_REFUSAL ? control_refusal(control) : 0;
}

int control_await(struct control *control, enum control_type type, const struct wait_limits *limits)
{
	int ret;

	while ((ret = control_poll(control, type)) == -EAGAIN)
		if ((ret = socket_await(control->sock, POLLIN, -1, limits)))
			break;
	return ret;
}
