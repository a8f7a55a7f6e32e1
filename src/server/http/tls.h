/* The certificate and the key with which libmicrohttpd speaks TLS. */
#ifndef RQ_SERVER_HTTP_TLS_H
#define RQ_SERVER_HTTP_TLS_H

#include "base/buffer.h"
#include "base/error.h"

/* Zero it for plain HTTP. */
typedef struct {
    rq_buffer certificate, key; /* as PEM */
} server_tls;

/* The paths are both NULL, or neither. They may be the same. It is to be freed either way. */
rq_status server_tls_read(server_tls *out, const char *certificate_path, const char *key_path,
                          rq_error *err);
void server_tls_free(server_tls *tls);

#endif
