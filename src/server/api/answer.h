/* A reply as it grows, and the adapter that puts it into a protocol's words. */
#ifndef RQ_SERVER_API_ANSWER_H
#define RQ_SERVER_API_ANSWER_H

#include "server/api/request.h"
#include "text/chat/reply.h"

enum { API_ID_SIZE = 48 };

/* A run of reasoning, a run of content, or a call. */
typedef struct {
    rq_part kind;         /* RQ_PART_REASONING, RQ_PART_CONTENT or RQ_PART_CALL */
    int index;            /* among all items */
    rq_buffer text;       /* a call's arguments */
    rq_buffer name;       /* a call's tool */
    bool cut;             /* a call that has not ended */
    char id[API_ID_SIZE]; /* unique, without a prefix */
} api_item;

typedef struct {
    rq_scored_token chosen;
    bool unscored; /* the first token of a prompt */
    bool reasoning;
    int top_count;
    rq_scored_token top[]; /* room for the request's `top_logprobs` */
} api_score;

typedef enum {
    API_UNFINISHED,
    API_END_OF_TURN,
    API_STOP_STRING,
    API_CALLS,
    API_LENGTH,
    API_CONTEXT_FULL,
} api_ending;

typedef struct api_protocol api_protocol;

typedef struct {
    const api_protocol *protocol;
    const api_request *request;
    const rq_tokenizer *tokenizer;
    char id[API_ID_SIZE]; /* the request's, as the log has it */
    uint64_t created;     /* Unix time */
    rq_string model;
    const rq_prompt *prompt; /* the first */
    bool starts_reasoning;
    rq_buffer out; /* written, and not yet sent */

    /* A request has `samples` choices for each prompt. These describe the one being written. */
    int choice, choice_count;
    rq_buffer items, scores;
    int call_count;
    size_t scores_written;
    uint64_t characters; /* in the tokens of the scores written */
    api_ending ending;
    rq_string stop;

    /* Of all choices together. `prompt_tokens` is right from the start. */
    rq_usage usage;
    int reasoning_tokens;
    int events; /* written so far */
} api_answer;

#define API_EVENT_STREAM "text/event-stream; charset=utf-8"

/* One protocol. It only translates: `read` fills the request, and the rest append to `out`. */
struct api_protocol {
    void (*read)(api_request *r);
    bool has_choices; /* its replies can hold several */
    /* Unstreamed: once a choice has ended. */
    void (*write_whole)(api_answer *a);

    /* Streamed. An item is closed when the next opens or the choice ends. Any of the first three
     * functions may be NULL. */
    const char *stream_type;
    void (*begin_choice)(api_answer *a);
    void (*open_item)(api_answer *a, const api_item *item);
    void (*close_item)(api_answer *a, const api_item *item);
    void (*add_text)(api_answer *a, const api_item *item, rq_string text);
    void (*end_choice)(api_answer *a);
    /* Something that keeps this protocol's clients waiting, and says nothing. */
    void (*beat)(api_answer *a);
    void (*fail)(api_answer *a, const api_problem *problem);
};

extern const api_protocol API_CHAT, API_COMPLETIONS, API_MESSAGES, API_RESPONSES, API_OLLAMA_CHAT,
    API_OLLAMA_GENERATE;

/* After api_order_answer(). */
void api_answer_begin(api_answer *a);
void api_answer_add(api_answer *a, rq_part part, rq_string text);
/* The bytes that each entry of `scores` takes. */
size_t api_score_size(const api_request *request);
/* Writes the choice's end, and makes way for the next. */
void api_answer_end_choice(api_answer *a, api_ending ending);
void api_answer_free(api_answer *a);

/* For adapters. */

int api_item_count(const api_answer *a);
const api_item *api_item_number(const api_answer *a, int index);
/* The next item after `item`, or with NULL the first, that is not a cut call; or NULL. */
const api_item *api_next_item(const api_answer *a, const api_item *item);
bool api_is_last_choice(const api_answer *a);
size_t api_score_count(const api_answer *a);
const api_score *api_score_number(const api_answer *a, size_t index);
/* All the text of one kind, as one JSON string. */
void api_write_joined(api_answer *a, rq_part kind);

/* The scores not yet written, of the reasoning or of the rest, as items of a list. Markers are left
 * out, so that the tokens add up to the text. */
void api_write_scores(api_answer *a, bool reasoning);

/* A server-sent event is these around its data. `name` may be NULL. */
void api_begin_event(api_answer *a, const char *name);
void api_end_event(api_answer *a);
/* The same around the further members of an object whose "type" is the event's name. */
void api_open_event(api_answer *a, const char *type);
void api_close_event(api_answer *a);

#endif
