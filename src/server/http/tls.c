#include "server/http/tls.h"

#include <microhttpd.h>
#include <string.h>

#include "base/file.h"

/* libmicrohttpd only fails to start, so the usual mistakes are named here. */
static rq_status read_pem(rq_buffer *out, const char *path, const char *label, const char *what,
                          rq_error *err)
{
    RQ_TRY(rq_file_read_text(out, path, err));
    if (!strstr(out->data, label))
        return rq_fail(err, RQ_ERR_ARGUMENT, "%s has no %s in PEM form", path, what);
    return RQ_OK;
}

rq_status server_tls_read(server_tls *out, const char *certificate_path, const char *key_path,
                          rq_error *err)
{
    *out = (server_tls){0};
    if (!certificate_path && !key_path)
        return RQ_OK;
    if (!certificate_path || !key_path)
        return rq_fail(err, RQ_ERR_ARGUMENT, "TLS needs both --ssl-cert-file and --ssl-key-file");
    if (MHD_is_feature_supported(MHD_FEATURE_TLS) != MHD_YES)
        return rq_fail(err, RQ_ERR_UNSUPPORTED, "this system's libmicrohttpd has no TLS");
    RQ_TRY(read_pem(&out->certificate, certificate_path, " CERTIFICATE-----", "certificate", err));
    RQ_TRY(read_pem(&out->key, key_path, " PRIVATE KEY-----", "private key", err));
    if (strstr(out->key.data, "BEGIN ENCRYPTED") || strstr(out->key.data, "4,ENCRYPTED"))
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "the key in %s has a passphrase; 'openssl pkey' writes a copy without one",
                       key_path);
    return RQ_OK;
}

void server_tls_free(server_tls *tls)
{
    rq_buffer_free(&tls->certificate);
    rq_buffer_free(&tls->key);
}
