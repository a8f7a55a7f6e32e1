#include "support/text.h"

#include <ctype.h>

#include "base/file.h"
#include "base/utf8.h"
#include "format/chat_literals.h"
#include "text/json_text.h"

/* `changes` may be NULL, or else has "added_tokens" to respell, and is freed. */
static rq_tokenizer *open_tokenizer(const char *path, json_object *changes)
{
    rq_error err;
    rq_vocabulary vocabulary;
    rq_tokenizer *tokenizer;
    assert_ok(rq_vocabulary_read_json(&vocabulary, path, &err), err);
    json_object *added = rq_json_get(changes, "added_tokens");
    for (size_t i = 0; i < rq_json_length(added); i++) {
        json_object *token = json_object_array_get_idx(added, i);
        const int id = json_object_get_int(rq_json_get(token, "id"));
        assert_true(vocabulary.added[id]);
        vocabulary.tokens[id] = rq_json_bytes(rq_json_get(token, "content"));
    }
    assert_ok(rq_tokenizer_open(&tokenizer, &vocabulary, &err), err);
    rq_vocabulary_free(&vocabulary);
    json_object_put(changes);
    return tokenizer;
}

const rq_tokenizer *demo_tokenizer(void)
{
    static rq_tokenizer *tokenizer;
    if (!tokenizer)
        tokenizer = open_tokenizer(DEMO_MODEL "/tokenizer.json", NULL);
    return tokenizer;
}

const rq_tokenizer *official_tokenizer(void)
{
    static rq_tokenizer *tokenizer;
    if (!tokenizer)
        tokenizer = open_tokenizer(outside_fixture("chat/official/tokenizer.json"), NULL);
    return tokenizer;
}

const rq_tokenizer *demo_tokenizer_v41(void)
{
    static const char CHANGES[] =
        "{'added_tokens': [{'id': 1531, 'content': '" RQ_SYSTEM "'},"
        "{'id': 1532, 'content': '<｜ref｜>'}, {'id': 1533, 'content': '<｜/ref｜>'},"
        "{'id': 1534, 'content': '<｜box｜>'}, {'id': 1535, 'content': '<｜/box｜>'}]}";
    static rq_tokenizer *tokenizer;
    if (!tokenizer)
        tokenizer = open_tokenizer(DEMO_MODEL "/tokenizer.json", requoted_json(CHANGES));
    return tokenizer;
}

const rq_tokenizer *official_tokenizer_v41(void)
{
    static rq_tokenizer *tokenizer;
    const char *path = outside_fixture("chat/official/tokenizer.json");
    if (!tokenizer)
        tokenizer = open_tokenizer(path, parsed_json_file("tests/data/v41/tokenizer-diff.json"));
    return tokenizer;
}

rq_buffer respelled(const char *text, const rq_chat_format *format)
{
    rq_buffer out = {0};
    rq_buffer_puts(&out, "");
    for (rq_string rest = rq_string_of(text); rest.size;) {
        if (rq_string_take(&rest, RQ_DSML "tool_calls")) {
            rq_buffer_printf(&out, RQ_DSML "%s", format->calls_tag);
        } else if (rq_string_take(&rest, RQ_DSML)) {
            const bool gap = *format->invoke_tag == ' ' && isalpha((unsigned char)*rest.data);
            rq_buffer_puts(&out, gap ? RQ_DSML " " : RQ_DSML);
        } else {
            rq_buffer_append(&out, rest.data, 1);
            rest = rq_string_after(rest, 1);
        }
    }
    return out;
}

rq_tokens encoded(const rq_tokenizer *tokenizer, rq_string text, rq_text_mode mode)
{
    rq_error err;
    rq_tokens tokens = {0};
    assert_ok(rq_tokenizer_encode(&tokens, tokenizer, text.data, text.size, mode, &err), err);
    return tokens;
}

int32_t byte_token(const rq_tokenizer *tokenizer, uint8_t byte)
{
    int32_t id = 0;
    while (rq_string_compare(rq_tokenizer_piece(tokenizer, id), (rq_string){(char *)&byte, 1}))
        id++;
    return id;
}

rq_tokens in_single_bytes(const rq_tokenizer *tokenizer, const rq_tokens *tokens)
{
    rq_tokens bytes = {0};
    for (size_t i = 0; i < tokens->count; i++) {
        const bool control = rq_tokenizer_is_control(tokenizer, tokens->ids[i]);
        const rq_string piece = rq_tokenizer_piece(tokenizer, tokens->ids[i]);
        for (size_t at = 0; at < (control ? 1 : piece.size); at++) {
            const int32_t id = control ? tokens->ids[i] : byte_token(tokenizer, piece.data[at]);
            assert_int_equal(rq_tokens_append(&bytes, &id, 1, NULL), RQ_OK);
        }
    }
    return bytes;
}

json_object *parsed_json(const char *text)
{
    rq_error err;
    json_object *value;
    assert_ok(rq_json_parse(&value, text, strlen(text), text, &err), err);
    return value;
}

rq_buffer requoted(const char *text)
{
    rq_buffer out = {0};
    rq_buffer_puts(&out, text);
    for (char *at = out.data; (at = strchr(at, '\''));)
        *at = '"';
    return out;
}

json_object *requoted_json(const char *text)
{
    rq_buffer json = requoted(text);
    json_object *value = parsed_json(json.data);
    rq_buffer_free(&json);
    return value;
}

json_object *parsed_json_file(const char *path)
{
    rq_error err;
    rq_buffer text;
    assert_ok(rq_file_read_text(&text, path, &err), err);
    json_object *value = parsed_json(text.data);
    rq_buffer_free(&text);
    return value;
}

typedef struct {
    rq_buffer text;
    rq_part part;
    size_t part_start;
} transcript;

static void write_down(void *user, rq_part part, const char *text, size_t size)
{
    static const char *const NAMES[] = {"reasoning", "content", "call", "arguments", "end"};
    transcript *t = user;
    assert_int_equal(rq_utf8_valid(text, size), size);
    if (part == RQ_PART_CALL_END) {
        assert_int_equal(t->part, RQ_PART_ARGUMENTS);
        assert_true(rq_json_is_strict(rq_string_after(rq_string_in(&t->text), t->part_start),
                                      RQ_JSON_MAX_DEPTH));
    }
    if (!t->text.size || part != t->part) {
        rq_buffer_printf(&t->text, "%s%s[", t->text.size ? "] " : "", NAMES[part]);
        t->part = part;
        t->part_start = t->text.size;
    }
    rq_buffer_append(&t->text, text, size);
}

rq_buffer transcribe(const rq_tokenizer *tokenizer, const rq_tokens *tokens,
                     rq_reply_options options)
{
    static const char *const STATES[] = {"OPEN", "ENDED", "CALLS", "STOP"};
    transcript t = {0};
    options.sink = write_down;
    options.user = &t;
    rq_error err;
    rq_reply *reply;
    assert_ok(rq_reply_open(&reply, tokenizer, &options, &err), err);
    for (size_t i = 0; i < tokens->count && rq_reply_feed(reply, tokens->ids[i]);)
        i++;
    rq_reply_summary summary;
    assert_ok(rq_reply_finish(&summary, reply, &err), err);
    rq_reply_close(reply);
    rq_buffer_printf(&t.text, "%s%s", t.text.size ? "] " : "", STATES[summary.state]);
    return t.text;
}
