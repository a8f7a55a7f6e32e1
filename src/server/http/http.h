/* One HTTP request, from its headers to its log line: what libmicrohttpd calls. Each connection has
 * a thread, so these may block. */
#ifndef RQ_SERVER_HTTP_HTTP_H
#define RQ_SERVER_HTTP_HTTP_H

#include <microhttpd.h>

#include "server/http/watchdog.h"
#include "server/options.h"
#include "server/service.h"

typedef enum { SERVER_LOADING, SERVER_READY, SERVER_DRAINING } server_phase;

/* What connections share. */
typedef struct {
    server_options options;
    server_watchdog *watchdog;
    server_activity activity;
    _Atomic server_phase phase;
    api_service service; /* but for its metrics, only once it is ready */
    atomic_int answering;
    atomic_size_t held_bytes; /* by the bodies of all requests */
} server_state;

/* `state` is the server_state. */
enum MHD_Result server_handle(void *state, struct MHD_Connection *connection, const char *path,
                              const char *method, const char *version, const char *upload,
                              size_t *upload_size, void **request);
void server_complete(void *state, struct MHD_Connection *connection, void **request,
                     enum MHD_RequestTerminationCode how);
void server_note_connection(void *state, struct MHD_Connection *connection, void **unused,
                            enum MHD_ConnectionNotificationCode what);

#endif
