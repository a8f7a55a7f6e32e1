#include "server/access.h"

#include <strings.h>

const char *server_header(struct MHD_Connection *connection, const char *name)
{
    return MHD_lookup_connection_value(connection, MHD_HEADER_KIND, name);
}

/* Its time depends on the length of `given` alone. `key` is not empty. */
static bool is_key(const char *given, const char *key)
{
    const size_t given_length = given ? strlen(given) : 0, key_length = strlen(key);
    volatile size_t difference = given_length ^ key_length;
    for (size_t i = 0; i < given_length; i++)
        difference |= (uint8_t)(given[i] ^ key[i % key_length]);
    return !difference;
}

bool server_accepts_key(const server_options *options, struct MHD_Connection *connection)
{
    static const char SCHEME[] = "Bearer ";
    const char *authorization = server_header(connection, "Authorization");
    const bool bearer = authorization && !strncasecmp(authorization, SCHEME, strlen(SCHEME));
    return !options->api_key ||
           is_key(bearer ? authorization + strlen(SCHEME) : NULL, options->api_key) ||
           is_key(server_header(connection, "x-api-key"), options->api_key);
}

/* A browser sends a plain POST from any page without asking first, so it is not enough to withhold
 * the answer. */
bool server_accepts_origin(const server_options *options, struct MHD_Connection *connection)
{
    const char *origin = server_header(connection, "Origin");
    for (size_t i = 0; origin && i < options->origin_count; i++)
        if (!strcmp(options->origins[i], "*") || !strcasecmp(options->origins[i], origin))
            return true;
    return !origin;
}

void server_share_with_origin(struct MHD_Response *response, const server_options *options,
                              struct MHD_Connection *connection)
{
    const char *origin = server_header(connection, "Origin");
    if (!origin || !server_accepts_origin(options, connection))
        return;
    MHD_add_response_header(response, "Access-Control-Allow-Origin", origin);
    MHD_add_response_header(response, "Vary", "Origin");
    const char *asked = server_header(connection, "Access-Control-Request-Headers");
    if (asked)
        MHD_add_response_header(response, "Access-Control-Allow-Headers", asked);
}
