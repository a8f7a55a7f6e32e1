#include "server/http/page.h"

#include "text/span.h"

/* The page shows what a model writes, and holds a key. So it may load and call nothing but this
 * server, run no inline script, turn no string into markup, and stand in no other page's frame. */
static const char POLICY[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

const server_page_file *server_page_find(const char *path)
{
    rq_string name = rq_string_of(path);
    if (rq_string_is(name, "/"))
        name = rq_string_of("index.html");
    else if (!rq_string_take(&name, "/page/"))
        return NULL;
    for (const server_page_file *file = SERVER_PAGE_FILES; file->name; file++)
        if (rq_string_is(name, file->name))
            return file;
    return NULL;
}

const char *server_page_type(const server_page_file *file)
{
    const char *extension = strrchr(file->name, '.');
    return !strcmp(extension, ".html")  ? "text/html; charset=utf-8"
           : !strcmp(extension, ".css") ? "text/css; charset=utf-8"
           : !strcmp(extension, ".svg") ? "image/svg+xml"
                                        : "text/javascript; charset=utf-8";
}

struct MHD_Response *server_page_response(const server_page_file *file)
{
    struct MHD_Response *response =
        MHD_create_response_from_buffer(file->size, (void *)file->bytes, MHD_RESPMEM_PERSISTENT);
    if (!response)
        return NULL;
    MHD_add_response_header(response, "Content-Security-Policy", POLICY);
    MHD_add_response_header(response, "Referrer-Policy", "same-origin");
    MHD_add_response_header(response, "X-DNS-Prefetch-Control", "off"); /* for the model's links */
    MHD_add_response_header(response, "ETag", file->etag);
    return response;
}
