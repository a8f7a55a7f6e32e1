/* What a client asks for, in whichever protocol: one type, and the tools to fill it from JSON.
 * Nothing here returns a status. The first fault is kept in `problem`, and what is at fault reads
 * as absent. A field that is null is absent too. */
#ifndef RQ_SERVER_API_REQUEST_H
#define RQ_SERVER_API_REQUEST_H

#include "base/json.h"
#include "engine/request.h"
#include "server/api/store.h"
#include "server/problem.h"
#include "text/chat/enforcer.h"

/* What the server's owner chose for requests that do not say. */
typedef struct {
    rq_sampling sampling;
    bool top_p_given; /* by the owner, so tools do not change it */
    int max_tokens;   /* a cap on every reply, whatever it asks for; 0 for none */
    bool thinking;
    bool messages_thinking; /* on Anthropic's route, whose clients expect none unless they ask */
    int effort;
    const rq_chat_format *revision;
    int reasoning_budget; /* or RQ_NO_BUDGET */
} api_defaults;

/* A tool as the client knows it, where the model is shown something else. */
typedef struct {
    rq_string group, name; /* the model sees the two joined; `group` may be empty */
    bool free_text;        /* it takes text, which the model writes as the argument "input" */
    bool deferred;         /* as in rq_tool */
    bool searches;         /* it is the Responses protocol's search for deferred tools */
} api_tool_origin;

enum { API_MAX_STOPS = 64, API_MAX_SAMPLES = 128, API_NO_LOGPROBS = -1 };

typedef struct {
    json_object *body;
    const api_defaults *defaults;
    json_object *made; /* an array that owns values made while reading */
    api_problem problem;
    int caller; /* the number of the API key that it came with, from 1; or 0 */
    api_store *store;
    size_t recalled_bytes; /* the memory of JSON that it has parsed beside its body */

    rq_string model;
    bool stream, stream_usage;
    int samples; /* the choices for each prompt */
    int max_tokens;
    bool ignore_eos;
    rq_sampling sampling;
    bool top_p_given;
    uint64_t cache_salt;
    int top_logprobs; /* or API_NO_LOGPROBS */
    rq_string stops[API_MAX_STOPS];
    size_t stop_count;

    rq_demands demands;
    const char *format_key; /* the field that says what the content must be, or NULL */

    /* A conversation, whose format holds for raw prompts too... */
    rq_chat chat;
    bool single_call;
    json_object *earlier_ids; /* an array, or NULL: the tokens of turns that come before it */
    json_object *to_store;    /* an array: its own items, if the response is to be stored */
    /* ...or else raw prompts: an array whose items are strings or arrays of ids. */
    json_object *prompts;
    bool echo;
    bool asks_nothing; /* it has neither, and only wants to hear that the model is loaded */

    /* What the members above point into, once reading has ended. Texts lie end to end. */
    rq_buffer messages, calls, references, tools, origins, biases, answers, contents, reasonings;
    size_t place;                    /* as in rq_message, for those that are added next */
    bool has_content, has_reasoning; /* the latest message */
    json_object *tools_by_name, *free_text_schema; /* in `made`, or NULL until they are needed */
    size_t repeated_bytes;   /* of namespaces' descriptions, copied into their tools */
    rq_buffer dropped_tools; /* the types of those that the model is not shown, for the log */
    bool tools_off;
    bool provider_searches; /* for deferred tools, which nothing here would then ever find */
    rq_string forced_tool;
} api_request;

/* Takes over `body`, an object. `defaults` must last until reading has ended. */
void api_request_start(api_request *r, json_object *body, const api_defaults *defaults);
void api_request_end(api_request *r);
void api_request_free(api_request *r);

#define api_refuse(r, field, ...) api_fail(&(r)->problem, HTTP_BAD_REQUEST, (field), __VA_ARGS__)

/* Fields. `key` must be a string that lasts. */

json_object *api_field(api_request *r, json_object *object, const char *key, json_type type);
/* NULL data if it is absent. */
rq_string api_text(api_request *r, json_object *object, const char *key);
rq_string api_required_text(api_request *r, json_object *object, const char *key);
/* These leave *out alone if the field is absent. */
void api_read_flag(api_request *r, bool *out, json_object *object, const char *key);
void api_read_integer(api_request *r, int *out, json_object *object, const char *key, int min,
                      int max);
void api_read_number(api_request *r, float *out, json_object *object, const char *key, double min,
                     double max);
/* Whether the member "type" is that string. */
bool api_is_type(json_object *object, const char *type);
/* Whether it is a string that ends so. */
bool api_type_ends(json_object *object, const char *ending);
/* Item `index` of the array `key`, which must be an object. */
json_object *api_item_at(api_request *r, json_object *array, size_t index, const char *key);
/* Gives `value` to the request, and returns it. */
json_object *api_keep(api_request *r, json_object *value);
/* Frees `text`, and returns it as a string that the request owns. */
json_object *api_keep_text(api_request *r, rq_buffer *text);
/* The JSON text of `value`, which lasts as long as the request. */
rq_string api_keep_as_text(api_request *r, json_object *value);

/* The conversation. Each text joins the latest message, after a blank line if it is not the first.
 */

void api_add_message(api_request *r, rq_role role, rq_string call_id);
/* Takes the latest message back if nothing has joined it. Another must be added next. */
void api_drop_empty_message(api_request *r);
/* The latest message's role is `role`. */
bool api_in_message(const api_request *r, rq_role role);
void api_add_text(api_request *r, rq_string text);
void api_add_reasoning(api_request *r, rq_string text);
void api_add_call(api_request *r, rq_string id, rq_string name, rq_string arguments);
/* The latest message names that tool, and brings it in if it is deferred. */
void api_add_reference(api_request *r, rq_string name);
/* The request's list of "messages", which must not be empty. */
json_object *api_read_messages(api_request *r);
rq_role api_read_role(api_request *r, json_object *message);

/* Once reading has ended. NULL if no tool has that name, as the model sees it. */
const api_tool_origin *api_find_origin(const api_request *r, rq_string flat_name);

#endif
