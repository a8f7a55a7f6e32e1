/* Finding tool calls, which the model writes in DSML markup, in a stream of text. Damaged markup is
 * mended where it has only one reading. Otherwise the call is cut: it never ends. */
#ifndef RQ_TEXT_CHAT_DSML_H
#define RQ_TEXT_CHAT_DSML_H

#include "text/chat/arguments.h"
#include "text/chat/chat.h"
#include "text/chat/dsml_tags.h"
#include "text/chat/parts.h"

typedef enum {
    RQ_DSML_PROSE,
    RQ_DSML_DEBRIS,  /* after tags in prose that begin no call, and only white space since */
    RQ_DSML_BETWEEN, /* after the wrapper's opening tag or a call, and only white space since */
    RQ_DSML_DAMAGED, /* there, after a tag that may have been meant to begin a call */
    RQ_DSML_STRAY,   /* after a parameter of no call: the rest is not shown */
    RQ_DSML_HEAD,    /* after an invoke tag without a wrapper, which may yet be mere talk */
    RQ_DSML_INVOKE,
    RQ_DSML_CLOSING, /* in a call, after a closing tag that cannot be read */
    RQ_DSML_VALUE,
    RQ_DSML_OBJECT, /* in a call, in JSON that stands in place of the parameters */
    RQ_DSML_CLOSED, /* over: the wrapper has closed */
    RQ_DSML_BROKEN, /* over: a call went wrong */
} rq_dsml_place;

/* Set the first group and zero the rest. The sink may be given parts of a character. */
typedef struct {
    const rq_chat_format *format; /* may be NULL if there are no tools */
    const rq_tool *tools;
    size_t tool_count;
    rq_reply_sink sink;
    void *user;
    bool in_reasoning; /* where calls are only quoted, unless the reply ends with them */

    rq_dsml_place place;
    char tag[RQ_TAG_LIMIT]; /* the latest bytes, while they may be the start of a tag */
    size_t tag_size;
    rq_buffer held;      /* what came before `tag`, and may yet turn out to be prose */
    bool in_sentence;    /* the last line of the prose passed on is not blank */
    bool shows_call;     /* a line of that prose starts with an invoke tag, so closing tags stay */
    const rq_tool *tool; /* in RQ_DSML_HEAD */
    bool self_closed;    /* the invoke tag ended in "/>", and nothing has belied that */
    rq_arguments arguments;
    size_t calls, blanks;
} rq_dsml;

/* Takes UTF-8, and RQ_MARK. */
void rq_dsml_feed(rq_dsml *dsml, rq_string text);
void rq_dsml_end_reasoning(rq_dsml *dsml);
/* Passes on or drops what is held, and says how the reply ended. */
rq_reply_state rq_dsml_finish(rq_dsml *dsml, bool by_eos);
void rq_dsml_free(rq_dsml *dsml);

#endif
