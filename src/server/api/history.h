/* What a request to /v1/responses takes from stored responses, by the ids that name them. */
#ifndef RQ_SERVER_API_HISTORY_H
#define RQ_SERVER_API_HISTORY_H

#include "server/api/request.h"

#define RESPONSE_ID_PREFIX "resp_"
/* After its kind's prefix, an item's id is its response's, this, and its place in the output. */
#define ITEM_ID_SEPARATOR "x"

/* The items of the conversation that "previous_response_id" ends; NULL if there is none. */
json_object *responses_recall_conversation(api_request *r);
/* The item that `item` stands for, if it is a reference; otherwise `item`. NULL if it is refused.
 */
json_object *responses_resolve_item(api_request *r, json_object *item);

/* Without its prefix. NULL data if the request has none. */
rq_string responses_previous_id(const api_request *r);

#endif
