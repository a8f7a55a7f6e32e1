/* The chat format as a Jinja template, which other engines look for in a GGUF. Rorqual itself uses
 * text/chat/chat.c, and never reads one. */
#ifndef RQ_CONVERT_CHAT_TEMPLATE_H
#define RQ_CONVERT_CHAT_TEMPLATE_H

#include "base/buffer.h"
#include "format/chat_format.h"

/* Appends it. Besides the usual `messages`, `tools` and `add_generation_prompt`, it reads what
 * llama.cpp passes: `enable_thinking`, `reasoning_effort`, and a schema as `response_format`. */
void rq_chat_template(rq_buffer *out, const rq_chat_format *format);

#endif
