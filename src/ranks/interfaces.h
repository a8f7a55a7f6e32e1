/* This machine's network interfaces, by name and by address. */
#ifndef RQ_RANKS_INTERFACES_H
#define RQ_RANKS_INTERFACES_H

#include "base/error.h"

#define RQ_LOOPBACK "127.0.0.1"

/* A numeric IPv4 or IPv6 address. */
typedef struct {
    char text[64];
} rq_address;

typedef struct {
    char text[16];
} rq_interface_name;

/* IPv4, if the interface has both kinds. */
rq_status rq_interface_address(rq_address *out, const char *name, rq_error *err);
rq_status rq_interface_at(rq_interface_name *out, const char *address, rq_error *err);

#endif
