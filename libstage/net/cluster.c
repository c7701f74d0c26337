/*
 * Cluster descriptions, in the format of TensorFlow's TF_CONFIG:
 *
 *	{"cluster": {"chief": ["a:7000"], "worker": {"1": "b:7000"}},
 *	 "task": {"type": "worker", "index": 1}}
 *
 * A job is a list of addresses, or an object from task numbers to them. Other members are ignored.
 */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net/address.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define MAX_FILE_SIZE	(16 << 20)
/* Refuse duplicate members, of which Jansson would silently keep the last. */
#define JSON_FLAGS JSON_REJECT_DUPLICATES

static int name_task(struct stage_device_name *name, const char *job, const char *index)
{
	stage_device_text text;

	if (!*index || index[strspn(index, "0123456789")])
		return fail(-EINVAL, "\"%.40s\" is not the number of a task of job \"%.40s\"",
			    index, job);
	snprintf(text, sizeof(text), "/job:%.*s/replica:0/task:%.20s", STAGE_MAX_JOB_NAME + 1, job,
		 index);
	if (!*job || stage_device_name_parse(text, name) || strcmp(name->job, job) != 0 ||
	    strlen(index) > 20)
		return fail(
			-EINVAL,
			"job \"%.40s\", task %.20s: a job is a letter, then letters, digits and "
			"underscores, and a task is below 2^31",
			job, index);
	return 0;
}

static int read_address(struct cluster_task *task, const json_t *value)
{
	const char *text = json_string_value(value);
	struct address address;
	size_t len;

	if (!text)
		return fail(-EINVAL, "its address is not a string such as \"node1:7000\"");
	len = snprintf(task->endpoint, sizeof(task->endpoint), "%s%s",
		       url_has_scheme(text) ? "" : "ucx://", text);
	if (len >= sizeof(task->endpoint))
		return fail(-EINVAL, "its address is too long (STAGE_MAX_ENDPOINT)");
	return address_parse(&address, task->endpoint);
}

/* @cluster->tasks has room for the new task. */
static int add_task(struct cluster *cluster, const char *job, const char *index,
		    const json_t *address)
{
	struct cluster_task *task = &cluster->tasks[cluster->nr_tasks];

	if (name_task(&task->name, job, index))
		return -EINVAL;
	/* Refuse leading zeros, since "1" and "01" would name one task twice. */
	if (index[0] == '0' && index[1])
		return fail(-EINVAL, "task \"%s\" of job \"%s\" has a leading zero", index, job);
	if (read_address(task, address))
		return fail(-EINVAL, "/job:%s/task:%s: %s", job, index, stage_last_error());
	cluster->nr_tasks++;
	return 0;
}

static int read_job(struct cluster *cluster, const char *job, json_t *tasks)
{
	const char *index;
	json_t *address;
	size_t i;

	if (!json_is_array(tasks) && !json_is_object(tasks))
		return fail(-EINVAL,
			    "job \"%.40s\" is not a list of addresses such as [\"node1:7000\"]",
			    job);
	json_object_foreach(tasks, index,
			    address) if (add_task(cluster, job, index, address)) return -EINVAL;
	json_array_foreach(tasks, i, address)
	{
		char number[24];

		snprintf(number, sizeof(number), "%zu", i);
		if (add_task(cluster, job, number, address))
			return -EINVAL;
	}
	return 0;
}

static int read_jobs(struct cluster *cluster, json_t *jobs)
{
	const char *job;
	json_t *tasks;
	size_t nr = 0;

	if (jobs && !json_is_object(jobs))
		return fail(-EINVAL, "\"cluster\" is not an object of jobs");
	json_object_foreach(jobs, job, tasks) nr +=
		json_array_size(tasks) + json_object_size(tasks);
	cluster->tasks = calloc(nr + 1, sizeof(*cluster->tasks));
	if (!cluster->tasks)
		return fail_nomem();
	json_object_foreach(jobs, job, tasks) if (read_job(cluster, job, tasks)) return -EINVAL;
	return 0;
}

/* The description's own task must be in the cluster, unless it is TensorFlow's evaluator. */
static int check_own_task(const struct cluster *cluster)
{
	const struct cluster_task *task;
	stage_device_text name;

	if (!cluster->nr_tasks || strcmp(cluster->own.job, "evaluator") == 0)
		return 0;
	snprintf(name, sizeof(name), "/job:%s/task:%d", cluster->own.job, cluster->own.task);
	if (cluster_find_task(cluster, name, &task))
		return fail(-EINVAL, "its \"task\" is wrong: %s", stage_last_error());
	return 0;
}

/* The index may be quoted, or written as 1.0, since launchers fill it in from a variable. */
static int read_own_task(struct cluster *cluster, const json_t *task)
{
	const char *job = json_string_value(json_object_get(task, "type"));
	const json_t *index = json_object_get(task, "index");
	char number[32];

	if (!task || json_is_null(task) || (json_is_object(task) && !json_object_size(task)))
		return 0;
	if (!job)
		return fail(-EINVAL,
			    "\"task\" has no \"type\", as in {\"type\": \"worker\", \"index\": 0}");
	if (index && !json_is_number(index) && !json_is_string(index))
		return fail(-EINVAL, "the \"index\" of \"task\" is not a number");
	snprintf(number, sizeof(number), "%.17g", json_number_value(index));
	return name_task(&cluster->own, job, json_string_value(index) ?: number) ?:
		       check_own_task(cluster);
}

static int parse(const char *text, size_t len, struct cluster *cluster)
{
	size_t skip = strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) ?
			      0 :
			      strlen(BYTE_ORDER_MARK);
	json_error_t error;
	json_t *root;
	int ret;

	if (memchr(text, '\0', len))
		return fail(-EINVAL, "it holds a NUL, as UTF-16 does: save it as UTF-8");
	root = json_loadb(text + skip, len - skip, JSON_FLAGS, &error);
	if (!root)
		return fail(-EINVAL, "line %d, column %d: not JSON: %s", error.line, error.column,
			    error.text);
	if (!json_is_object(root))
		ret = fail(-EINVAL, "it is not an object with a \"cluster\" in it");
	else
		ret = read_jobs(cluster, json_object_get(root, "cluster")) ?:
			      read_own_task(cluster, json_object_get(root, "task"));
	json_decref(root);
	return ret;
}

static int parse_file(const char *path, struct cluster *cluster)
{
	char *text = malloc(MAX_FILE_SIZE + 1);
	int len = text ? read_file(path, text, MAX_FILE_SIZE) : fail_nomem();

	if (len >= 0) {
		text[len] = '\0';
		len = len < MAX_FILE_SIZE ? parse(text, len, cluster) :
					    fail(-EINVAL, "it is too long");
	}
	free(text);
	return len;
}

int cluster_read(const char *file, const char *text, struct cluster *cluster)
{
	int ret;

	*cluster = (struct cluster){ .own = STAGE_DEVICE_NAME_INIT };
	ret = file ? parse_file(file, cluster) : parse(text, strlen(text), cluster);
	if (!ret)
		return 0;
	free(cluster->tasks);
	*cluster = (struct cluster){ 0 };
	if (file)
		return fail(ret, "the cluster description \"%s\": %s", file, stage_last_error());
	return fail(ret, "TF_CONFIG: %s", stage_last_error());
}

static int fail_with_tasks(const struct cluster *cluster, const char *name, const char *fault)
{
	const size_t shown = 16;

	error_set("\"%s\" is %s of the cluster, which has%s", name, fault,
		  cluster->nr_tasks ? "" : " none: its description needs a \"cluster\"");
	for (size_t i = 0; i < min_u64(cluster->nr_tasks, shown); i++)
		error_set("%s%s /job:%s/task:%d", stage_last_error(), i ? "," : "",
			  cluster->tasks[i].name.job, cluster->tasks[i].name.task);
	if (cluster->nr_tasks > shown)
		error_set("%s and %zu more", stage_last_error(), cluster->nr_tasks - shown);
	return -EINVAL;
}

int cluster_find_task(const struct cluster *cluster, const char *name,
		      const struct cluster_task **taskp)
{
	struct stage_device_name wanted;
	size_t nr = 0;

	if (stage_device_name_parse(name, &wanted))
		return -EINVAL;
	/* Ignore the device part, so that a device's full name finds its task. */
	wanted.type[0] = '\0';
	wanted.id = STAGE_DEVICE_ANY;
	for (size_t i = 0; i < cluster->nr_tasks; i++) {
		if (!stage_device_name_is_specification(&wanted, &cluster->tasks[i].name))
			continue;
		*taskp = &cluster->tasks[i];
		nr++;
	}
	return nr == 1 ? 0 : fail_with_tasks(cluster, name, nr ? "more than one task" : "no task");
}
