/* Reading bytes against a grammar at one table look-up each. The table is filled as it is used. */
#ifndef RQ_TEXT_GRAMMAR_AUTOMATON_H
#define RQ_TEXT_GRAMMAR_AUTOMATON_H

#include "text/grammar/grammar.h"
#include "text/grammar/intern.h"

/* A *path* is one way to have read the text so far: a place, a count and the path to return to. A
 * state is the set of paths that wait for a byte. Running out of memory gives RQ_DEAD. */
typedef int32_t rq_state;
enum { RQ_UNKNOWN = -1, RQ_DEAD = 0 };

typedef struct {
    const rq_grammar *grammar;
    uint8_t byte_class[UINT8_MAX + 1]; /* bytes that no node tells apart share one */
    size_t class_count;
    rq_intern paths, states;
    /* Many bytes take the same paths onward, and a search from those is made once. */
    rq_intern starts;
    rq_buffer found;   /* rq_state, by start */
    rq_buffer table;   /* rq_state [states][class_count] */
    rq_buffer visited; /* uint64_t by path: the `search` that last met it */
    rq_buffer pending; /* int32_t: paths to follow */
    rq_buffer calls;   /* met in this search, and made once nothing is pending */
    rq_buffer members; /* int32_t: the paths of the state being found */
    uint64_t search;
    uint64_t work;     /* paths looked at so far */
    size_t kept_bytes; /* what it held when it last forgot */
} rq_automaton;

/* Returns the state before any byte. `grammar` is pruned, and is borrowed. */
rq_state rq_automaton_open(rq_automaton *out, const rq_grammar *grammar, rq_place start);
void rq_automaton_close(rq_automaton *automaton);

/* RQ_UNKNOWN if that step has not been worked out yet. */
static inline rq_state rq_automaton_known(const rq_automaton *automaton, rq_state from,
                                          uint8_t byte)
{
    const rq_state *table = (const rq_state *)automaton->table.data;
    return table[(size_t)from * automaton->class_count + automaton->byte_class[byte]];
}

rq_state rq_automaton_read(rq_automaton *automaton, rq_state from, rq_string bytes);

/* Whether the text may end here. */
bool rq_automaton_is_whole(const rq_automaton *automaton, rq_state state);
/* Whether the bracket just read opens something whose items or names must differ. */
bool rq_automaton_is_distinct(const rq_automaton *automaton, rq_state state);
/* How many plain characters may follow, whichever they are. */
int32_t rq_automaton_free_run(const rq_automaton *automaton, rq_state state);

/* If the table has grown large, forgets all but *state, renumbers that, and returns true. */
bool rq_automaton_forget(rq_automaton *automaton, rq_state *state);

#endif
