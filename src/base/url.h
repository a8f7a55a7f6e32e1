/* Parts of web addresses. */
#ifndef RQ_BASE_URL_H
#define RQ_BASE_URL_H

#include "base/file.h"

/* Reads each %2F and the like as its byte, but for %00. */
rq_path rq_url_decode(const char *text, size_t size);

#endif
