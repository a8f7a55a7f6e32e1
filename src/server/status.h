/* The routes on which the server describes itself. Each is an api_route's `answer`. */
#ifndef RQ_SERVER_STATUS_H
#define RQ_SERVER_STATUS_H

#include "server/service.h"

/* Its settings, in llama.cpp's form. */
void server_props(rq_buffer *out, api_problem *problem, const api_service *service,
                  json_object *body);
/* All that the page's status view shows. */
void server_status(rq_buffer *out, api_problem *problem, const api_service *service,
                   json_object *body);

#endif
