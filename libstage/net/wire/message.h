/* An entry in memory, with the payloads that belong to it. */
#pragma once

#include "core/containers/hash.h"
#include "net/wire/carrier.h"
#include "net/wire/frame.h"

struct payload {
	struct stage_tensor_record *record; /* among the message's arguments */
	char *data;
	void *holder; /* whatever keeps @data alive, for the message's owner to release */
};

/* Which pop a client's result came from, for a return that names no map. */
struct origin {
	uint32_t index; /* of its completion on the server */
	/* In a context that reconnects, for a server that has not seen that pop. */
	uint32_t epoch, map;
	uint32_t stamp; /* as sign_pop() gives it */
	uint8_t group;
};

struct message {
	struct list link;
	struct transfer transfer;
	uint64_t first_payload; /* the number of its first payload that is sent separately */
	uint64_t separate_bytes;
	uint32_t nr_payloads, nr_separate;
	bool withheld; /* its separate payloads wait to be asked for, or did */
	bool moving;   /* they are being sent */
	bool unowned;  /* in a gateway: it is freed once its payloads have drained */
	bool exposed;  /* in a client's journal: the server may have seen it */
	struct hash_node by_first_payload, by_serial;
	struct origin origin; /* of a client's result, or of the one that its request returns */
	struct payload *payloads;
	/* Followed by its arguments and, if it was received, by its attachments. */
	_Alignas(STAGE_ARG_ALIGN) struct entry entry;
};

#define for_each_payload(payload, message)                     \
	for (struct payload * (payload) = (message)->payloads; \
	     (payload) < (message)->payloads + (message)->nr_payloads; (payload)++)

/* Has room for @len bytes from the entry on. These seven return memory for free(), or NULL. */
struct message *message_alloc(size_t len, uint32_t nr_payloads);
/* Copies @entry, and the arguments and @attached more bytes from @args. */
struct message *message_new(const struct entry *entry, const void *args,
			    const struct entry_shape *shape, size_t attached);
/* The copy's payloads have the same data and holders. */
struct message *message_copy(const struct message *message);
/* Makes a message of a server's completion, whose payloads lie in @pool or else in the message. */
struct message *message_of_result(const struct entry *entry, const void *args, char *pool);
/* Makes a message that has no tensors. */
struct message *message_plain(const struct entry *entry, const void *args);
/* Makes a message of @cqe. An error gets this thread's error message as its argument. */
struct message *message_answer(enum entry_type type, uint32_t ring, struct stage_cqe cqe);
/* The same for the result of @request, from somebody who answers in the server's place. */
struct message *message_answer_to(const struct message *request, int res, uint8_t cqe_flags);
/* The size of the one buffer that a request needs in the server's pool, or 0. */
uint64_t message_room(const struct message *message);
/* Makes the records of its payloads name such a buffer. */
void message_place_payloads(struct message *message, const struct stage_buffer_record *room);
/* Frees the messages on @list, and not what their payloads refer to. */
void messages_free(struct list *list);

/* The result of a cancel that has ended @nr requests. */
static inline int cancel_result(unsigned int nr)
{
	return nr ? (int)nr : fail(-ENOENT, "no such request is parked");
}

static inline char *message_args(const struct message *message)
{
	return (char *)(&message->entry + 1);
}

static inline struct message *message_pop(struct list *list)
{
	struct message *message = list_first(list, struct message, link);

	if (!message)
		return NULL;
	/* list_del(), spelled out so that the analyzer sees the message leave the list. */
	list->next = message->link.next;
	list->next->prev = list;
	list_init(&message->link);
	return message;
}
