/* Intrusive, circular, doubly linked lists. A node on no list points to itself. */
#pragma once

#include "core/util.h"

struct list {
	struct list *next, *prev;
};

static inline void list_init(struct list *list)
{
	list->next = list;
	list->prev = list;
}

static inline bool list_empty(const struct list *list)
{
	return list->next == list;
}

static inline void list_add_tail(struct list *list, struct list *node)
{
	node->next = list;
	node->prev = list->prev;
	list->prev->next = node;
	list->prev = node;
}

static inline void list_add_head(struct list *list, struct list *node)
{
	list_add_tail(list->next, node);
}

/* Like list_del(), but leaves the node's links stale, so list_empty() on it is meaningless. */
static inline void list_unlink(struct list *node)
{
	node->prev->next = node->next;
	node->next->prev = node->prev;
}

/* Harmless for a node on no list. */
static inline void list_del(struct list *node)
{
	list_unlink(node);
	list_init(node);
}

/* Moves all of @from to the end of @list. */
static inline void list_splice_tail(struct list *list, struct list *from)
{
	if (list_empty(from))
		return;
	from->next->prev = list->prev;
	list->prev->next = from->next;
	from->prev->next = list;
	list->prev = from->prev;
	list_init(from);
}

static inline void *list_owner(const struct list *list, struct list *node, size_t offset)
{
	return node == list ? NULL : (char *)node - offset;
}

/* These give NULL at the end of the list. */
#define list_first(list, type, member) \
	((type *)list_owner(list, (list)->next, offsetof(type, member)))
#define list_last(list, type, member) \
	((type *)list_owner(list, (list)->prev, offsetof(type, member)))
#define list_next(list, item, member) \
	((typeof(item))list_owner(list, (item)->member.next, offsetof(typeof(*(item)), member)))

#define list_for_each(item, list, member)                                \
	for ((item) = list_first(list, typeof(*(item)), member); (item); \
	     (item) = list_next(list, item, member))

/* The body may remove @item, but no other. */
#define list_for_each_safe(item, following, list, member)        \
	for ((item) = list_first(list, typeof(*(item)), member); \
	     (item) && ((following) = list_next(list, item, member), true); (item) = (following))
