/* A vocabulary arranged for finding the tokens that a grammar allows. */
#ifndef RQ_TEXT_GRAMMAR_LEXICON_H
#define RQ_TEXT_GRAMMAR_LEXICON_H

#include "text/grammar/automaton.h"
#include "text/tokenizer/tokenizer.h"

/* Never changes once open, so all requests share one. */
typedef struct rq_lexicon rq_lexicon;

/* Borrows the tokenizer. */
rq_status rq_lexicon_open(rq_lexicon **out, const rq_tokenizer *tokenizer, rq_error *err);
void rq_lexicon_close(rq_lexicon *lexicon);

const rq_tokenizer *rq_lexicon_tokenizer(const rq_lexicon *lexicon);
/* The length of a mask, in which token t is bit t % 32 of word t / 32. */
size_t rq_lexicon_mask_words(const rq_lexicon *lexicon);
/* A mask of the tokens that are whole characters, none of which JSON escapes. */
const uint32_t *rq_lexicon_plain(const rq_lexicon *lexicon);

static inline void rq_mask_set(uint32_t *mask, int32_t token)
{
    mask[token / 32] |= 1U << token % 32;
}

/* Fills `mask` with the ordinary tokens that can be read from `state`, which is not RQ_DEAD. The
 * work is bounded: past a limit that only contrived grammars reach, longer tokens are left out.
 * Single bytes never are, so any text that the grammar allows can still be written. */
void rq_lexicon_mask(uint32_t *mask, const rq_lexicon *lexicon, rq_automaton *automaton,
                     rq_state state);

#endif
