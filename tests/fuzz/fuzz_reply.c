/* The reply parser. The first byte picks the options. Of the rest, the lowest values stand for
 * pieces of markup and the others for themselves. */
#include "support/markup.h"
#include "support/text.h"

#include <stdlib.h>

#define EMPTY_CALL RQ_INVOKE_OPEN "f\"/>"

static const char *const MARKUP[] = {
    RQ_DSML,
    RQ_THINK_CLOSE,
    RQ_THINK_OPEN,
    RQ_EOS,
    RQ_BOS,
    RQ_CALLS_OPEN,
    RQ_CALLS_CLOSE,
    RQ_INVOKE_OPEN,
    INVOKE("f"),
    "\t",
    "\n",
    RQ_INVOKE_CLOSE,
    RQ_PARAM_OPEN,
    RQ_PARAM_STRING,
    RQ_PARAM_JSON,
    RQ_PARAM_CLOSE,
    "stop",
    "中",
    EMPTY_CALL,
    "</" RQ_DSML,
    "<" RQ_DSML,
    "arguments",
    "input",
    "{\"a\": 1}",
    "<parameter name=\"",
    "</parameter>",
    "<" RQ_DSML " calls>\n",
    "</" RQ_DSML " calls>",
    "<" RQ_DSML " invoke name=\"f\">\n",
    "</" RQ_DSML " invoke>\n",
    "<" RQ_DSML " parameter name=\"",
    "</" RQ_DSML " parameter>",
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static rq_tool tool = {.name = {"f", 1}};
    static const rq_string STOPS[] = {{"stop", 4}, {"\n\n<", 3}, {"中中", 6}};
    static rq_tokens meanings[UINT8_MAX + 1], single_bytes[UINT8_MAX + 1];
    const rq_tokenizer *tokenizer = demo_tokenizer();
    for (size_t byte = 0; byte <= UINT8_MAX && !meanings[byte].count; byte++) {
        if (byte < RQ_COUNT(MARKUP))
            meanings[byte] = encoded(tokenizer, rq_string_of(MARKUP[byte]), RQ_TEXT_MARKED);
        else
            rq_tokens_append(&meanings[byte], &(int32_t){byte_token(tokenizer, byte)}, 1, NULL);
        single_bytes[byte] = in_single_bytes(tokenizer, &meanings[byte]);
    }
    if (!size)
        return 0;
    if (!tool.parameters)
        tool.parameters = requoted_json("{'properties': {'a': {}, 'b': {'type': 'string'}}}");
    tool.free_text = data[0] & 8;
    const rq_reply_options options = {.revision = data[0] & 16 ? &RQ_CHAT_V41 : &RQ_CHAT_0731,
                                      .in_reasoning = data[0] & 1,
                                      .tools = &tool,
                                      .tool_count = !(data[0] & 2),
                                      .stops = STOPS,
                                      .stop_count = data[0] & 4 ? RQ_COUNT(STOPS) : 0};
    rq_buffer results[2];
    for (size_t form = 0; form < RQ_COUNT(results); form++) {
        rq_tokens tokens = {0};
        for (size_t i = 1; i < size; i++) {
            const rq_tokens *meaning = form ? &single_bytes[data[i]] : &meanings[data[i]];
            rq_tokens_append(&tokens, meaning->ids, meaning->count, NULL);
        }
        results[form] = transcribe(tokenizer, &tokens, options);
        rq_tokens_free(&tokens);
    }
    if (rq_string_compare(rq_string_in(&results[0]), rq_string_in(&results[1])))
        abort();
    rq_buffer_free(&results[0]);
    rq_buffer_free(&results[1]);
    return 0;
}
