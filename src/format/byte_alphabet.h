/* GPT-2's alphabet, in which vocabulary files spell the bytes of ordinary tokens. */
#ifndef RQ_FORMAT_BYTE_ALPHABET_H
#define RQ_FORMAT_BYTE_ALPHABET_H

#include "base/buffer.h"
#include "format/vocabulary.h"

/* Files write a byte that prints as the code point of the same number, and the 68 others, in
 * rising order, as U+0100 onwards. -1 for any other code point. */
int rq_alphabet_byte(int32_t code);

/* Appends the bytes that an ordinary token's spelling in a vocabulary file stands for. Returns
 * false if it is not written in the byte alphabet. */
bool rq_unspell(rq_buffer *out, rq_string spelling);

#endif
