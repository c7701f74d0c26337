/* The character device: /dev/NAME, served through CUSE. */
#pragma once

#include <stage.h>

struct chardev;

/**
 * chardev_start() - Create a node, and serve it from a thread of its own.
 * @ctx: A context that hosts its server, and outlives the node.
 * @name: The node is /dev/@name.
 * @devp: Receives the device.
 *
 * The thread inherits the caller's signal mask.
 *
 * Return: 0 once the node exists, or a negative errno after saying on stderr what to do.
 */
int chardev_start(struct stage_ctx *ctx, const char *name, struct chardev **devp);

/**
 * chardev_stop() - Remove the node, and end the calls of those who have it open.
 * @dev: May be NULL.
 */
void chardev_stop(struct chardev *dev);
