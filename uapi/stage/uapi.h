/**
 * DOC: The binary contract between a server and its clients
 *
 * All integers are in host byte order. Reserved fields and unknown flags must be zero, and are
 * refused with EINVAL otherwise. Deadlines are absolute CLOCK_MONOTONIC nanoseconds; 0 is none.
 */
#ifndef STAGE_UAPI_H
#define STAGE_UAPI_H

#include <linux/ioctl.h>
#include <linux/types.h>

#ifdef __cplusplus
#define STAGE_ASSERT_SIZE(tag, size) static_assert(sizeof(struct tag) == (size), "size is ABI")
#else
#define STAGE_ASSERT_SIZE(tag, size) _Static_assert(sizeof(struct tag) == (size), "size is ABI")
#endif

#define STAGE_MAGIC	       0x45475453U /* "STGE" */
#define STAGE_PROTOCOL_VERSION 1

/**
 * define STAGE_FEAT_LEASES - What a server can do beyond the base protocol.
 */
#define STAGE_FEAT_LEASES	   (1U << 0)
#define STAGE_FEAT_WATCHED_WRITERS (1U << 1)
#define STAGE_FEAT_MAP_OPTIONS	   (1U << 2)  /* see struct stage_option_record */
#define STAGE_FEAT_CONTAINS	   (1U << 3)  /* STAGE_OP_CONTAINS */
#define STAGE_FEAT_ABANDON	   (1U << 4)  /* STAGE_SQE_WATCHED on a close */
#define STAGE_FEAT_GIVE_UP	   (1U << 5)  /* see struct stage_ring_claims */
#define STAGE_FEAT_HEIRS	   (1U << 6)  /* STAGE_MSG_HEIR */
#define STAGE_FEAT_COPIES	   (1U << 7)  /* STAGE_TENSOR_COPY */
#define STAGE_FEAT_PIPELINES	   (1U << 8)  /* groups, batches, expiry and lease terms */
#define STAGE_FEAT_POSTED	   (1U << 9)  /* STAGE_SQE_POSTED and STAGE_OP_CATCH_UP */
#define STAGE_FEAT_SNAPSHOTS	   (1U << 10) /* STAGE_MSG_SAVE and STAGE_MSG_RESTORE */

/**
 * define STAGE_MAX_FIELDS - Limits. Text lengths leave out the terminating NUL.
 */
#define STAGE_MAX_FIELDS      64
#define STAGE_MAX_DIMS	      32
#define STAGE_MAX_NAME	      255 /* of a map, with its container */
#define STAGE_MAX_FIELD_NAME  63
#define STAGE_MAX_GROUPS      32
#define STAGE_MAX_GROUP_NAME  63
#define STAGE_MAX_DEVICE_NAME 255
#define STAGE_MAX_ENDPOINT    107
#define STAGE_MAX_MESSAGE     4095
#define STAGE_MAX_TRAILER     4096	   /* bytes of option records in a description */
#define STAGE_MAX_INLINE      512	   /* payload bytes of one tensor in an argument area */
#define STAGE_MAX_ENTRIES     65536	   /* requests in flight on one ring */
#define STAGE_MAX_BATCH	      65536	   /* keys that one read takes */
#define STAGE_MAX_PUT_BATCH   16777216	   /* keys that one request puts */
#define STAGE_MAX_RUNS	      262144	   /* of a batch; see struct stage_run_record */
#define STAGE_MAX_RINGS	      1024	   /* of one context */
#define STAGE_MAX_CLIENTS     4096	   /* contexts of one server */
#define STAGE_MAX_MAPS	      65536	   /* of one server */
#define STAGE_MAX_HANDLES     262144	   /* open map handles of one context */
#define STAGE_MAX_REFS	      16777215	   /* buffer references of one context */
#define STAGE_MAX_POOL	      (1ULL << 41) /* bytes */

/**
 * enum stage_dtype - The type of a tensor's elements.
 */
enum stage_dtype {
	STAGE_BOOL = 1,
	STAGE_INT8 = 2,
	STAGE_INT16 = 3,
	STAGE_INT32 = 4,
	STAGE_INT64 = 5,
	STAGE_UINT8 = 6,
	STAGE_UINT16 = 7,
	STAGE_UINT32 = 8,
	STAGE_UINT64 = 9,
	STAGE_FLOAT16 = 10,
	STAGE_BFLOAT16 = 11,
	STAGE_FLOAT32 = 12,
	STAGE_FLOAT64 = 13,
	STAGE_COMPLEX32 = 14,
	STAGE_COMPLEX64 = 15,
	STAGE_COMPLEX128 = 16,
	STAGE_FLOAT8_E3M4 = 17,
	STAGE_FLOAT8_E4M3 = 18,
	STAGE_FLOAT8_E4M3B11FNUZ = 19,
	STAGE_FLOAT8_E4M3FN = 20,
	STAGE_FLOAT8_E4M3FNUZ = 21,
	STAGE_FLOAT8_E5M2 = 22,
	STAGE_FLOAT8_E5M2FNUZ = 23,
	STAGE_FLOAT8_E8M0FNU = 24,
	/* N byte strings: N + 1 rising __u64 offsets, the first 0, then the bytes they index. */
	STAGE_STRING = 25,
};

/**
 * enum stage_op - The requests.
 *
 * Each opcode lists the members of struct stage_sqe that it reads, then what its struct stage_cqe
 * carries. The others must be zero, except @user_data and @deadline, which any request may have.
 * Reads, contains, drops, listings and returns of one key may also set @group.
 */
enum stage_op {
	STAGE_OP_NOP = 0,
	/*
	 * map, key, fields, args: a tensor record for each field -> key. STAGE_SQE_WAIT says that
	 * the client has waited for memory already: the server's records of this one put may then
	 * take the pool past its limit.
	 */
	STAGE_OP_PUT = 1,
	/*
	 * map, key, fields, value: the most payload bytes to accept, or 0 for any -> key,
	 * nr_tensors, args: tensor records. After -EOWNERDEAD, value is the process that died.
	 */
	STAGE_OP_GET = 2,
	STAGE_OP_POP = 3,
	/*
	 * The same, with fields only under STAGE_SQE_AS_POP. A struct stage_lease_record leads
	 * the tensor records.
	 */
	STAGE_OP_LEASE = 4,
	/*
	 * map, value: the lease's token. An ack may add fields, with args as in a put. A nack's key
	 * is its delay in nanoseconds, and one of the context's own lease needs no map.
	 *
	 * An ack's key, unless it is 0, counts the consecutive tokens of a batch from value on. It
	 * ends those of their leases that still hold. This needs STAGE_FEAT_PIPELINES.
	 */
	STAGE_OP_ACK = 5,
	STAGE_OP_NACK = 6,
	/* value: the user_data of requests on this ring -> res: how many it ended, or -ENOENT */
	STAGE_OP_CANCEL = 7,
	/*
	 * args: a struct stage_map_record, value: the features whose options the client knows, or 0
	 * if the server lacks STAGE_FEAT_MAP_OPTIONS -> value: the handle, args: the live map's
	 * record. A map that has any other option is refused with -EOPNOTSUPP.
	 */
	STAGE_OP_OPEN = 8,
	/*
	 * map. With STAGE_SQE_WATCHED, a watched handle's readers are told of a death. Under
	 * STAGE_FEAT_GIVE_UP, value: how many returns through the handle are still to come. It
	 * lasts until they have.
	 */
	STAGE_OP_CLOSE = 9,
	/* map */
	STAGE_OP_CLEAR = 10,
	STAGE_OP_FINISH = 11,
	STAGE_OP_RESET = 12,
	/* map, args: the message, without a NUL */
	STAGE_OP_ABORT = 13,
	/* args: the name, without a NUL -> res: how many maps went */
	STAGE_OP_REMOVE = 14,
	/*
	 * value: bytes, map: a GPU map for its memory -> args: a struct stage_buffer_record and,
	 * under STAGE_FEAT_GIVE_UP, value: the bytes again. Under that feature @key may be the
	 * handle of a put that needs the buffer, and a wait then ends once its map refuses all
	 * puts. Under it too, STAGE_SQE_UNDELIVERED asks for host memory for a tuple that is being
	 * returned, which may pass the pool's limit by an eighth and is never waited for.
	 */
	STAGE_OP_ALLOC = 15,
	/*
	 * key: an enum stage_stat_kind, value: a cursor, 0 at first -> value: the next cursor,
	 * args: one record, or none past the last. With @map set instead, that map's record.
	 */
	STAGE_OP_STAT = 16,
	/*
	 * map, key -> res: 1 if the key is complete, and otherwise 0. With STAGE_SQE_ALL and no key
	 * -> value: how many are.
	 */
	STAGE_OP_CONTAINS = 17,
	/*
	 * map, key, fields, args: those of a pop, which this undoes, value: 0, or 1 more than the
	 * stamp of a pop that has no receipt. With no map, value is the index of that pop's
	 * completion on this ring.
	 */
	STAGE_OP_RETURN = 18,

	/* These need STAGE_FEAT_PIPELINES. */

	/* map, key -> res: how many keys went */
	STAGE_OP_DROP = 19,
	STAGE_OP_DROP_BELOW = 20,
	/* map, value: the lease's token */
	STAGE_OP_RENEW = 21,
	/*
	 * map, value: a cursor, 0 at first -> res: how many keys, value: the next cursor or 0,
	 * args: a struct stage_key_info for each
	 */
	STAGE_OP_KEYS = 22,
	/*
	 * map, fields, args: a batch -> value: how many keys were stored, also after an error. If
	 * the map picked them, args: a tensor of __s64 pairs, each a first key and a count.
	 */
	STAGE_OP_PUT_BATCH = 23,
	/*
	 * map, fields and value as for one key, args: a struct stage_batch_terms -> value: how many
	 * keys, args: a batch
	 *
	 * With STAGE_SQE_ALL it only counts. It waits as usual, but then takes nothing and fails
	 * with -EOVERFLOW, as it does in place of -EAGAIN and -ETIMEDOUT -> value: see
	 * STAGE_COUNT_ENDED.
	 */
	STAGE_OP_POP_BATCH = 24,
	STAGE_OP_LEASE_BATCH = 25,
	/* args: a batch that was read, whose pops or leases this undoes; map: its map, or 0 */
	STAGE_OP_RETURN_BATCH = 26,

	/*
	 * Needs STAGE_FEAT_POSTED. map. Starts after all that its context has submitted, on any
	 * ring. With STAGE_SQE_ALL, the handle's parked posted puts are admitted past the bounds.
	 */
	STAGE_OP_CATCH_UP = 27,
};

/**
 * define STAGE_SQE_NOWAIT - The flags of struct stage_sqe, and the opcodes that take each.
 */
#define STAGE_SQE_NOWAIT    (1U << 0)  /* PUT, GET, POP, LEASE: -EAGAIN instead of parking */
#define STAGE_SQE_WAIT	    (1U << 1)  /* OPEN, ALLOC: park instead of failing; see PUT too */
#define STAGE_SQE_WATCHED   (1U << 2)  /* OPEN: tell readers if this process dies; see CLOSE */
#define STAGE_SQE_TO_HOST   (1U << 3)  /* GET, POP, LEASE: copy device tensors to the host's pool */
#define STAGE_SQE_AS_POP    (1U << 4)  /* LEASE, LEASE_BATCH: a pop that a nack can undo */
#define STAGE_SQE_LATEST    (1U << 5)  /* GET: the largest complete key that is at least key */
#define STAGE_SQE_COLUMNS   (1U << 6)  /* a batch read: -EINVAL unless the rows make columns */
#define STAGE_SQE_POSTED    (1U << 7)  /* puts: pass no parked put; nobody waits for their start */
#define STAGE_SQE_ANY_KEY   (1U << 8)  /* PUT, POP, LEASE: the map picks the key */
#define STAGE_SQE_ALL	    (1U << 9)  /* CANCEL: all that is parked; see CONTAINS, POP_BATCH */
#define STAGE_SQE_CONTAINER (1U << 10) /* REMOVE: the name is a container's */
/* GET, POP, LEASE: if a tensor's segment is not imported, -EREMOTE and value: its id */
#define STAGE_SQE_IMPORT_FIRST (1U << 11)
#define STAGE_SQE_UNDELIVERED  (1U << 12) /* NACK: it does not count as a delivery; see ALLOC */
#define STAGE_SQE_GIVE_UP      (1U << 13) /* CANCEL: also undo the results that are not yet taken */
#define STAGE_SQE_WITHDRAWN    (1U << 14) /* any: do nothing, and complete with -ECANCELED */
/* POP: in its result, RETURN: in its own arguments, a receipt follows the tensor records */
#define STAGE_SQE_RECEIPT (1U << 15)

#define STAGE_GROUP_DEAD 255 /* the keys that were set aside */

/**
 * struct stage_sqe - A request.
 *
 * See enum stage_op for what each one sets. With the library, a prep such as stage_prep_put() fills
 * all but @user_data, which comes back in the completion.
 */
struct stage_sqe {
	__u8 opcode;
	union {
		__u8 group; /* 0, or 1 more than a group's index, or STAGE_GROUP_DEAD */
		__u8 resv1; /* its name in 0.1.0 */
	};
	__u16 flags;
	__u32 map; /* a handle from STAGE_OP_OPEN */
	__aligned_u64 user_data;
	__aligned_u64 deadline;
	__s64 key;
	__aligned_u64 fields; /* bit N selects field N */
	__aligned_u64 value;
	__u32 arg_off; /* into the SQ's argument area; a multiple of STAGE_ARG_ALIGN */
	__u32 arg_len;
	__aligned_u64 resv2;
};
STAGE_ASSERT_SIZE(stage_sqe, 64);

/**
 * define STAGE_CQE_REFS - The flags of struct stage_cqe.
 */
#define STAGE_CQE_REFS	 (1U << 0) /* the tensor records hold references to release */
#define STAGE_CQE_DEVICE (1U << 1) /* they may lie in device memory */
#define STAGE_CQE_UNDONE (1U << 2) /* the put was admitted, but its copy to a GPU failed */
/* The put is posted and has STAGE_SQE_WAIT, and the pool is past its limit: post no more such. */
#define STAGE_CQE_OVERDRAWN (1U << 3)
#define STAGE_CQE_RECEIPT   (1U << 4) /* see STAGE_SQE_RECEIPT */

/**
 * struct stage_cqe - A completion.
 *
 * See enum stage_op for what each one carries. With the library, stage_cqe_result() and
 * stage_cqe_take() read its arguments.
 */
struct stage_cqe {
	__aligned_u64 user_data;
	__s32 res; /* if it is -errno, the arguments, if any, are a NUL-ended message */
	__u8 opcode;
	__u8 flags;
	__u16 nr_tensors;
	union {
		__s64 key;
		__aligned_u64 value;
	};
	__u32 arg_off; /* into the CQ's argument area */
	__u32 arg_len;
};
STAGE_ASSERT_SIZE(stage_cqe, 32);

/*
 * Arguments
 */
#define STAGE_ARG_ALIGN 16

/**
 * define STAGE_TENSOR_SHARED - The flags of a tensor's record.
 */
/* In a read: others may hold these bytes, so do not write to them. */
#define STAGE_TENSOR_SHARED (1U << 0)
/* In a put: the bytes were copied for this tensor alone, and the client will not use them again. */
#define STAGE_TENSOR_COPY (1U << 1)
/* In a read: the field never came. An empty tensor of STAGE_UINT8 holds its place. */
#define STAGE_TENSOR_MISSING (1U << 2)

/**
 * struct stage_tensor_record - A tensor among the arguments of an entry.
 *
 * Followed by @ndim __s64 dimensions and, if @ref is 0, by the payload. Both are padded to
 * STAGE_ARG_ALIGN. A request's records are in the order of their fields.
 */
struct stage_tensor_record {
	__u8 dtype;
	__u8 ndim;
	__u8 field;
	__u8 flags;
	__u32 ref;	      /* the context's reference to the buffer that holds the payload */
	__aligned_u64 offset; /* of the payload in the pool, or its device address in the server */
	__aligned_u64 nbytes;
	/* In completions only. @segment is 0 unless the payload is in device memory. */
	__u32 segment;
	union {
		__u32 cuda_ordinal; /* in the server's process */
		/* With no @segment, in the first record of a pop that has no receipt. */
		__u32 stamp;
	};
};
STAGE_ASSERT_SIZE(stage_tensor_record, 32);

/**
 * struct stage_lease_record - What leads the tensor records of a lease.
 */
struct stage_lease_record {
	__aligned_u64 token;
	__u32 deliveries; /* 1 the first time that the key is leased */
	__u32 resv;
};
STAGE_ASSERT_SIZE(stage_lease_record, 16);

/**
 * struct stage_batch_terms - When a read of several keys ends.
 *
 * It ends when @count keys are ready, or when @min_count have been ready for @linger. A finished
 * stream gives what is left. No read takes more than STAGE_MAX_BATCH keys.
 *
 * With @max_size, a key after the first is left if its payload would take the batch past that many
 * bytes. Unlike the request's own bound, this one counts the records of the keys before it.
 */
struct stage_batch_terms {
	__u32 count;
	__u32 min_count;      /* 0 is 1 */
	__aligned_u64 linger; /* in nanoseconds */
	__aligned_u64 ragged; /* for columns, the fields that may differ in their first dimension */
	__aligned_u64 max_size;
};
STAGE_ASSERT_SIZE(stage_batch_terms, 32);

/**
 * define STAGE_COUNT_ENDED - In the value of a batch read that only counts: no other key will come.
 *
 * The map is finished, so only the end of a lease can make more keys ready. The lower bits say how
 * many are ready, up to the terms' count. A key that would be leased alone stands for that many.
 */
#define STAGE_COUNT_ENDED (1ULL << 32)

/**
 * define STAGE_MAX_INLINE_BATCH - The most bytes of a batch that lie in an argument area.
 */
#define STAGE_MAX_INLINE_BATCH (32 << 10)

/**
 * struct stage_batch_record - Several keys with their tensors, which are its rows.
 *
 * A batch travels as the payload of one tensor record, for field 0, of STAGE_UINT8 with one
 * dimension. It begins with this record, whose offsets count from that beginning and are multiples
 * of STAGE_ARG_ALIGN. In a put, a row that lies in an argument area is at most STAGE_MAX_INLINE.
 */
struct stage_batch_record {
	__u32 nr_keys;
	__u32 keys_off;	    /* a __s64 for each; 0 in a put lets the map pick them */
	__u32 receipts_off; /* a struct stage_receipt_record for each; 0 in a put */
	__u32 runs_off;	    /* a struct stage_run_record for each run, by their first rows */
	__u32 runs_len;
	__u32 map;  /* in a read, tells the server which map a return is for */
	__u8 group; /* in a read, as in its SQE */
	__u8 resv1;
	__u16 flags; /* in a read, STAGE_SQE_COLUMNS if its SQE had that */
	__u32 resv2;
	__aligned_u64 ragged; /* in a read, as in its terms */
	__aligned_u64 resv3;
};
STAGE_ASSERT_SIZE(stage_batch_record, 48);

/**
 * struct stage_receipt_record - What a read did with a key.
 *
 * @token and @deliveries are those of a lease. For a pop, @token is 0, and the rest lets the server
 * put the key back where it stood.
 */
struct stage_receipt_record {
	__aligned_u64 token;
	__s64 rank;
	__aligned_u64 born;
	__u32 deliveries;
	__u32 epoch;
};
STAGE_ASSERT_SIZE(stage_receipt_record, 32);

/*
 * A flag of struct stage_run_record. The run lies in the same buffer as its field's last run that
 * has a reference, follows the rows there, and shares that reference.
 */
#define STAGE_RUN_CONTINUES (1U << 0)
/*
 * Its rows differ in their first dimension, and its tensor is all of them, of a dtype of fixed
 * size. After the shape comes a __u64 for each row, which is where it ends in that dimension, and
 * zeros up to a multiple of STAGE_ARG_ALIGN.
 */
#define STAGE_RUN_RAGGED (1U << 1)

/**
 * struct stage_run_record - Rows of one field that have one shape, and lie side by side.
 *
 * @tensor is the first, and its shape follows as in any record. With no @ref, its payload lies in
 * the batch, at @offset. A batch that crosses hosts or the character device has no @ref.
 */
struct stage_run_record {
	__u32 first; /* the index of its first key */
	__u32 nr_rows;
	__u32 flags;
	__u32 resv;
	struct stage_tensor_record tensor;
};
STAGE_ASSERT_SIZE(stage_run_record, 48);

/**
 * enum stage_key_state - Where a key stands.
 */
enum stage_key_state {
	STAGE_KEY_INCOMPLETE = 1,
	STAGE_KEY_COPYING = 2, /* to its GPU */
	STAGE_KEY_READY = 3,
	STAGE_KEY_LEASED = 4,
	STAGE_KEY_DELAYED = 5, /* by a nack */
	STAGE_KEY_DEAD = 6,    /* set aside */
	STAGE_KEY_TAKEN = 7,   /* by the group whose handle lists it */
};

/**
 * define STAGE_KEYS_PER_PAGE - The most keys that one request lists.
 */
#define STAGE_KEYS_PER_PAGE 256

/**
 * struct stage_key_info - A key of a map, from stage_list_keys().
 *
 * If several groups hold leases of it, the holder is that of the oldest lease.
 */
struct stage_key_info {
	__s64 key;
	__aligned_u64 fields; /* those that it holds */
	__aligned_u64 bytes;
	__aligned_u64 age;	/* nanoseconds since its first field */
	__aligned_u64 held_for; /* nanoseconds since it was leased */
	__u32 state;		/* an enum stage_key_state */
	__u32 deliveries;
	__u32 groups; /* bit N: group N has yet to take it */
	__u32 pid;    /* of the lease's holder */
	__u32 resv[6];
	char host[48]; /* of the holder; empty for the server's own */
};
STAGE_ASSERT_SIZE(stage_key_info, 128);

struct stage_buffer_record {
	__aligned_u64 offset; /* as in a tensor's record, like @segment */
	__u32 ref;
	__u32 segment;
};
STAGE_ASSERT_SIZE(stage_buffer_record, 16);

/* An allocation of device memory, which a client in another process imports once. */
struct stage_segment_record {
	__aligned_u64 address; /* in the server's process */
	__aligned_u64 size;
	__u8 uuid[16]; /* of its card */
};
STAGE_ASSERT_SIZE(stage_segment_record, 32);

/**
 * define STAGE_ANY_DIM - In a field's shape, matches any length.
 */
#define STAGE_ANY_DIM (-1)

#define STAGE_FIELD_SHAPED (1U << 0) /* @ndim and @shape constrain the tensors */

/**
 * struct stage_field_record - A field, after a struct stage_map_record.
 *
 * With STAGE_FIELD_SHAPED in @flags, @ndim and @shape constrain its tensors.
 */
struct stage_field_record {
	char name[STAGE_MAX_FIELD_NAME + 1]; /* padded with NULs; may be empty */
	__u8 dtype;
	__u8 ndim;
	__u8 flags;
	__u8 resv[5];
	__s64 shape[STAGE_MAX_DIMS]; /* zero past @ndim */
};
STAGE_ASSERT_SIZE(stage_field_record, 328);

/**
 * define STAGE_MAP_ORDERED - The flags of a map's description.
 */
#define STAGE_MAP_ORDERED	 (1U << 0) /* popitem takes the smallest key, not the oldest */
#define STAGE_MAP_SOFT_PLACEMENT (1U << 1) /* settle for another device if none matches */

/**
 * struct stage_map_record - A map's name and description, in an open and in its answer.
 *
 * Followed by @nr_fields field records, and then by option records up to the end of the arguments.
 * With no field, it asks for an existing map by @name alone. The members are those of
 * struct stage_map_desc.
 */
struct stage_map_record {
	char name[STAGE_MAX_NAME + 1];
	char device[STAGE_MAX_DEVICE_NAME + 1];
	__aligned_u64 capacity;
	__aligned_u64 memory_limit;
	__u32 writers;
	__u32 flags;
	__u32 nr_fields;
	__u32 resv[3];
	/*
	 * In a request for cuda:N, stands for N as the client numbers the cards; with 0, N is the
	 * server's ordinal. If the server does not know the tag the open gets -EXDEV, and the
	 * client asks for cuda:UUID with the same tag, which the server then remembers.
	 */
	__aligned_u64 ordinal_tag;
	__u8 uuid[16]; /* in a reply, of the map's card; zero on the CPU */
};
STAGE_ASSERT_SIZE(stage_map_record, 576);

/**
 * struct stage_option_record - An option of a map, in the trailer after the field records.
 *
 * Followed by @len bytes of value, padded with zeros to a multiple of 8. A number is a __u64, and
 * an option that is 0 has no record. Each @type may come once, in any order. Types count from 1,
 * and each comes with a STAGE_FEAT_* bit.
 */
struct stage_option_record {
	__u32 type;
	__u32 len;
};
STAGE_ASSERT_SIZE(stage_option_record, 8);

/**
 * enum stage_option_type - The types of option records, all under STAGE_FEAT_PIPELINES.
 *
 * Each stands for the member of struct stage_map_desc that has its name.
 */
enum stage_option_type {
	STAGE_OPT_TTL = 1,
	STAGE_OPT_JOIN_TIMEOUT = 2,
	STAGE_OPT_LEASE_TIMEOUT = 3,
	STAGE_OPT_MAX_DELIVERIES = 4,
	STAGE_OPT_OVERFLOW = 5,
	STAGE_OPT_GROUPS = 6, /* not a number, but a struct stage_group for each group */
};

/**
 * enum stage_overflow - What a put does when it does not fit the map's bounds.
 */
enum stage_overflow {
	STAGE_OVERFLOW_WAIT = 0,
	STAGE_OVERFLOW_DROP_OLDEST = 1, /* drops the keys that a popitem would take first */
};

/**
 * struct stage_group - Readers that share a map's keys. Each group is offered each key once.
 */
struct stage_group {
	char name[STAGE_MAX_GROUP_NAME + 1]; /* padded with NULs; not empty */
	__aligned_u64 fields;		     /* those that it needs; 0 is all */
};
STAGE_ASSERT_SIZE(stage_group, 72);

/*
 * Shared memory
 *
 * Members that different sides write stand 128 bytes apart, since processors fetch cache lines in
 * pairs. Indices run freely and wrap at 2^32. A producer writes its entries, then stores the tail
 * with release ordering.
 *
 * Before sleeping, a side sets its "asleep" word, issues a full barrier and looks for work once
 * more. After storing a tail, the other side issues a full barrier and reads that word; if it can
 * swap it to 0 from anything else, it sends one byte on the ring's socket.
 *
 * If that was STAGE_HOST_ASLEEP, a client may send the byte on the host's bell instead, which wakes
 * a thread that is likely to be waiting for the request.
 */
#define STAGE_HOST_ASLEEP 2

struct stage_ring_header {
	/* Written by the client. */
	__u32 sq_tail;
	__u32 resv1[31];
	__u32 cq_head;
	__u32 resv2;
	__aligned_u64 sleeps;
	__u32 resv3[28];

	/* Written by the server. */
	__u32 sq_head;
	__u32 cq_tail;
	__u32 cq_backlog; /* 1 while completions wait for room; wake the server after making some */
	__u32 resv4[29];

	__u32 server_asleep;
	__u32 resv5[31];
	__u32 client_asleep;
	__u32 resv6[31];
};
STAGE_ASSERT_SIZE(stage_ring_header, 640);

/*
 * Follows the header under STAGE_FEAT_GIVE_UP, and lets a client give up without an answer.
 *
 * The server stores @sq_claimed and issues a full barrier before it reads the SQEs below that
 * index. A client sets STAGE_SQE_WITHDRAWN, issues a full barrier and reads @sq_claimed: an SQE
 * that is not below it will never be carried out.
 *
 * A cancel with STAGE_SQE_GIVE_UP undoes the reads, opens and allocations that it names, and turns
 * their CQEs into -ECANCELED. The client must leave those CQEs alone until sq_head has passed the
 * cancel. With @undo_at_end, the server undoes all that is not taken when the client goes.
 *
 * A client that may not wait for its answers sets @serve_at_end, and keeps those requests' buffers.
 * Before the ring ends, the server then starts what is left in it and admits its posted puts.
 */
struct stage_ring_claims {
	/* Written by the client. */
	__u32 cq_taken; /* cq_head + 1 once the result at the head has reached the caller */
	__u32 undo_at_end;
	__u32 serve_at_end;
	__u32 resv1[29];
	__u32 give_up_end; /* the SQ index after the last cancel with STAGE_SQE_GIVE_UP */
	__u32 resv2[31];

	/* Written by the server. */
	__u32 sq_claimed;
	__u32 resv3[31];
};
STAGE_ASSERT_SIZE(stage_ring_claims, 384);

/*
 * Where a ring's parts lie in its memory, which begins with the header. Each queue has @slots
 * entries, twice what the ring admits, so that every request in flight leaves room for a cancel.
 * A client with more than @slots requests submitted and not seen loses its connection.
 */
struct stage_ring_layout {
	__u32 slots;
	__u32 arg_size; /* of each argument area */
	__u32 sqes_off;
	__u32 cqes_off;
	__u32 sq_args_off;
	__u32 cq_args_off;
	__u32 size;
	__u32 id; /* as in statistics */
};
STAGE_ASSERT_SIZE(stage_ring_layout, 32);

#define STAGE_NR_SHELVES  8
#define STAGE_SHELF_SLOTS 128

/*
 * Buffers of one size that the server has allocated ahead of need. A client takes the one at
 * @head by reading @size and the slot, then advancing @head with a compare-and-swap. The server
 * takes them all back by swapping @tail into @head.
 */
struct stage_shelf {
	__u32 head;
	__u32 resv1[31];
	__u32 tail;
	__u32 resv2;
	__aligned_u64 size;
	__u32 resv3[28];
	struct stage_buffer_record slots[STAGE_SHELF_SLOTS];
};
STAGE_ASSERT_SIZE(stage_shelf, 2304);

/* In links[R]: R is device memory, which its holder will release once a stream has passed. */
#define STAGE_LINK_PENDING 0xffffffffU

/*
 * A context's shared memory: this header, then __u32 links[STAGE_MAX_REFS + 1].
 *
 * To release reference R, store the value of @released in links[R] and compare-and-swap R into
 * @released. Then, if @server_asleep can be swapped from 1 to 0, send STAGE_MSG_WAKE.
 *
 * @memory_reserved is 1 while freed memory is set aside for a request that waits for it. A put that
 * can wait should then allocate with STAGE_SQE_WAIT, and so take its place in line.
 *
 * @answered_all becomes 1 as a server ends, if no request that it leaves unanswered has had any
 * effect.
 */
struct stage_ctx_header {
	__u32 released;
	__u32 resv1[31];
	__u32 server_asleep;
	__u32 memory_reserved;
	__u32 answered_all;
	__u32 resv2[29];
	struct stage_shelf shelves[STAGE_NR_SHELVES];
};
STAGE_ASSERT_SIZE(stage_ctx_header, 18688);

/*
 * The connection: a SOCK_SEQPACKET Unix socket that carries these messages.
 */
enum stage_msg_type {
	/* Must come first. The reply brings the pool, the context's memory and the host's bell. */
	STAGE_MSG_HELLO = 1,
	/* value: requests in flight. The reply brings the ring's memory and its socket. */
	STAGE_MSG_RING = 2,
	/* Closes all rings and handles, and keeps the references. */
	STAGE_MSG_GOODBYE = 3,
	/* No reply. */
	STAGE_MSG_WAKE = 4,
	/* value: a segment's id. The reply brings its descriptor. */
	STAGE_MSG_SEGMENT = 5,
	/* value: a segment's id, once the client has mapped it. See STAGE_SQE_IMPORT_FIRST. */
	STAGE_MSG_IMPORTED = 6,
	/*
	 * No reply. Brings a memfd, sealed against shrinking, with a __u32 for each reference. Once
	 * the client is gone, the server keeps the buffer of each that is not 0, for as long as
	 * anyone has the memfd mapped for writing. That is for forked children.
	 */
	STAGE_MSG_HEIR = 7,
	/*
	 * Each brings a regular file. The reply brings a channel: a socket on which the server
	 * sends a struct stage_snapshot_status now and then, and stops if the client hangs up.
	 *
	 * The file of a save is open for reading and writing. It holds STAGE_SAVE_REQUEST and then
	 * the names of the maps, or none for all, each with its NUL. The snapshot replaces that.
	 */
	STAGE_MSG_SAVE = 8,
	STAGE_MSG_RESTORE = 9,
};

#define STAGE_SAVE_REQUEST "libstage: save"

/**
 * define STAGE_SNAPSHOT_RESTORE - The flags of struct stage_snapshot_status.
 */
#define STAGE_SNAPSHOT_RESTORE (1U << 0) /* and not a save */
#define STAGE_SNAPSHOT_ENDED   (1U << 1) /* this is the last report */

/**
 * struct stage_snapshot_status - How far a save or a restore has come.
 *
 * @maps, @keys, @res and @message are valid once it has ended.
 */
struct stage_snapshot_status {
	__u32 flags;
	__s32 res;
	__aligned_u64 done;  /* bytes of the file */
	__aligned_u64 total; /* 0 until it is known */
	__aligned_u64 maps;
	__aligned_u64 keys;
	__aligned_u64 resv[3];
	char message[STAGE_MAX_MESSAGE + 1]; /* if @res is negative */
};
STAGE_ASSERT_SIZE(stage_snapshot_status, 4160);

/* The same in every protocol version, so that any two can refuse each other by name. */
struct stage_msg {
	__u32 magic;
	__u32 version;
	__u32 type;
	__u32 value;
};
STAGE_ASSERT_SIZE(stage_msg, 16);

/* Its members up to @message are the same in every protocol version. */
struct stage_reply {
	__u32 magic;
	__u32 version;
	__s32 res;
	__u32 features;
	char message[240]; /* if @res is negative */
	__aligned_u64 pool_size;
	union {
		struct stage_ring_layout ring;
		struct stage_segment_record segment;
	};
};
STAGE_ASSERT_SIZE(stage_reply, 296);

/**
 * enum stage_stat_kind - Which statistics to fetch.
 *
 * Each record starts with its size and only ever grows at the end. Times are nanoseconds. A host is
 * the address of the machine where a process runs, and is empty for the server's own.
 */
enum stage_stat_kind {
	STAGE_STAT_SERVER = 0,
	STAGE_STAT_RING = 1,
	STAGE_STAT_MAP = 2,
	STAGE_STAT_POOL = 3,
	STAGE_STAT_HOLDER = 4,
	STAGE_STAT_WAIT = 5,
	STAGE_STAT_DEVICE = 6,
	/* These two need STAGE_FEAT_PIPELINES. */
	STAGE_STAT_GROUP = 7,
	STAGE_STAT_QUOTA = 8,
};

/**
 * enum stage_io - How a server waits.
 */
enum stage_io {
	STAGE_IO_URING = 1,
	STAGE_IO_EPOLL = 2,
};

/**
 * struct stage_server_stats - A server's counters, from stage_server_stat().
 */
struct stage_server_stats {
	__u32 size;
	__u32 version;	/* of the protocol */
	__u32 features; /* STAGE_FEAT_* */
	__u32 io;	/* an enum stage_io */
	__u32 pid;
	__u32 clients; /* open contexts, the hosting one included */
	__u32 rings;
	__u32 maps;
	__aligned_u64 uptime;  /* in nanoseconds */
	__aligned_u64 sleeps;  /* of the server's thread */
	__aligned_u64 refused; /* connections turned away */
	__aligned_u64 evicted; /* clients cut off for breaking the protocol */
	char endpoint[STAGE_MAX_ENDPOINT + 5];
};
STAGE_ASSERT_SIZE(stage_server_stats, 176);

/**
 * struct stage_ring_stats - A ring's counters, from stage_ring_stat() or stage_next_ring().
 */
struct stage_ring_stats {
	__u32 size;
	__u32 id;
	__u32 pid; /* of the owner */
	__u32 entries;
	__u32 sq_depth; /* submitted, not yet started */
	__u32 cq_depth; /* completed, not yet seen */
	__u32 parked;
	__u32 resv;
	__aligned_u64 submitted;
	__aligned_u64 completed;
	__aligned_u64 errors;	 /* completions with a negative result */
	__aligned_u64 sleeps;	 /* times that the owner prepared to sleep and found no work */
	__aligned_u64 wakeups;	 /* doorbells sent to the owner */
	__aligned_u64 doorbells; /* doorbells received from the owner */
	char host[48];
};
STAGE_ASSERT_SIZE(stage_ring_stats, 128);

#define STAGE_WAIT_BUCKETS 16

/**
 * struct stage_wait_times - How long a map's puts, or its reads, have waited, in nanoseconds.
 *
 * Bucket N counts the waits that were shorter than 1024 << 2N nanoseconds and fit no earlier one.
 * The last of the 16 has no upper bound.
 */
struct stage_wait_times {
	__aligned_u64 stalled; /* the time during which at least one was parked, up to now */
	__aligned_u64 total;   /* of the waits that have ended, however they did */
	__aligned_u64 buckets[STAGE_WAIT_BUCKETS];
};
STAGE_ASSERT_SIZE(stage_wait_times, 144);

/**
 * define STAGE_STATE_FINISHED - The bits of the state in struct stage_map_stats.
 */
#define STAGE_STATE_FINISHED (1U << 0)
#define STAGE_STATE_ABORTED  (1U << 1)

/**
 * struct stage_lease_stats - A lease and its holder. All is zero if there is none.
 */
struct stage_lease_stats {
	__s64 key;
	__aligned_u64 age; /* since it was granted; at least 1 */
	__u32 group;	   /* as in an SQE */
	__u32 pid;
	char host[48];
};
STAGE_ASSERT_SIZE(stage_lease_stats, 72);

/**
 * struct stage_join_stats - A key that waits for some of its fields. All is zero if there is none.
 */
struct stage_join_stats {
	__s64 key;
	__aligned_u64 age;     /* since its first field */
	__aligned_u64 missing; /* bit N stands for field N */
};
STAGE_ASSERT_SIZE(stage_join_stats, 24);

/**
 * struct stage_map_stats - A map's counters, from stage_map_stat() or stage_next_map().
 */
struct stage_map_stats {
	__u32 size;
	__u32 flags; /* as in the description */
	__u32 state; /* STAGE_STATE_* */
	__u32 nr_fields;
	__u32 writers;
	__u32 finished_writers;
	__u32 handles;
	__u32 resv;
	__aligned_u64 capacity;
	__aligned_u64 memory_limit;
	__aligned_u64 keys; /* complete ones, with those partly popped or leased */
	__aligned_u64 incomplete_keys;
	__aligned_u64 leased_keys;
	__aligned_u64 bytes;
	__aligned_u64 peak_keys;
	__aligned_u64 peak_bytes;
	__aligned_u64 overshoots; /* puts admitted past the bounds */
	__aligned_u64 parked_puts;
	__aligned_u64 parked_reads;
	/* Operations that succeeded. */
	__aligned_u64 puts;
	__aligned_u64 gets;
	__aligned_u64 pops;
	__aligned_u64 leases;
	__aligned_u64 acks;
	__aligned_u64 nacks; /* with those implied by the holder's end */
	char name[STAGE_MAX_NAME + 1];
	char device[STAGE_MAX_DEVICE_NAME + 1];
	__aligned_u64 age; /* in nanoseconds */
	__aligned_u64 bytes_put;
	struct stage_wait_times put_waits;  /* writers were blocked */
	struct stage_wait_times read_waits; /* readers starved */
	/* Waits of reads for a copy to or from a GPU, and the nanoseconds of them all. */
	__aligned_u64 copy_waits;
	__aligned_u64 copy_wait_time;

	__aligned_u64 slots;	    /* what counts against the capacity */
	__aligned_u64 delayed_keys; /* held back by a nack */
	__aligned_u64 dead_keys;    /* set aside, and not yet read */
	__aligned_u64 dead_bytes;
	/* The keys that have left. Each is counted in one of these. */
	__aligned_u64 taken; /* by its readers, whole */
	__aligned_u64 dropped;
	__aligned_u64 dropped_below;
	__aligned_u64 expired;
	__aligned_u64 overflowed;
	__aligned_u64 set_aside;
	__aligned_u64 cleared;
	__aligned_u64 join_timeouts;  /* keys that counted as complete with fields missing */
	__aligned_u64 lease_timeouts; /* which are not among the nacks */
	struct stage_lease_stats oldest_lease;
	struct stage_join_stats oldest_incomplete;
};
STAGE_ASSERT_SIZE(stage_map_stats, 1200);

/**
 * struct stage_group_stats - How far a group of readers has come, from stage_next_group().
 */
struct stage_group_stats {
	__u32 size;
	__u32 group; /* as in an SQE */
	__aligned_u64 fields;
	/* The keys that it has yet to take. */
	__aligned_u64 incomplete_keys; /* they lack one of its fields */
	__aligned_u64 ready_keys;
	__aligned_u64 leased_keys;
	__aligned_u64 delayed_keys;
	__aligned_u64 parked_reads;
	__aligned_u64 taken;
	char name[STAGE_MAX_GROUP_NAME + 1];
	char map[STAGE_MAX_NAME + 1];
};
STAGE_ASSERT_SIZE(stage_group_stats, 384);

/**
 * struct stage_pool_stats - A pool's bytes and counters, from stage_next_pool().
 */
struct stage_pool_stats {
	__u32 size;
	__u32 id; /* 0 for the host's, and N + 1 for that of GPU:N */
	__aligned_u64 limit;
	__aligned_u64 in_use;	/* buffers, and the server's records of stored and parked tensors */
	__aligned_u64 cached;	/* on clients' shelves; taken back before memory is refused */
	__aligned_u64 peak;	/* of the two together */
	__aligned_u64 resident; /* taken from the system */
	__aligned_u64 buffers;	/* in use */
	__aligned_u64 refusals; /* requests that were denied memory */
	char device[STAGE_MAX_DEVICE_NAME + 1];
	/* The host's pool: bytes that are pinned for GPUs, and attempts to pin that failed. */
	__aligned_u64 pinned;
	__aligned_u64 pin_failures;
	/* A GPU's pool: bytes that were copied to and from it, and those that were not pinned. */
	__aligned_u64 copied;
	__aligned_u64 bounced;
	__aligned_u64 parked; /* requests that wait for memory */
};
STAGE_ASSERT_SIZE(stage_pool_stats, 360);

/**
 * struct stage_quota_stats - A container's share of the host's pool, from stage_next_quota().
 */
struct stage_quota_stats {
	__u32 size;
	__u32 resv;
	__aligned_u64 limit;
	__aligned_u64 in_use; /* by the tensors of its maps, stored or in parked puts */
	__aligned_u64 refusals;
	char container[STAGE_MAX_NAME + 1];
};
STAGE_ASSERT_SIZE(stage_quota_stats, 288);

/**
 * struct stage_holder_stats - What a map or a context holds of a pool, from stage_next_holder().
 *
 * Bytes that several hold count for each.
 */
struct stage_holder_stats {
	__u32 size;
	__u32 pool;
	__u32 pid; /* of a context */
	__u32 resv;
	__aligned_u64 bytes; /* a map's payload, stored or in parked puts; a context's buffers */
	char map[STAGE_MAX_NAME + 1]; /* empty for a context */
	char host[48];
};
STAGE_ASSERT_SIZE(stage_holder_stats, 328);

/**
 * enum stage_wait_reason - Why the request of a struct stage_wait_stats is parked.
 */
enum stage_wait_reason {
	STAGE_WAIT_ABSENT = 1,	   /* nothing of the key has been put */
	STAGE_WAIT_INCOMPLETE = 2, /* the key lacks the @missing fields */
	STAGE_WAIT_LEASED = 3,
	STAGE_WAIT_COPYING = 4,
	STAGE_WAIT_EMPTY = 5,	     /* no key is ready for a read of any key */
	STAGE_WAIT_CAPACITY = 6,     /* the put needs a slot */
	STAGE_WAIT_MEMORY_LIMIT = 7, /* the put's bytes do not fit */
	STAGE_WAIT_QUEUED = 8,	     /* the put fits, but may not pass an older one */
	STAGE_WAIT_MAP = 9,	     /* the map to open does not exist */
	STAGE_WAIT_POOL = 10,	     /* the pool cannot supply the bytes */
	STAGE_WAIT_DEVICE = 11,	     /* the server is finding its GPUs, or opening one */
};

/**
 * struct stage_wait_stats - A parked request, from stage_next_wait().
 */
struct stage_wait_stats {
	__u32 size;
	__u32 ring;
	__u32 pid;
	__u8 opcode;
	__u8 reason; /* an enum stage_wait_reason */
	__u16 flags; /* STAGE_SQE_ANY_KEY if it names no key, or STAGE_SQE_LATEST */
	__s64 key;
	__aligned_u64 fields;
	__aligned_u64 missing;	 /* like @fields, bit N stands for field N */
	__aligned_u64 bytes;	 /* of a put or an allocation */
	__aligned_u64 age;	 /* in nanoseconds */
	__aligned_u64 time_left; /* 0 without a deadline */
	char map[STAGE_MAX_NAME + 1];
	char host[48];
	__u32 group;			/* as in its SQE */
	__u32 min_count;		/* of a read of several keys */
	struct stage_lease_stats lease; /* under STAGE_WAIT_LEASED, the one that it waits for */
};
STAGE_ASSERT_SIZE(stage_wait_stats, 448);

/**
 * struct stage_device_stats - A server's device, from stage_next_device().
 */
struct stage_device_stats {
	__u32 size;
	__s32 priority;	    /* of its type */
	__s32 numa_node;    /* negative if unknown */
	__s32 cuda_ordinal; /* in the server's process; negative unless it is a GPU */
	__aligned_u64 memory;
	__u8 uuid[16];
	char name[STAGE_MAX_DEVICE_NAME + 1];
	char endpoint[STAGE_MAX_ENDPOINT + 5]; /* empty unless the device is another task's */
};
STAGE_ASSERT_SIZE(stage_device_stats, 408);

/*
 * The character device
 *
 * An open file is a ring. write() takes SQEs and read() gives CQEs, each followed by its @arg_len
 * bytes of arguments, padded to STAGE_ARG_ALIGN, with @arg_off 0. There is no shared memory, so
 * tensor records have no @ref, and carry payloads of up to @max_payload bytes a request; nor is
 * there STAGE_OP_ALLOC or STAGE_SQE_WATCHED.
 *
 * Both calls move whole entries, and return how many bytes those took. If they can move none,
 * write() fails with EINVAL for an entry that is cut short and E2BIG for one past @max_transfer,
 * and read() with EMSGSIZE for a buffer that is too small. Any other fault is reported in a CQE.
 */

/**
 * struct stage_chardev_info - What STAGE_IOC_INFO tells of the character device.
 */
struct stage_chardev_info {
	__u32 version;
	__u32 features;
	__u32 entries; /* requests in flight */
	__u32 max_payload;
	__u32 max_transfer; /* the most that one entry with its arguments can take */
	__u32 resv[11];
};
STAGE_ASSERT_SIZE(stage_chardev_info, 64);

/**
 * struct stage_chardev_stat - The argument of STAGE_IOC_STAT.
 *
 * This is STAGE_OP_STAT without a trip through the ring. @kind is an enum stage_stat_kind.
 */
struct stage_chardev_stat {
	__u32 kind;
	__u32 len;	      /* out: of the record, or 0 past the last */
	__aligned_u64 cursor; /* in and out */
	__u8 record[2032];    /* out */
};
STAGE_ASSERT_SIZE(stage_chardev_stat, 2048);

/**
 * struct stage_ticket - What STAGE_IOC_TICKET gives.
 *
 * Lets the process that asked for it connect once, whichever user it runs as. It connects to the
 * abstract socket, checks the peer's uid, sends @secret as one message, then STAGE_MSG_HELLO.
 */
struct stage_ticket {
	__u8 secret[32];
	__u32 uid; /* of the server */
	__u32 resv;
	char socket[88]; /* the name after the leading NUL, ended by another */
};
STAGE_ASSERT_SIZE(stage_ticket, 128);

#define STAGE_IOC_INFO	 _IOR(0xE7, 0x00, struct stage_chardev_info)
#define STAGE_IOC_STAT	 _IOWR(0xE7, 0x01, struct stage_chardev_stat)
#define STAGE_IOC_TICKET _IOR(0xE7, 0x02, struct stage_ticket)

#undef STAGE_ASSERT_SIZE

#endif
