/* The vocabulary of a synthetic model that was given no tokenizer. */
#ifndef RQ_SYNTH_STAND_IN_H
#define RQ_SYNTH_STAND_IN_H

#include "format/chat_format.h"

/* `tokens` tokens in the family's layout: short lower-case words, and the chat markers last. */
rq_status rq_stand_in_vocabulary(rq_vocabulary *out, int tokens, const rq_chat_format *format,
                                 rq_error *err);

#endif
