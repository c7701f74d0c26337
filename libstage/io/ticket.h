/* Reaching a server through its character device, whose permissions then decide who gets in. */
#pragma once

#include "io/endpoint.h"

bool is_chardev(const struct endpoint *endpoint);
/* Returns as endpoint_connect(), with the ticket already presented. */
int ticket_connect(const struct endpoint *chardev);
