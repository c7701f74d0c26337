#include "discover.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "files/input.h"
#include "util.h"

/* As /proc/net/unix prints them: flags, type and state. */
#define LISTENING_SEQPACKET "00010000 0005 01"

static char *socket_name(const char *endpoint)
{
	return format("@libstage/%u/%s", geteuid(), endpoint);
}

/* Returns the offset of what follows the inode, or 0 if no record starts at @line. */
static int parse_record(const char *line, bool *listens)
{
	char head[128];
	int flags = 0, end = 0;

	/* Copy the line, since sscanf() would run strlen() over the whole table each time. */
	snprintf(head, sizeof(head), "%.*s", (int)strcspn(line, "\n"), line);
	sscanf(head,
	       "%*[0-9a-f]: %*[0-9A-F] %*[0-9A-F] %n%*8[0-9A-F] %*4[0-9A-F] %*2[0-9A-F] %*[0-9]%n",
	       &flags, &end);
	*listens = strncmp(head + flags, LISTENING_SEQPACKET, strlen(LISTENING_SEQPACKET)) == 0;
	return end;
}

/* The kernel prints names as they are, so one with a newline runs on until the next record. */
static const char *record_end(const char *record)
{
	const char *end = strchrnul(record, '\n');
	bool listens;

	while (*end && end[1] && !parse_record(end + 1, &listens))
		end = strchrnul(end + 1, '\n');
	return end;
}

static void scan(const char *table, char ***names, size_t *nr)
{
	char *prefix = socket_name("");
	size_t prefix_len = strlen(prefix);

	for (const char *record = table, *end; *record; record = end + (*end != '\0')) {
		bool listens;
		const char *path = record + parse_record(record, &listens);

		end = record_end(record);
		if (!listens || *path++ != ' ' || strncmp(path, prefix, prefix_len) != 0)
			continue;
		path += prefix_len;
		/* Skip names with a slash: anyone can bind one, and it would pass for a path. */
		if (memchr(path, '/', end - path))
			continue;
		*names = grow(*names, *nr, sizeof(**names));
		(*names)[(*nr)++] = must(strndup(path, end - path));
	}
	free(prefix);
}

static int compare_names(const void *a, const void *b)
{
	return strcmp(*(char *const *)a, *(char *const *)b);
}

int discover_servers(char ***names, size_t *nr)
{
	struct input input;
	char *table = NULL;
	size_t len = 0;
	int status = input_open(&input, "/proc/net/unix") ?: input_slurp(&input, &table, &len);

	*names = NULL;
	*nr = 0;
	if (!status && table) {
		table[len] = '\0';
		scan(table, names, nr);
	}
	if (*names)
		qsort(*names, *nr, sizeof(**names), compare_names);
	input_close(&input);
	free(table);
	return status;
}

pid_t discover_pid(const char *endpoint)
{
	int sock = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	bool is_file = strchr(endpoint, '/');
	char *name = is_file ? format("%s", endpoint) : socket_name(endpoint);
	struct sockaddr_un addr = { AF_UNIX };
	size_t len = strnlen(name, sizeof(addr.sun_path));
	socklen_t size = sizeof(struct ucred);
	struct ucred peer = { 0 };

	memcpy(addr.sun_path, name, len);
	free(name);
	if (sock < 0)
		return 0;
	if (!is_file)
		addr.sun_path[0] = '\0';
	if (!connect(sock, (const void *)&addr, offsetof(struct sockaddr_un, sun_path) + len))
		getsockopt(sock, SOL_SOCKET, SO_PEERCRED, &peer, &size);
	close(sock);
	return peer.pid;
}
