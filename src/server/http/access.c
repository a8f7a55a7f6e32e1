#include "server/http/access.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <strings.h>

const char *server_header(struct MHD_Connection *connection, const char *name)
{
    return MHD_lookup_connection_value(connection, MHD_HEADER_KIND, name);
}

void server_client_address(char out[INET6_ADDRSTRLEN], struct MHD_Connection *connection)
{
    const struct sockaddr *address =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CLIENT_ADDRESS)->client_addr;
    const socklen_t size =
        address->sa_family == AF_INET6 ? sizeof(struct sockaddr_in6) : sizeof(struct sockaddr_in);
    if (getnameinfo(address, size, out, INET6_ADDRSTRLEN, NULL, 0, NI_NUMERICHOST) != 0)
        *out = 0;
}

bool server_is_loopback(const char *address)
{
    enum { MAPPED_AT = 12 };
    uint8_t v4[sizeof(struct in_addr)];
    struct in6_addr v6;
    if (inet_pton(AF_INET, address, v4) == 1)
        return v4[0] == IN_LOOPBACKNET;
    return inet_pton(AF_INET6, address, &v6) == 1 &&
           (IN6_IS_ADDR_LOOPBACK(&v6) ||
            (IN6_IS_ADDR_V4MAPPED(&v6) && v6.s6_addr[MAPPED_AT] == IN_LOOPBACKNET));
}

typedef struct {
    char text[NI_MAXHOST];
} host_name;

/* Without its port, an IPv6 address's brackets, or a final dot. Empty if it is malformed. */
static host_name name_in(const char *host)
{
    const bool bracketed = *host == '[';
    size_t size = strcspn(host + bracketed, bracketed ? "]" : ":");
    const char *port = host + bracketed + size;
    port += *port == ']';
    port += *port == ':';
    size -= size && host[bracketed + size - 1] == '.';
    host_name name = {""};
    if (size < sizeof name.text && !port[strspn(port, "0123456789 \t")])
        memcpy(name.text, host + bracketed, size);
    return name;
}

static bool is_localhost(const char *name)
{
    const char *dot = strrchr(name, '.');
    return !strcasecmp(dot ? dot + 1 : name, "localhost");
}

static bool is_address(const char *name)
{
    struct in6_addr room;
    return inet_pton(AF_INET, name, &room) == 1 || inet_pton(AF_INET6, name, &room) == 1;
}

/* A web page can have its own name resolve to this machine, and then calls the server as its own
 * origin (DNS rebinding). Only the Host header shows that. An address cannot be rebound. */
bool server_accepts_host(const server_options *options, struct MHD_Connection *connection)
{
    const char *host = server_header(connection, "Host");
    if (options->keys.text.size || !host)
        return true;
    const host_name name = name_in(host);
    for (size_t i = 0; i < options->host_name_count; i++) {
        const char *listed = options->host_names[i];
        if (!strcmp(listed, "*") || !strcasecmp(listed, name.text) ||
            (*name.text && !strcasecmp(name_in(listed).text, name.text)))
            return true;
    }
    return is_localhost(name.text) || server_is_loopback(name.text) ||
           !strcasecmp(name.text, options->host) ||
           (options->allow_no_key && is_address(name.text));
}

static int find_key(const server_keys *keys, struct MHD_Connection *connection)
{
    static const char SCHEME[] = "Bearer ";
    const char *bearer = server_header(connection, "Authorization");
    const char *plain = server_header(connection, "x-api-key");
    bearer = bearer && !strncasecmp(bearer, SCHEME, strlen(SCHEME)) ? bearer + strlen(SCHEME) : "";
    const int caller = server_keys_find(keys, bearer + strspn(bearer, " "));
    return caller ? caller : server_keys_find(keys, plain ? plain : "");
}

int server_caller(const server_options *options, struct MHD_Connection *connection)
{
    return find_key(&options->keys, connection);
}

bool server_accepts_key(const server_options *options, struct MHD_Connection *connection)
{
    return !options->keys.count || server_caller(options, connection);
}

bool server_accepts_metrics_key(const server_options *options, struct MHD_Connection *connection)
{
    if (!options->metrics_keys.count)
        return server_accepts_key(options, connection);
    return find_key(&options->metrics_keys, connection) || server_caller(options, connection);
}

/* Browsers say so themselves to HTTPS and to localhost, which holds behind a proxy that rewrites
 * the Host. No page can set either header. */
static bool is_own_origin(const char *origin, struct MHD_Connection *connection)
{
    const char *site = server_header(connection, "Sec-Fetch-Site");
    const char *host = server_header(connection, "Host"), *scheme_end = strstr(origin, "://");
    if (site)
        return !strcmp(site, "same-origin");
    return host && scheme_end && !strcasecmp(scheme_end + strlen("://"), host);
}

/* A browser sends a plain POST from any page without asking first, so it is not enough to withhold
 * the answer. */
bool server_accepts_origin(const server_options *options, struct MHD_Connection *connection)
{
    const char *origin = server_header(connection, "Origin");
    for (size_t i = 0; origin && i < options->origin_count; i++)
        if (!strcmp(options->origins[i], "*") || !strcasecmp(options->origins[i], origin))
            return true;
    return !origin || is_own_origin(origin, connection);
}

void server_share_with_origin(struct MHD_Response *response, const server_options *options,
                              struct MHD_Connection *connection)
{
    const char *origin = server_header(connection, "Origin");
    if (!origin || !server_accepts_origin(options, connection))
        return;
    MHD_add_response_header(response, "Access-Control-Allow-Origin", origin);
    MHD_add_response_header(response, "Vary", "Origin");
    MHD_add_response_header(response, "Access-Control-Expose-Headers", "X-Request-Id, Request-Id");
    const char *asked = server_header(connection, "Access-Control-Request-Headers");
    if (asked)
        MHD_add_response_header(response, "Access-Control-Allow-Headers", asked);
}
