#include "server/ring/undo.h"

#include "io/undo.h"
#include "server/op/opdef.h"
#include "server/ring/complete.h"
#include "server/value.h"

/*
 * A popped tuple on its way back. It is a chore while its map is busy, and displaced while its key
 * has been put anew.
 */
struct returning {
	struct server *server;
	struct chore chore;
	struct list link;
	struct receipt receipt;
	struct map_request put;
};

/* NULL if the map has since been cleared or removed, which would have dropped the key. */
static struct named_map *map_of(struct server *server, const struct receipt *receipt)
{
	struct named_map *named = id_table_get(&server->maps, receipt->map);

	return named && named->epoch == receipt->epoch ? named : NULL;
}

static void drop_values(struct server *server, struct map_request *put)
{
	for (struct map_value *head; (head = put->values);) {
		put->values = head->next;
		value_free(server, to_value(head));
	}
}

/* Copies the record that starts the @len shared bytes at @args. Returns its size, or 0. */
static uint32_t copy_head(struct stage_tensor_record *head, const char *args, uint32_t len)
{
	if (len < sizeof(*head))
		return 0;
	memcpy(head, args, sizeof(*head));
	compiler_barrier();
	return record_measure(head, len, STAGE_MAX_INLINE);
}

static int read_values(struct handle *handle, struct map_request *put, const char *args,
		       uint32_t len, bool seen)
{
	_Alignas(STAGE_ARG_ALIGN) char copy[MAX_RECORD_SIZE];
	struct stage_tensor_record *record = (void *)copy;
	struct map_value **last = &put->values;

	do {
		uint32_t size = copy_head(record, args, len);
		struct value *value;
		int ret;

		if (!size || record->field >= handle->named->map.config.nr_fields ||
		    put->fields >> record->field)
			return fail(-EINVAL, "a returned tensor's record is malformed");
		memcpy(record + 1, args + sizeof(*record), size - sizeof(*record));
		record->flags = seen || record->flags & STAGE_TENSOR_SHARED ? 0 : STAGE_TENSOR_COPY;
		record->segment = 0;
		record->cuda_ordinal = 0;
		ret = value_read(handle, record->field, copy, size, &value);
		if (ret)
			return ret;
		*last = &value->head;
		last = &value->head.next;
		put->fields |= BIT(record->field);
		put->bytes += value->head.nbytes;
		args += size;
		len -= size;
	} while (len);
	return 0;
}

/* Returns as map_undo_pop(). */
static int try_put_back(struct returning *tuple)
{
	struct named_map *named = map_of(tuple->server, &tuple->receipt);

	if (named)
		return map_undo_pop(&named->map, &tuple->put,
				    &(struct map_receipt){ tuple->receipt.rank });
	drop_values(tuple->server, &tuple->put);
	return 0;
}

/* Takes over the tuple. */
static void put_back(struct chore *chore)
{
	struct returning *tuple = container_of(chore, struct returning, chore);
	int ret = try_put_back(tuple);

	slice_spend(&tuple->server->slice, 1);
	if (ret == -EBUSY) {
		chore_add(tuple->server, chore, put_back);
	} else if (ret) {
		list_add_tail(&tuple->server->displaced, &tuple->link);
		map_of(tuple->server, &tuple->receipt)->nr_displaced++;
	} else {
		free(tuple);
	}
}

int undo_values(struct server *server, const struct receipt *receipt, struct map_request *put)
{
	struct returning *tuple = malloc(sizeof(*tuple));

	if (!tuple) {
		drop_values(server, put);
		return fail_nomem();
	}
	*tuple = (struct returning){ server, .receipt = *receipt, .put = *put };
	tuple->put.key = receipt->key;
	chore_init(&tuple->chore);
	put_back(&tuple->chore);
	return 0;
}

int undo_pop(struct conn *conn, const struct receipt *receipt, const char *args, uint32_t len,
	     bool seen)
{
	struct server *server = conn->server;
	struct handle handle = { .named = map_of(server, receipt), .conn = conn };
	struct map_request put = { .values = NULL };
	int ret;

	if (!handle.named)
		return 0;
	/* The records were in the pool a moment ago, and others may have taken their room. */
	server->pool.grace = server->pool.limit;
	ret = read_values(&handle, &put, args, len, seen);
	server->pool.grace = 0;
	if (ret) {
		drop_values(server, &put);
		return ret;
	}
	return undo_values(server, receipt, &put);
}

void undo_retry_displaced(struct server *server)
{
	struct returning *tuple, *next;
	uint32_t steps = 0;

	list_for_each_safe(tuple, next, &server->displaced, link) {
		struct named_map *named = map_of(server, &tuple->receipt);

		steps++;
		if (try_put_back(tuple))
			continue;
		if (named)
			named->nr_displaced--;
		list_del(&tuple->link);
		free(tuple);
	}
	slice_spend(&server->slice, steps);
}

static void drop_refs(struct conn *conn, const char *args, uint32_t len)
{
	struct stage_tensor_record head;

	for (uint32_t size; (size = copy_head(&head, args, len)); args += size, len -= size)
		ref_drop(conn, head.ref);
}

/* @cqe is a private copy of the completion with that @index. Its arguments may be shared. */
static void undo(struct server_ring *ring, uint32_t index, const struct stage_cqe *cqe,
		 const char *args)
{
	union {
		struct stage_buffer_record buffer;
		struct stage_lease_record lease;
	} lead;
	const struct receipt *receipt = &ring->receipts[index & ring->mem.mask];
	struct conn *conn = ring->conn;
	uint32_t skip = 0;

	if (cqe->arg_len < sizeof(lead))
		return;
	memcpy(&lead, args, sizeof(lead));
	if (cqe->opcode == STAGE_OP_POP) {
		undo_pop(conn, receipt, args, cqe->arg_len, false);
	} else if (cqe->opcode == STAGE_OP_LEASE) {
		struct named_map *named = map_of(ring->server, receipt);
		struct map_lease *lease =
			named ? map_find_lease(&named->map, lead.lease.token) : NULL;

		if (lease)
			map_undo_lease(lease);
		skip = sizeof(lead.lease);
	} else if (cqe->opcode == STAGE_OP_OPEN) {
		struct handle *handle = handle_find(conn, cqe->value);

		if (handle)
			handle_close(handle);
	} else if (cqe->opcode == STAGE_OP_ALLOC) {
		ref_drop(conn, lead.buffer.ref);
	}
	if (cqe->nr_tensors)
		drop_refs(conn, args + skip, cqe->arg_len - skip);
}

static struct stage_cqe cancelled(const struct stage_cqe *cqe)
{
	return (struct stage_cqe){ cqe->user_data, -ECANCELED, cqe->opcode };
}

/*
 * Takes a step of the chore for the result with that @index, if the slice has one left. The
 * result's map is held from here on, so that no reader finds only some of its keys back.
 */
static bool chore_step(struct server_ring *ring, uint32_t index, const struct stage_cqe *cqe)
{
	struct server *server = ring->server;
	struct named_map *named = map_of(server, &ring->receipts[index & ring->mem.mask]);

	if (!slice_step(&server->slice))
		return false;
	if (named && (cqe->opcode == STAGE_OP_POP || cqe->opcode == STAGE_OP_LEASE))
		named->held_until = server->undo_rounds + 1;
	ring->next_undone = index + 1;
	return true;
}

/* These two return false if they are @in_chore and its slice is over. */
static bool undo_posted(struct server_ring *ring, const struct stage_sqe *cancel, bool in_chore)
{
	uint32_t index = first_untaken(&ring->mem, load_acquire(&ring->mem.header->cq_head));
	uint32_t end = ring->cq_tail;

	if (index - ring->cq_head > end - ring->cq_head)
		return true;
	for (; index != end; index++) {
		struct stage_cqe *slot = &ring->mem.cqes[index & ring->mem.mask], cqe;

		if (in_chore && (int32_t)(index - ring->next_undone) < 0)
			continue;
		cqe = *slot;
		compiler_barrier();
		if (!give_up_undoes(cancel, &cqe) ||
		    !args_lie_in_ring(ring, cqe.arg_off, cqe.arg_len))
			continue;
		if (in_chore && !chore_step(ring, index, &cqe))
			return false;
		undo(ring, index, &cqe, ring->mem.cq_args + cqe.arg_off);
		*slot = cancelled(&cqe);
	}
	return true;
}

static bool undo_backlog(struct server_ring *ring, const struct stage_sqe *cancel, bool in_chore)
{
	uint32_t index = ring->cq_tail;
	struct request *req;

	list_for_each(req, &ring->backlog, link) {
		bool undoes = give_up_undoes(cancel, &req->cqe);

		if (undoes && req->state == REQUEST_UNFILLED) {
			/* Its copy from a GPU undoes it on ending. */
			req->cqe.res = -ECANCELED;
		} else if (undoes && req->state == REQUEST_BACKLOGGED) {
			if (in_chore && !chore_step(ring, index, &req->cqe))
				return false;
			undo(ring, index, &req->cqe, req->spilled_args);
			req->cqe = cancelled(&req->cqe);
			free(req->spilled_args);
			req->spilled_args = NULL;
		}
		index++;
	}
	return true;
}

static const struct stage_sqe cancel_all = { .flags = STAGE_SQE_ALL };

static void undo_slice(struct chore *chore)
{
	struct server_ring *ring = container_of(chore, struct server_ring, undoing);
	struct server *server = ring->server;

	if (!undo_posted(ring, &cancel_all, true) || !undo_backlog(ring, &cancel_all, true)) {
		chore_add(server, chore, undo_slice);
		return;
	}
	if (!--server->nr_undoing)
		server->undo_rounds++;
	if (ring->stopped)
		cq_discard_backlog(ring);
}

/* Spends a step for each untaken result. False, and none is spent, if the slice has too few. */
static bool spend_on_all(struct server_ring *ring)
{
	struct slice *slice = &ring->server->slice;
	uint32_t nr = (uint32_t)ring->completed - load_relaxed(&ring->mem.header->cq_head);

	if (nr && (uint64_t)slice->spent + nr > slice->size)
		return false;
	slice_spend(slice, nr);
	return true;
}

bool undo_results(struct server_ring *ring, const struct stage_sqe *cancel)
{
	server_assert_locked(ring->server);
	if (chore_is_due(&ring->undoing))
		return false;
	if (cancel->flags & STAGE_SQE_ALL && !ring->undo_postponed && !spend_on_all(ring)) {
		ring->undo_postponed = true;
		ring->next_undone = ring->cq_head;
		ring->server->nr_undoing++;
		chore_add(ring->server, &ring->undoing, undo_slice);
		return false;
	}
	/* After the chore, this finds only what has completed since. */
	ring->undo_postponed = false;
	undo_posted(ring, cancel, false);
	undo_backlog(ring, cancel, false);
	return true;
}

void undo_at_end(struct server_ring *ring)
{
	/* First, so that no key that is put back goes to this ring again. */
	ring->stopped = true;
	if (load_relaxed(&ring->mem.claims->undo_at_end))
		undo_results(ring, &cancel_all);
}
