/* Finding tool calls, which the model writes in DSML markup, in a stream of text. */
#ifndef RQ_TEXT_DSML_H
#define RQ_TEXT_DSML_H

#include "text/reply.h"

/* Stands for the DSML control token in the stream. No UTF-8 text has this byte, so the same
 * spelling made of ordinary tokens is never taken for markup. */
#define RQ_MARK "\xFF"

enum { RQ_DSML_TAG_LIMIT = 512 };

typedef enum {
    RQ_DSML_PROSE,
    RQ_DSML_BETWEEN, /* after the wrapper's opening tag or a call, and only white space since */
    RQ_DSML_HEAD,    /* after an invoke tag without a wrapper, which may yet be mere talk */
    RQ_DSML_INVOKE,
    RQ_DSML_VALUE,
    RQ_DSML_CLOSED, /* over: the wrapper has closed */
    RQ_DSML_BROKEN, /* over: a call went wrong */
} rq_dsml_place;

/* Set the first group and zero the rest. The sink may be given parts of a character. */
typedef struct {
    const rq_tool *tools;
    size_t tool_count;
    rq_reply_sink sink;
    void *user;
    bool in_reasoning; /* where calls are only quoted, unless the reply ends with them */

    rq_dsml_place place;
    char tag[RQ_DSML_TAG_LIMIT]; /* the latest bytes, while they may be the start of a tag */
    size_t tag_size;
    rq_buffer held;  /* what came before `tag`, and may yet turn out to be prose */
    rq_buffer value; /* a JSON value so far; in RQ_DSML_HEAD, the tool's name */
    bool string_value;
    size_t calls, parameters, stray_bytes;
} rq_dsml;

/* Takes UTF-8, and RQ_MARK. */
void rq_dsml_feed(rq_dsml *dsml, rq_string text);
void rq_dsml_end_reasoning(rq_dsml *dsml);
/* Passes on or drops what is held, and says how the reply ended. */
rq_reply_state rq_dsml_finish(rq_dsml *dsml, bool by_eos);
void rq_dsml_free(rq_dsml *dsml);

#endif
