/* Reaching a server through its character device, whose permissions then decide who gets in. */
#ifndef IO_TICKET_H
#define IO_TICKET_H

#include "io/endpoint.h"

bool is_chardev(const struct endpoint *endpoint);
/* Returns as endpoint_connect(), with the ticket already presented. */
int ticket_connect(const struct endpoint *chardev);

#endif
