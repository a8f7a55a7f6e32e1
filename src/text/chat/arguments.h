/* Turning the parameters of one tool call, as they come, into a JSON object. */
#ifndef RQ_TEXT_CHAT_ARGUMENTS_H
#define RQ_TEXT_CHAT_ARGUMENTS_H

#include "text/chat/chat.h"

/* Zero it to start. One serves call after call. */
typedef struct {
    rq_buffer json; /* more of the object, for the caller to pass on and empty */

    const rq_tool *tool;  /* NULL if it is not declared */
    rq_buffer key, value; /* the latest parameter, as written */
    size_t passed;        /* bytes of a string `value` that are out */
    size_t count;
    bool is_string;
    bool withheld; /* the latest may be a wrapper around all the arguments: none of it is out */
} rq_arguments;

/* Where one of these returns false, the call cannot be trusted and must be cut. */

void rq_arguments_begin(rq_arguments *a, const rq_tool *tool);
/* `flag` is the `string` attribute, whatever it says. */
bool rq_arguments_open_value(rq_arguments *a, rq_string key, rq_string flag);
void rq_arguments_add(rq_arguments *a, rq_string text);
bool rq_arguments_close_value(rq_arguments *a);
/* For a value with no closing tag, when the parameter `next` opens inside it. */
bool rq_arguments_close_before(rq_arguments *a, rq_string next);
/* In place of opening a value: what is added next is all the arguments, as a JSON object. */
bool rq_arguments_open_object(rq_arguments *a);
bool rq_arguments_close_object(rq_arguments *a);
void rq_arguments_end(rq_arguments *a);

bool rq_arguments_failed(const rq_arguments *a);
void rq_arguments_free(rq_arguments *a);

#endif
