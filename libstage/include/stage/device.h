/**
 * DOC: Devices
 *
 * Device names, sets of devices, placement and GPU ids. None of this needs a server.
 */
#ifndef STAGE_DEVICE_H
#define STAGE_DEVICE_H

#include <stage/base.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * define STAGE_MAX_JOB_NAME - The longest job and type of a struct stage_device_name.
 */
#define STAGE_MAX_JOB_NAME    127
#define STAGE_MAX_DEVICE_TYPE 63

/**
 * define STAGE_DEVICE_ANY - A number of a struct stage_device_name that is not set.
 */
#define STAGE_DEVICE_ANY (-1)

/**
 * struct stage_device_name - The fields of /job:J/replica:R/task:T/device:TYPE:ID.
 * @job: A letter followed by letters, digits and underscores. Empty if not set.
 * @type: Such as "GPU", of the same form as @job.
 * @replica: From 0 up, or %STAGE_DEVICE_ANY if not set.
 * @task: As @replica.
 * @id: As @replica.
 *
 * A plain value, to be copied by assignment. %STAGE_DEVICE_NAME_INIT sets no field.
 */
struct stage_device_name {
	char job[STAGE_MAX_JOB_NAME + 1];
	char type[STAGE_MAX_DEVICE_TYPE + 1];
	int replica;
	int task;
	int id;
};

/**
 * define STAGE_DEVICE_NAME_INIT - Initialize a struct stage_device_name that sets no field.
 */
#define STAGE_DEVICE_NAME_INIT                                               \
	{                                                                    \
		"", "", STAGE_DEVICE_ANY, STAGE_DEVICE_ANY, STAGE_DEVICE_ANY \
	}

/**
 * typedef stage_device_text - Room for any name that is printed.
 */
typedef char stage_device_text[STAGE_MAX_DEVICE_NAME + 1];

/**
 * stage_device_name_parse() - Parse a full or partial name.
 * @text: Such as "/job:worker/device:GPU:*" or "/gpu:0". "" and "/" set no field.
 * @name: Receives the fields.
 *
 * Return: 0, or -EINVAL with a message that quotes the bad part and gives its offset.
 */
STAGE_API int stage_device_name_parse(const char *text, struct stage_device_name *name);

/**
 * stage_device_name_parse_local() - Parse TYPE:ID, keeping the type's case.
 * @text: Such as "GPU:1".
 * @name: Receives the type and the id.
 *
 * Return: 0, or -EINVAL if @text is not of that form.
 */
STAGE_API int stage_device_name_parse_local(const char *text, struct stage_device_name *name);

/**
 * stage_device_name_print() - Print a name so that it parses back to itself.
 * @name: Any of its fields may be unset.
 * @text: Receives the name.
 *
 * Return: 0, or -EINVAL if a field holds what no name can.
 */
STAGE_API int stage_device_name_print(const struct stage_device_name *name, stage_device_text text);

/**
 * stage_device_name_full() - Print the name that has all five fields.
 * @job: The job.
 * @replica: The replica.
 * @task: The task.
 * @type: The type.
 * @id: The id.
 * @text: Receives the name.
 *
 * Return: 0, or -EINVAL for a bad or missing field.
 */
STAGE_API int stage_device_name_full(const char *job, int replica, int task, const char *type,
				     int id, stage_device_text text);

/**
 * stage_device_name_local() - Print a name as /device:TYPE:ID.
 * @name: Sets a type and an id.
 * @text: Receives the name.
 *
 * Return: 0, or -EINVAL for a bad or missing field.
 */
STAGE_API int stage_device_name_local(const struct stage_device_name *name, stage_device_text text);

/**
 * stage_device_name_split() - Part a name into its task and its device.
 * @name: Sets a type and an id.
 * @task: Receives what is set of /job:J/replica:R/task:T.
 * @device: Receives TYPE:ID.
 *
 * Return: 0, or -EINVAL for a bad or missing field.
 */
STAGE_API int stage_device_name_split(const struct stage_device_name *name, stage_device_text task,
				      stage_device_text device);

/**
 * define STAGE_MAX_DEVICE_ALIASES - The most names that stage_device_name_aliases() gives.
 */
#define STAGE_MAX_DEVICE_ALIASES 2

/**
 * stage_device_name_aliases() - List the strings by which a set finds a device.
 * @name: The device's name.
 * @aliases: Receives the printed name, then the older form that ends in a lower-case /type:ID.
 *
 * Return: How many there are, which is 0 unless all five fields are set, or -EINVAL for a bad
 * field.
 */
STAGE_API int stage_device_name_aliases(const struct stage_device_name *name,
					stage_device_text aliases[STAGE_MAX_DEVICE_ALIASES]);

/**
 * stage_device_name_is_specification() - Test a name against a pattern.
 * @pattern: The less specific name.
 * @name: The more specific one.
 *
 * Return: Whether @name has every field that @pattern sets, with the same value.
 */
STAGE_API bool stage_device_name_is_specification(const struct stage_device_name *pattern,
						  const struct stage_device_name *name);

/**
 * stage_device_name_is_complete_specification() - Test a full name against a pattern.
 * @pattern: The less specific name.
 * @name: The more specific one.
 *
 * Return: Whether @name sets all five fields and agrees with @pattern.
 */
STAGE_API bool stage_device_name_is_complete_specification(const struct stage_device_name *pattern,
							   const struct stage_device_name *name);

/**
 * stage_device_name_same_address_space() - Tell whether two devices belong to one task.
 * @a: One name.
 * @b: The other.
 *
 * Return: Whether both set a job, a replica and a task, and agree on them.
 */
STAGE_API bool stage_device_name_same_address_space(const struct stage_device_name *a,
						    const struct stage_device_name *b);

/**
 * define STAGE_DEVICE_SOFT - Give up a device's id, or its type too, rather than fail.
 *
 * A flag of stage_device_name_merge() and stage_device_place().
 */
#define STAGE_DEVICE_SOFT (1U << 0)

/**
 * stage_device_name_merge() - Add one name's fields to another.
 * @target: Receives the fields that it lacks. A failure leaves it alone.
 * @other: Where they come from.
 * @flags: With %STAGE_DEVICE_SOFT, two ids cancel out, and two types leave no type and no id.
 *
 * Return: 0, or -EINVAL for a conflict or an unknown flag.
 */
STAGE_API int stage_device_name_merge(struct stage_device_name *target,
				      const struct stage_device_name *other, unsigned int flags);

/**
 * define STAGE_UUID_SIZE - The bytes in a card's UUID.
 */
#define STAGE_UUID_SIZE 16

/**
 * stage_device_uuid_print() - Print a card's UUID as nvidia-smi does.
 * @uuid: The bytes, in CUDA's order.
 * @text: Receives GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx.
 */
STAGE_API void stage_device_uuid_print(const uint8_t uuid[STAGE_UUID_SIZE], stage_device_text text);

/**
 * enum stage_device_by - How a device string picks a card.
 * @STAGE_DEVICE_BY_NAME: As in GPU:1, where the id is a server's logical one.
 * @STAGE_DEVICE_BY_ORDINAL: As in cuda:1.
 * @STAGE_DEVICE_BY_UUID: As in cuda:GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx.
 */
enum stage_device_by {
	STAGE_DEVICE_BY_NAME = 0,
	STAGE_DEVICE_BY_ORDINAL = 1,
	STAGE_DEVICE_BY_UUID = 2,
};

/**
 * struct stage_device_spec - What a user's device string asks for.
 * @name: The pattern. A card given by ordinal or UUID has the type GPU and no id.
 * @by: Which of the following narrows the pattern, if any.
 * @cuda_ordinal: For %STAGE_DEVICE_BY_ORDINAL.
 * @uuid: For %STAGE_DEVICE_BY_UUID.
 * @resv: Zero.
 */
struct stage_device_spec {
	struct stage_device_name name;
	enum stage_device_by by;
	int cuda_ordinal;
	uint8_t uuid[STAGE_UUID_SIZE];
	uint32_t resv[4];
};

/**
 * stage_device_spec_parse() - Parse a device string in any of its spellings.
 * @text: A full or partial name; TYPE:ID; cpu, gpu or cuda, alone or with :N; or cuda:UUID.
 *	NULL and "" mean the CPU.
 * @spec: Receives the meaning.
 *
 * Return: 0, or -EINVAL with a message that quotes the bad part and gives its offset.
 */
STAGE_API int stage_device_spec_parse(const char *text, struct stage_device_spec *spec);

/**
 * stage_device_spec_print() - Print a device string that parses back to a spec.
 * @spec: Its name is used only with %STAGE_DEVICE_BY_NAME.
 * @text: Receives the string.
 *
 * Return: 0, or -EINVAL if @spec holds what no string can.
 */
STAGE_API int stage_device_spec_print(const struct stage_device_spec *spec, stage_device_text text);

/**
 * struct stage_device_attrs - What is known of a device.
 * @size: sizeof(struct stage_device_attrs).
 * @name: A name that sets all five fields.
 * @type: The type in @name. May be NULL when adding.
 * @memory: Its memory in bytes.
 * @priority: The caller's preference, which outranks the type's priority. Higher wins.
 * @local: Non-zero if the device belongs to this process.
 * @numa_node: The nearest NUMA node; negative if unknown.
 * @cuda_ordinal: Of a GPU, in the process that owns it; negative if unknown.
 * @uuid: Of a GPU; all zero if unknown.
 */
struct stage_device_attrs {
	size_t size;
	const char *name;
	const char *type;
	uint64_t memory;
	int32_t priority;
	uint32_t local;
	int32_t numa_node;
	int32_t cuda_ordinal;
	uint8_t uuid[STAGE_UUID_SIZE];
};

/**
 * struct stage_device_set - Devices to choose from.
 *
 * A device is known by its position in the set, counted from 0 in order of adding. Any number of
 * threads may read a set that none is changing.
 *
 * Calls that list something store at most as many items as there is room for, and return how many
 * there are in all.
 */
struct stage_device_set;

/**
 * stage_device_set_new() - Create an empty set.
 * @setp: Receives the set.
 *
 * Return: 0 or -ENOMEM.
 */
STAGE_API int stage_device_set_new(struct stage_device_set **setp);

/**
 * stage_device_set_free() - Free a set, with the attributes and strings that it handed out.
 * @set: May be NULL.
 */
STAGE_API void stage_device_set_free(struct stage_device_set *set);

/**
 * stage_device_set_add() - Add a device.
 * @set: The set.
 * @attrs: Copied, strings and all.
 *
 * Return: The device's position, -EINVAL for bad attributes, -EEXIST if the set has the name, or
 * -ENOMEM.
 */
STAGE_API int stage_device_set_add(struct stage_device_set *set,
				   const struct stage_device_attrs *attrs);

/**
 * stage_device_set_count() - Count the devices.
 * @set: The set.
 *
 * Return: How many have been added.
 */
STAGE_API int stage_device_set_count(const struct stage_device_set *set);

/**
 * stage_device_set_get() - Read a device's attributes.
 * @set: The set.
 * @position: Which device.
 *
 * Return: Attributes that last as long as @set, or NULL if there is no such position.
 */
STAGE_API const struct stage_device_attrs *stage_device_set_get(const struct stage_device_set *set,
								int position);

/**
 * stage_device_set_find() - Look a device up by one of its aliases.
 * @set: The set.
 * @alias: Compared as a string. If two devices share it, the first added is found.
 *
 * Return: The device's position, or -ENOENT if none has that alias.
 */
STAGE_API int stage_device_set_find(const struct stage_device_set *set, const char *alias);

/**
 * stage_device_set_match() - List the devices that fit a pattern, in order of adding.
 * @set: The set.
 * @pattern: The fields that they must have.
 * @positions: Receives them.
 * @max: Room in @positions.
 *
 * Return: How many fit, which may be more than @max.
 */
STAGE_API int stage_device_set_match(const struct stage_device_set *set,
				     const struct stage_device_name *pattern, int *positions,
				     int max);

/**
 * stage_device_set_order() - List the devices, best first.
 * @set: The set.
 * @positions: Receives them: by their own priority, then their type's, then local before remote,
 *	then by name as bytes.
 * @max: Room in @positions.
 *
 * Return: How many devices there are, which may be more than @max.
 */
STAGE_API int stage_device_set_order(const struct stage_device_set *set, int *positions, int max);

/**
 * stage_device_set_types() - List the types that are present, by priority.
 * @set: The set.
 * @types: Receives them: by the highest priority among their devices, then by the type's own,
 *	then as bytes.
 * @max: Room in @types.
 *
 * Return: How many types there are, which may be more than @max.
 */
STAGE_API int stage_device_set_types(const struct stage_device_set *set, const char **types,
				     int max);

/**
 * stage_device_set_order_types() - List the types as stage_device_set_order() first meets them.
 * @set: The set.
 * @types: Receives them.
 * @max: Room in @types.
 *
 * Return: How many types there are, which may be more than @max.
 */
STAGE_API int stage_device_set_order_types(const struct stage_device_set *set, const char **types,
					   int max);

/**
 * stage_device_set_type_priority() - Read a type's priority.
 * @set: The set.
 * @type: The type, which need not be present.
 *
 * Return: Unless it has been changed, 210 for GPU, 60 for CPU and -1 for any other.
 */
STAGE_API int stage_device_set_type_priority(const struct stage_device_set *set, const char *type);

/**
 * stage_device_set_prioritize_type() - Change a type's priority in one set.
 * @set: The set.
 * @type: The type, whose devices may be added before or after.
 * @priority: Higher wins.
 *
 * Return: 0, -EINVAL for a malformed type, or -ENOMEM.
 */
STAGE_API int stage_device_set_prioritize_type(struct stage_device_set *set, const char *type,
					       int priority);

/**
 * struct stage_place_opts - Who is placing, and how.
 * @size: sizeof(struct stage_place_opts).
 * @job: The server's own job; "localhost" by default.
 * @replica: Its replica.
 * @task: Its task.
 * @flags: With %STAGE_DEVICE_SOFT, the id and then the type are dropped until something matches.
 * @resv: Zero.
 */
struct stage_place_opts {
	size_t size;
	const char *job;
	int32_t replica;
	int32_t task;
	uint32_t flags;
	uint32_t resv;
};

/**
 * struct stage_placement - Where a device string leads.
 * @merged: The string's name, with the server's job, replica and task.
 * @pattern: What was left of @merged when something matched.
 * @winner: Position of the best match.
 * @nr_matches: How many devices matched.
 * @softened: Whether part of the request had to be dropped.
 * @resv: Receives zeros.
 */
struct stage_placement {
	struct stage_device_name merged;
	struct stage_device_name pattern;
	int winner;
	int nr_matches;
	bool softened;
	uint32_t resv[4];
};

/**
 * stage_device_place() - Choose the device for a device string.
 * @set: The devices to choose from.
 * @device: As for stage_device_spec_parse(). An ordinal or a UUID is sought in the attributes.
 * @opts: May be NULL.
 * @placement: Receives the outcome.
 * @matches: Receives the matches' positions, best first. May be NULL if @max is 0.
 * @max: Room in @matches.
 *
 * Return: 0, -EINVAL for a bad string or option, or -ENODEV with a message that lists the devices
 * if nothing matches or the string names another job, replica or task.
 */
STAGE_API int stage_device_place(const struct stage_device_set *set, const char *device,
				 const struct stage_place_opts *opts,
				 struct stage_placement *placement, int *matches, int max);

/**
 * struct stage_gpu_ids - A map from logical ids, the N of GPU:N, to CUDA ordinals.
 *
 * Any thread may use it.
 */
struct stage_gpu_ids;

/**
 * stage_gpu_ids_new() - Create an empty GPU id map.
 * @idsp: Receives the map.
 *
 * Return: 0 or -ENOMEM.
 */
STAGE_API int stage_gpu_ids_new(struct stage_gpu_ids **idsp);

/**
 * stage_gpu_ids_free() - Free a GPU id map.
 * @ids: May be NULL. No other thread may be using it.
 */
STAGE_API void stage_gpu_ids_free(struct stage_gpu_ids *ids);

/**
 * stage_gpu_ids_insert() - Give a logical id its ordinal.
 * @ids: The map.
 * @id: The logical id.
 * @ordinal: The CUDA ordinal. Inserting the same pair again succeeds.
 *
 * Return: 0, -EINVAL for a negative number, -EEXIST if @id has another ordinal, or -ENOMEM.
 */
STAGE_API int stage_gpu_ids_insert(struct stage_gpu_ids *ids, int id, int ordinal);

/**
 * stage_gpu_ids_fill() - Insert all of a visible-device list, or none of it.
 * @ids: The map.
 * @visible: The ordinals of ids 0, 1 and so on, such as "2,0". NULL is every card and "" is none.
 * @nr_cards: How many cards are present.
 *
 * Return: The list's length, -EINVAL for a malformed, negative or repeated entry, -ENODEV for an
 * absent card, -EEXIST if an id has another ordinal, or -ENOMEM.
 */
STAGE_API int stage_gpu_ids_fill(struct stage_gpu_ids *ids, const char *visible, int nr_cards);

/**
 * stage_gpu_ids_lookup() - Find a logical id's ordinal.
 * @ids: The map.
 * @id: The logical id.
 *
 * Return: The CUDA ordinal, or -ENOENT if @id has none.
 */
STAGE_API int stage_gpu_ids_lookup(struct stage_gpu_ids *ids, int id);

/**
 * stage_gpu_ids_reset() - Forget every id.
 * @ids: The map.
 *
 * Return: 0.
 */
STAGE_API int stage_gpu_ids_reset(struct stage_gpu_ids *ids);

#ifdef __cplusplus
}
#endif

#endif
