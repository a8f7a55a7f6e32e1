/* The page at /, whose files are in src/server/page and are built into the program. */
#ifndef RQ_SERVER_HTTP_PAGE_H
#define RQ_SERVER_HTTP_PAGE_H

#include <microhttpd.h>

typedef struct {
    const char *name;
    const char *etag; /* with its quotes */
    size_t size;
    const char *bytes;
} server_page_file;

/* Written by cmake/embed.cmake. The last has no name. */
extern const server_page_file SERVER_PAGE_FILES[];

/* For / and /page/NAME. NULL if there is none. */
const server_page_file *server_page_find(const char *path);
const char *server_page_type(const server_page_file *file);
/* With the headers that confine the page. NULL if memory ran out. */
struct MHD_Response *server_page_response(const server_page_file *file);

#endif
