/* A language of byte strings, as a graph with subroutines and a counter. */
#ifndef RQ_TEXT_GRAMMAR_GRAMMAR_H
#define RQ_TEXT_GRAMMAR_GRAMMAR_H

#include "text/grammar/intern.h"
#include "text/span.h"

enum { RQ_GRAMMAR_MAX_NODES = 1 << 18, RQ_UNLIMITED = INT32_MAX };

/* A place in the graph, which stands for all that may be read from there on. So a grammar is built
 * from its end: each function takes what comes `next`, and returns the place before it. A *rule*
 * is a place whose paths end in RQ_RETURN. */
typedef int32_t rq_place;
enum { RQ_NEVER = 0, RQ_RETURN = 1 };

typedef enum {
    RQ_NODE_NEVER,
    RQ_NODE_RETURN,   /* back to the caller; with none, the text is whole */
    RQ_NODE_BYTE,     /* reads one from `min` to `max` */
    RQ_NODE_EITHER,   /* `next` or `other` */
    RQ_NODE_CALL,     /* runs the rule `other`, which has a counter of its own */
    RQ_NODE_TALLY,    /* counts one, unless the count has reached `max` */
    RQ_NODE_TALLIED,  /* passes if the count has reached `min`, and clears it */
    RQ_NODE_TEXT,     /* a promise: any plain characters may follow, until the count is `max` */
    RQ_NODE_DISTINCT, /* a demand, just after a bracket: its items, or its names, all differ */
} rq_node_kind;

typedef struct {
    rq_node_kind kind;
    rq_place next, other;
    int32_t min, max;
} rq_node;

/* Zero it to start. Once it is `full`, of nodes or of memory, building gives only RQ_NEVER. */
typedef struct {
    rq_buffer nodes;
    rq_memo characters; /* their rules, by their ranges */
    bool full, has_distinct;
} rq_grammar;

void rq_grammar_free(rq_grammar *grammar);
/* Drops the nodes made since it had this size. No earlier junction may have been joined to them. */
void rq_grammar_truncate(rq_grammar *grammar, size_t size);

static inline size_t rq_grammar_size(const rq_grammar *grammar)
{
    return grammar->nodes.size / sizeof(rq_node);
}

static inline rq_node *rq_grammar_node(const rq_grammar *grammar, rq_place place)
{
    return (rq_node *)grammar->nodes.data + place;
}

rq_place rq_grammar_add(rq_grammar *grammar, rq_node node);
rq_place rq_grammar_byte(rq_grammar *grammar, int first, int last, rq_place next);
rq_place rq_grammar_bytes(rq_grammar *grammar, rq_string bytes, rq_place next);
rq_place rq_grammar_text(rq_grammar *grammar, const char *text, rq_place next);
/* `before`, the DSML control token, `tag` and `after`. */
rq_place rq_grammar_tag(rq_grammar *grammar, const char *before, const char *tag, const char *after,
                        rq_place next);
/* Any one of `choices`, which it sorts so that those with the same start share nodes. */
rq_place rq_grammar_choice(rq_grammar *grammar, rq_string *choices, size_t count, rq_place next);
rq_place rq_grammar_either(rq_grammar *grammar, rq_place a, rq_place b);
rq_place rq_grammar_call(rq_grammar *grammar, rq_place rule, rq_place next);
rq_place rq_grammar_distinct(rq_grammar *grammar, rq_place next);

/* A place that leads nowhere until it is joined to others: how loops and recursion are made. */
rq_place rq_grammar_junction(rq_grammar *grammar);
void rq_grammar_join(rq_grammar *grammar, rq_place junction, rq_place target);

typedef struct {
    int32_t min, max;
} rq_limits;

/* The two ends of something counted: one more of it, and the way out. */
rq_place rq_grammar_tally(rq_grammar *grammar, rq_limits limits, rq_place next);
rq_place rq_grammar_tallied(rq_grammar *grammar, rq_limits limits, rq_place next);
/* `rule`, so many times. */
rq_place rq_grammar_repeat(rq_grammar *grammar, rq_place rule, rq_limits limits, rq_place next);

typedef struct {
    int32_t first, last;
} rq_code_range;

enum { RQ_LAST_CODE_POINT = 0x10FFFF };

/* A rule for one character of `ranges`, in UTF-8; if `quoted`, as a JSON string has it. */
rq_place rq_grammar_character(rq_grammar *grammar, const rq_code_range *ranges, size_t count,
                              bool quoted);

/* Cuts off every path that can never end, so that whatever is read can be completed. */
void rq_grammar_prune(rq_grammar *grammar);

#endif
