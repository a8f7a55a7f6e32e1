/* Tokenizers and parsed replies for tests. */
#ifndef RQ_TESTS_TEXT_H
#define RQ_TESTS_TEXT_H

#include "support/testing.h"

#include "base/json.h"
#include "text/chat/reply.h"

/* Each is opened once, and stays open. The official one skips the test if it is absent. */
const rq_tokenizer *demo_tokenizer(void);
const rq_tokenizer *official_tokenizer(void);
/* The same two, with markers respelled as V4.1's. The other ids stay. */
const rq_tokenizer *demo_tokenizer_v41(void);
const rq_tokenizer *official_tokenizer_v41(void);

/* `text`, which has V4's tags, whole or damaged, as a model of `format` would write it. */
rq_buffer respelled(const char *text, const rq_chat_format *format);

rq_tokens encoded(const rq_tokenizer *tokenizer, rq_string text, rq_text_mode mode);
/* The token that is this one byte. */
int32_t byte_token(const rq_tokenizer *tokenizer, uint8_t byte);
/* The same text with a token for every byte, and the same control tokens. */
rq_tokens in_single_bytes(const rq_tokenizer *tokenizer, const rq_tokens *tokens);

json_object *parsed_json(const char *text);
/* For JSON that is readable in C: these take ' for ". */
rq_buffer requoted(const char *text);
json_object *requoted_json(const char *text);
json_object *parsed_json_file(const char *path);

/* Parses a whole reply and writes it down as, for example,
 *     reasoning[Hm.] content[On it.] call[f] arguments[{"a": 1}] end[] CALLS
 * It fails the test if a piece is not UTF-8, or a call that ends has arguments that are not JSON.
 */
rq_buffer transcribe(const rq_tokenizer *tokenizer, const rq_tokens *tokens,
                     rq_reply_options options);

/* A seeded draw from 0 to `bound` - 1. */
static inline size_t random_below(uint64_t *seed, size_t bound)
{
    return rq_mix64(++*seed) % bound;
}

#endif
