/* Reading a message's content: a string, or a list of parts. Clients mix the protocols' forms, so
 * every route takes them all. */
#ifndef RQ_SERVER_API_CONTENT_H
#define RQ_SERVER_API_CONTENT_H

#include "server/api/request.h"

/* Joins the latest message, but for each tool's result among the parts, which is one of its own. */
void api_add_content(api_request *r, json_object *content);
/* What opens the result of a call that failed. The chat format has no flag for it. */
#define API_TOOL_ERROR "[Tool error]"
/* A message with the result of a call. `holder` is the block or message that may say "is_error". */
void api_add_result(api_request *r, rq_string call_id, json_object *holder, json_object *content);
/* A message with the system text, if the request has any outside its messages. */
void api_add_system_text(api_request *r);

#endif
