#include "metrics.h"

#ifdef HAVE_MICROHTTPD
#include <errno.h>
#include <microhttpd.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../late_library.h"
#include "../units.h"
#include "stat.h"

#define PATH "/metrics"
/* Scrapers are few, and must not use up the descriptors that a server needs for its clients. */
#define MAX_CONNECTIONS 64
#define IDLE_SECONDS	10

#define HTTP(name) LATE(microhttpd, name)

static void *microhttpd;

/* Frees @body. */
static enum MHD_Result respond(struct MHD_Connection *connection, unsigned int code, char *body)
{
	struct MHD_Response *response = must(
		HTTP(MHD_create_response_from_buffer)(strlen(body), body, MHD_RESPMEM_MUST_FREE));
	enum MHD_Result result;

	HTTP(MHD_add_response_header)
	(response, MHD_HTTP_HEADER_CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8");
	if (code == MHD_HTTP_METHOD_NOT_ALLOWED)
		HTTP(MHD_add_response_header)(response, MHD_HTTP_HEADER_ALLOW, "GET, HEAD");
	result = HTTP(MHD_queue_response)(connection, code, response);
	HTTP(MHD_destroy_response)(response);
	return result;
}

static enum MHD_Result answer(void *ctx, struct MHD_Connection *connection, const char *url,
			      const char *method, const char *version, const char *upload,
			      size_t *upload_size, void **state)
{
	struct sample sample;
	char *text = NULL;
	size_t size;
	FILE *out;

	if (strcmp(url, PATH) != 0)
		return respond(connection, MHD_HTTP_NOT_FOUND, format("try " PATH "\n"));
	if (strcmp(method, MHD_HTTP_METHOD_GET) != 0 && strcmp(method, MHD_HTTP_METHOD_HEAD) != 0)
		return respond(connection, MHD_HTTP_METHOD_NOT_ALLOWED, format("try GET\n"));
	if (sample_take(&sample, ctx, STAT_PARTS))
		return respond(connection, MHD_HTTP_SERVICE_UNAVAILABLE,
			       format("%s\n", stage_last_error()));
	out = must(open_memstream(&text, &size));
	stat_write_prometheus(out, &sample);
	sample_free(&sample);
	return respond(connection, MHD_HTTP_OK, must(fclose(out) ? NULL : text));
}

/* An empty address is refused, so that no slip listens on every interface. */
static int resolve(const char *where, struct addrinfo **found)
{
	const struct addrinfo hints = { AI_NUMERICSERV, .ai_socktype = SOCK_STREAM };
	const char *colon = strrchr(where, ':');
	size_t len = colon ? colon - where : 0;
	size_t bracket = len > 2 && where[0] == '[' && colon[-1] == ']';
	int64_t port;
	char *host;
	int err;

	if (!len || !parse_int(colon + 1, 10, 0, UINT16_MAX, &port) ||
	    (!bracket && memchr(where, ':', len)))
		return misuse("--metrics: \"%s\" is not such as 127.0.0.1:9464 or [::1]:9464",
			      where);
	host = must(strndup(where + bracket, len - 2 * bracket));
	err = getaddrinfo(host, colon + 1, &hints, found);
	free(host);
	return err ? failure("--metrics %s: %s", where, gai_strerror(err)) : STATUS_DONE;
}

/* Returns the socket, and its port in @port, or else -1 with errno set. */
static int listen_at(struct addrinfo *address, char port[NI_MAXSERV])
{
	int sock = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	int on = 1, err;

	if (sock < 0)
		return -1;
	setsockopt(sock, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
	if (address->ai_family == AF_INET6)
		setsockopt(sock, IPPROTO_IPV6, IPV6_V6ONLY, &on, sizeof(on));
	if (!bind(sock, address->ai_addr, address->ai_addrlen) && !listen(sock, MAX_CONNECTIONS) &&
	    !getsockname(sock, address->ai_addr, &address->ai_addrlen) &&
	    !getnameinfo(address->ai_addr, address->ai_addrlen, NULL, 0, port, NI_MAXSERV,
			 NI_NUMERICSERV))
		return sock;
	err = errno;
	close(sock);
	errno = err;
	return -1;
}

int metrics_listen(struct metrics *metrics, const char *where)
{
	struct addrinfo *address;
	char port[NI_MAXSERV];
	int sock, status = late_library_open("--metrics", MICROHTTPD_SONAME, &microhttpd);

	*metrics = (struct metrics){ 0 };
	if (!status)
		status = resolve(where, &address);
	if (status)
		return status;
	sock = listen_at(address, port);
	if (sock < 0)
		status = failure("--metrics %s: %s", where, strerror(errno));
	freeaddrinfo(address);
	if (status)
		return status;
	metrics->sock = sock;
	metrics->url =
		format("http://%.*s:%s" PATH, (int)(strrchr(where, ':') - where), where, port);
	return STATUS_DONE;
}

int metrics_start(struct metrics *metrics, struct stage_ctx *ctx)
{
	metrics->daemon = HTTP(MHD_start_daemon)(
		MHD_USE_AUTO_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, answer, ctx,
		MHD_OPTION_LISTEN_SOCKET, metrics->sock, MHD_OPTION_CONNECTION_LIMIT,
		MAX_CONNECTIONS, MHD_OPTION_CONNECTION_TIMEOUT, IDLE_SECONDS, MHD_OPTION_END);
	if (!metrics->daemon)
		return failure("%s: the HTTP server could not start", metrics->url);
	return STATUS_DONE;
}

void metrics_stop(struct metrics *metrics)
{
	if (metrics->daemon)
		HTTP(MHD_stop_daemon)(metrics->daemon);
	else if (metrics->url)
		close(metrics->sock);
	free(metrics->url);
	*metrics = (struct metrics){ 0 };
}
#else
int metrics_listen(struct metrics *metrics, const char *where)
{
	return built_without("--metrics", "libmicrohttpd", "libmicrohttpd-dev");
}

int metrics_start(struct metrics *metrics, struct stage_ctx *ctx)
{
	return STATUS_FAILED;
}

void metrics_stop(struct metrics *metrics)
{
}
#endif
