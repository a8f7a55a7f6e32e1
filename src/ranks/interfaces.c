#include "ranks/interfaces.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

/* Empty for one that is not IP, or that means nothing without its interface. */
static rq_address address_of(const struct ifaddrs *entry)
{
    rq_address address = {""};
    const struct sockaddr_in *four = (const void *)entry->ifa_addr;
    const struct sockaddr_in6 *six = (const void *)entry->ifa_addr;
    const int family = entry->ifa_addr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if (family == AF_INET)
        inet_ntop(family, &four->sin_addr, address.text, sizeof address.text);
    else if (family == AF_INET6 && !IN6_IS_ADDR_LINKLOCAL(&six->sin6_addr))
        inet_ntop(family, &six->sin6_addr, address.text, sizeof address.text);
    return address;
}

static rq_status list_interfaces(struct ifaddrs **out, rq_error *err)
{
    return getifaddrs(out) == 0
               ? RQ_OK
               : rq_fail(err, RQ_ERR_IO, "cannot list the network interfaces: %s", strerror(errno));
}

rq_status rq_interface_address(rq_address *out, const char *name, rq_error *err)
{
    struct ifaddrs *all;
    RQ_TRY(list_interfaces(&all, err));
    *out = (rq_address){""};
    for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
        const rq_address found = address_of(entry);
        const bool better = !out->text[0] || (strchr(out->text, ':') && strchr(found.text, '.'));
        if (better && strcmp(entry->ifa_name, name) == 0)
            *out = found;
    }
    freeifaddrs(all);
    return out->text[0] ? RQ_OK
                        : rq_fail(err, RQ_ERR_IO,
                                  "there is no network interface '%s' with an address", name);
}

rq_status rq_interface_at(rq_interface_name *out, const char *address, rq_error *err)
{
    struct ifaddrs *all;
    RQ_TRY(list_interfaces(&all, err));
    *out = (rq_interface_name){""};
    for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next)
        if (strcmp(address_of(entry).text, address) == 0)
            snprintf(out->text, sizeof out->text, "%s", entry->ifa_name);
    freeifaddrs(all);
    return out->text[0] ? RQ_OK
                        : rq_fail(err, RQ_ERR_IO,
                                  "no network interface has the address %s; name one with "
                                  "--interface",
                                  address);
}
